"""Stochastic gradient descent, with any schedule and any running average."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxvr import checks, tree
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
from jaxvr.problems.smoothness import Smoothness, l2_range
from jaxvr.tree import PyTree, pytree, static


def sgd(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    average: str | Callable[[Array], Array] = "last",
    sampling: str = "uniform",
) -> "SGD":
    """Stochastic gradient descent on random batches B, xₜ₊₁ = xₜ − τₜ·∇f_B(xₜ).

    Its noise does not vanish at the minimum, so expect two or three digits, and set `tol` to suit.

    Args:
      step_size: τ: a number, or a schedule of the step count t = 0, 1, … from `jaxvr.schedules`
        or optax. By default τ₀ = 1/(2·L(b)) over the greater of √(1 + tb/n) and 1 + l2·τ₀t/2, and
        cut if an epoch ends above the start.
      batch_size: b; by default about √n/8, at most 64.
      inner_steps: the steps between stopping tests; by default n/b.
      average: what is reported. "last" is the last iterate. The others are means of all the
        points x₀ … x_{T−1} at which gradients were taken: "uniform", weighted by "step", or
        weighted by a function of t such as `schedules.strongly_convex_weights`.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> method = jaxvr.sgd(jaxvr.schedules.inverse_sqrt(beta=1.0), average="step")
      >>> jaxvr.solve(problem, method, tol=0.01).params.coef.round()
      Array([1., 2.], dtype=float32)

    References:
      Garrigos and Gower, "Handbook of convergence theorems for (stochastic) gradient methods",
      2024.
    """
    if not callable(average):
        checks.require_choice("average", average, ("last", "uniform", "step"))
    number, batch_size, sampling = common_arguments(
        None if callable(step_size) else step_size, batch_size, sampling
    )
    return SGD(
        _as_schedule("step_size", step_size) if callable(step_size) else number,
        batch_size,
        sampling,
        checks.as_count("inner_steps", inner_steps),
        _as_schedule("average", average) if callable(average) else None,
        "weighted" if callable(average) else average,
    )


class _Memory(NamedTuple):
    iterate: PyTree
    mean: PyTree
    weight: Array  # of all the iterates in the mean
    steps: Array


@pytree
class SGD(PlainMethod):
    inner_steps: int | None = static()
    weights: Partial | None
    average: str = static()

    leniency = 1.0  # f goes up and down at the noise floor
    uses_snapshots = False

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        return 1 / (2 * constants.of_batch(self.batch(problem))[0])

    def given_step(self, state: PlainState) -> Any:
        steps = jnp.int32(0) if state.memory is None else state.memory.steps
        return self.step_size(steps) if callable(self.step_size) else self.step_size

    def first_memory(self, problem: Problem, state: PlainState) -> PlainState:
        x = tree.widen(state.params)
        mean = None if self.average == "last" else x
        return tree.replace(state, memory=_Memory(x, mean, jnp.zeros_like(state.cut), jnp.int32(0)))

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        m = self.inner_steps or self.steps_for(problem, 1)
        start, mean, weight, steps = state.memory
        steps = jnp.minimum(steps, jnp.iinfo(jnp.int32).max - m)
        t = steps + jnp.arange(m, dtype=jnp.int32)
        taus = self._step_sizes(problem, state, t)
        weights = self._weights(t, taus)

        def step(carry: tuple, inputs: tuple) -> tuple:
            (x, total), (batch, tau, weight) = carry, inputs
            total = None if total is None else accumulate(total, x, start, weight)
            tau = state.step_size if tau is None else tau
            return descend(problem, x, problem.grad(x, batch), tau), total

        constant = not (self.step_size is None or callable(self.step_size))
        inputs = (self.batches(problem, state, key, m), None if constant else taus, weights)
        (x, total), records = run_steps(
            problem, step, (start, tree.zeros_like(mean)), inputs, state, watch
        )

        if weights is not None:
            total = accumulate(total, mean, start, weight)
            weight += weights.sum()
            mean = tree.add(start, total, 1 / jnp.where(weight == 0, 1, weight))
        memory = _Memory(x, mean, weight, steps + m)
        return self.advanced(problem, state, x if mean is None else mean, m, memory=memory), records

    def _step_sizes(self, problem: Problem, state: PlainState, t: Array) -> Array:
        dtype = state.step_size.dtype
        if callable(self.step_size):
            return jax.vmap(self.step_size)(t).astype(dtype)
        if self.step_size is not None:
            return jnp.full(t.shape, state.step_size)
        tau, t = state.step_size, t.astype(dtype)
        convex = tau / jnp.sqrt(1 + t * (self.batch(problem) / problem.n))
        return jnp.minimum(convex, tau / (1 + l2_range(problem, state.params)[0] * tau * t / 2))

    def _weights(self, t: Array, taus: Array) -> Array | None:
        if self.weights is not None:
            return jax.vmap(self.weights)(t).astype(taus.dtype)
        return {"last": None, "uniform": jnp.ones_like(taus), "step": taus}[self.average]


def _as_schedule(name: str, schedule: Callable) -> Partial:
    """The schedule as a pytree, whose constants are traced if it is one of jaxvr's."""
    value = jax.eval_shape(lambda t: schedule(t), jax.ShapeDtypeStruct((), jnp.int32))
    if getattr(value, "shape", None) != ():
        raise ValueError(f"{name} must map a step count to one number, not to {value}")
    return schedule if isinstance(schedule, Partial) else Partial(schedule)
