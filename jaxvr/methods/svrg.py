"""Stochastic variance-reduced gradient, as Johnson and Zhang give it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, staging, tree
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import (
    PlainMethod,
    PlainState,
    accumulate,
    common_arguments,
    descend,
    run_steps,
)
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.smoothness import Smoothness
from jaxvr.sampling import Batch, draw
from jaxvr.streams.reader import Piece
from jaxvr.tree import PyTree, pytree, static


def svrg(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    snapshot: str = "last",
    sampling: str = "uniform",
) -> "SVRG":
    """SVRG. From a snapshot x̃ = x₀, an epoch takes m steps on random batches B,

        xₜ₊₁ = xₜ − η·(∇f_B(xₜ) − ∇f_B(x̃) + ∇f(x̃)).

    Args:
      step_size: η. By default 1/(L(b) + ρ(b)), which is 1/(2L) at batch size 1, and cut if an
        epoch raises f. A step that you give is obeyed.
      batch_size: b; by default about √n/8, or n/3000 if that is more.
      inner_steps: m; by default 2n/b, and at least 32.
      snapshot: the next x̃. "last" is x_m, "mean" is the mean of x₁ … x_m, and "random" is one
        of x₀ … x_{m−1}, the rule for which `theory.svrg_rate` is proved.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.svrg()).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Johnson and Zhang, "Accelerating stochastic gradient descent using predictive variance
      reduction", 2013.
    """
    checks.require_choice("snapshot", snapshot, ("last", "mean", "random"))
    inner_steps = checks.as_count("inner_steps", inner_steps)
    if snapshot == "random" and inner_steps == 1:
        raise ValueError('inner_steps must be at least 2 with snapshot="random", or it never moves')
    return SVRG(*common_arguments(step_size, batch_size, sampling), inner_steps, snapshot)


@pytree
class SVRG(PlainMethod):
    inner_steps: int | None = static()
    snapshot: str = static()

    @property
    def reads_in_order(self) -> bool:
        return (
            self.snapshot == "last"
            and self.inner_steps is None
            and not self.by_importance
            and jax.process_count() == 1
        )

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        smoothness, residual = constants.of_batch(self.batch(problem))
        return 1 / (smoothness + residual)

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        if problem.streams:
            return self._attempt_by_blocks(problem, state, key), None
        m = self.inner_steps or max(32, self.steps_for(problem, 2))
        eta, start = state.step_size, tree.widen(state.params)
        first = descend(problem, start, state.snapshot.grad, eta)  # x₁, whatever the batch

        def step(carry: tuple, batch: Batch) -> tuple:
            x, mean = carry
            x = descend(problem, x, problem.svrg_gradient(state.snapshot, x, batch), eta)
            return x, None if mean is None else accumulate(mean, x, first, 1 / m)

        length = None  # the steps after a random snapshot would be thrown away, so none is taken
        if self.snapshot == "random":
            length = jax.random.randint(jax.random.fold_in(key, 1), (), 0, m, jnp.int32)
        mean = tree.zeros_like(start) if self.snapshot == "mean" else None
        batches = self.recalled_batches(problem, state, key, m)
        (x, mean), records = run_steps(problem, step, (start, mean), batches, state, watch, length)

        x = x if mean is None else tree.add(first, mean)
        steps = m if length is None else length
        return self.advanced(problem, state, x, problem.difference_cost * steps), records

    def _attempt_by_blocks(self, problem: Problem, state: PlainState, key: Array) -> PlainState:
        """One reading of a stream: its blocks in a random order, and so the rows in each."""
        x, size, stream = tree.widen(state.params), self.batch(problem), problem.widest_stream
        stream.can_read(key)

        def visit(part: Problem, piece: Piece) -> None:
            nonlocal x
            memory = jax.tree.map(lambda a: np.asarray(a)[piece.rows], state.snapshot.memory)
            snapshot = tree.replace(state.snapshot, memory=memory)
            x = _steps_on(part, snapshot, x, state.step_size, key, piece.start, min(size, part.n))

        with jax.disable_jit(False):
            order = jax.random.permutation(key, len(stream.reader.stream.loaders))
        problem.for_each_part(visit, order.tolist())
        return self.advanced(problem, state, x, problem.difference_cost * problem.n / size)


@functools.partial(staging.program, static_argnums=6)
def _steps_on(
    part: Problem, snapshot: Evaluation, x: PyTree, eta: Array, key: Array, start: int, size: int
) -> PyTree:
    def step(x: PyTree, batch: Batch) -> tuple[PyTree, None]:
        return descend(part, x, part.svrg_gradient(snapshot, x, batch), eta), None

    batches = draw("reshuffle", jax.random.fold_in(key, start), part.n, part.n // size, size)
    return jax.lax.scan(step, x, part.recall(snapshot, batches))[0]
