"""Loopless SVRG: a coin decides when to take the next snapshot."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr import checks, staging
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import ContinuingMethod, PlainState, common_arguments, descend, run_steps
from jaxvr.problems.base import Problem
from jaxvr.problems.smoothness import Smoothness
from jaxvr.sampling import Batch
from jaxvr.tree import PyTree, pytree, static

_WATCHED_BLOCKS = 8  # an epoch is longer once in 3,000 times; its later steps are not recorded


def loopless_svrg(
    step_size: Any = None,
    batch_size: int | None = None,
    probability: float | None = None,
    decreasing: bool = False,
    sampling: str = "uniform",
) -> "LooplessSVRG":
    """L-SVRG and L-SVRG-D. After each SVRG step from xₜ, set x̃ = xₜ with probability p.

    An epoch runs from one snapshot to the next. Its length is drawn beforehand, since under `vmap`
    a coin tossed in the loop would cost a full gradient at every step. The point reported is x̃.

    Args:
      step_size: η. By default 1/(6·L(b)), or 1/(2ζ·L(b)) if decreasing, where
        ζ = (7 − 4p)(1 − (1 − p)^1.5)/(p(2 − p)(3 − 2p)); and cut if f rises.
      batch_size: b; by default about √n/8, at most 64.
      probability: p; by default b/n.
      decreasing: L-SVRG-D, whose step shrinks by √(1 − p) each time and is reset at a snapshot.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.loopless_svrg(decreasing=True)).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Kovalev, Horváth and Richtárik, "Don't jump through hoops and remove those loops", 2020.
      Sebbouh, Gazagnadou, Jelassi, Bach and Gower, "Towards closing the gap between the theory and
      practice of SVRG", 2019.
    """
    if staging.is_traced(probability):
        raise TypeError("probability sets the shapes of the program, so it cannot be traced")
    probability = checks.as_positive("probability", probability)
    if probability is not None and probability > 1:
        raise ValueError(f"probability must be at most 1, not {probability}")
    checks.require_choice("decreasing", decreasing, (False, True))
    common = common_arguments(step_size, batch_size, sampling)
    return LooplessSVRG(*common, probability, bool(decreasing))


@pytree
class LooplessSVRG(ContinuingMethod):
    probability: float | None = static()
    decreasing: bool = static()

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        p = self._probability(problem)
        zeta = (7 - 4 * p) * (1 - (1 - p) ** 1.5) / (p * (2 - p) * (3 - 2 * p))
        smoothness, _ = constants.of_batch(self.batch(problem))
        return 1 / ((2 * zeta if self.decreasing else 6) * smoothness)

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        p = self._probability(problem)
        tails = math.log1p(-p) if p < 1 else -math.inf  # the logarithm of their chance
        toss = jax.random.uniform(jax.random.fold_in(key, 0), (), jnp.float32)
        length = 1 + (jnp.log1p(-toss) / tails).astype(jnp.int32)  # geometric, with mean 1/p
        size = round(1 / p)  # batches are drawn in blocks, since the length has no bound

        def draw(block: Array) -> tuple[Batch, Array | None]:
            batches = self.recalled_batches(
                problem, state, jax.random.fold_in(key, 1 + block), size
            )
            t = (block * size + jnp.arange(size)).astype(state.step_size.dtype)
            decay = jnp.exp(t * max(tails, -100) / 2)
            return batches, state.step_size * decay if self.decreasing else None

        def step(carry: tuple, inputs: tuple) -> tuple:
            (x, _), (batch, eta) = carry, inputs
            g = problem.svrg_gradient(state.snapshot, x, batch)
            return descend(problem, x, g, state.step_size if eta is None else eta), x

        def run(block: Array, carry: tuple) -> tuple:
            steps = jnp.minimum(size, length - block * size)
            return run_steps(problem, step, carry, draw(block), state, None, steps)[0]

        carry, records, done = (state.memory, state.memory), None, 0
        if watch is not None:
            done = _WATCHED_BLOCKS
            inputs = jax.tree.map(jnp.concatenate, jax.vmap(draw)(jnp.arange(done)))
            steps = jnp.minimum(done * size, length)
            carry, records = run_steps(problem, step, carry, inputs, state, watch, steps)
        x, before = lax.fori_loop(jnp.int32(done), -(-length // size), run, carry)
        gradients = problem.difference_cost * length
        return self.advanced(problem, state, before, gradients, memory=x), records

    def _probability(self, problem: Problem) -> float:
        return self.probability or min(1, self.batch(problem) / problem.n)
