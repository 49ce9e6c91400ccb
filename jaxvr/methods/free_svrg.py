"""Free-SVRG: the iterate never restarts, and the inner loop may have any length."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import checks, tree
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import (
    ContinuingMethod,
    PlainState,
    accumulate,
    common_arguments,
    descend,
    run_steps,
)
from jaxvr.problems.base import Problem
from jaxvr.problems.smoothness import Smoothness, l2_range
from jaxvr.tree import PyTree, Scalar, pytree, static


def free_svrg(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    alpha: Any = None,
    sampling: str = "uniform",
) -> "FreeSVRG":
    """Free-SVRG. An epoch takes m SVRG steps from where the last one ended, and then sets

        x̃ = Σ pₜ·xₜ over t = 0 … m − 1, with pₜ ∝ (1 − ηα)^(m − 1 − t).

    Unlike SVRG's, its proof holds for every m. The point reported is x̃.

    Args:
      step_size: η. By default 1/(2(L(b) + 2ρ(b))), and cut if f rises.
      batch_size: b; by default about √n/8, at most 64.
      inner_steps: m; by default n/b, and at least 32.
      alpha: a lower bound on the strong convexity; by default the least l2 strength.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.free_svrg()).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Sebbouh, Gazagnadou, Jelassi, Bach and Gower, "Towards closing the gap between the theory and
      practice of SVRG", 2019.
    """
    return FreeSVRG(
        *common_arguments(step_size, batch_size, sampling),
        checks.as_count("inner_steps", inner_steps),
        checks.as_positive("alpha", alpha, zero=True),
    )


@pytree
class FreeSVRG(ContinuingMethod):
    inner_steps: int | None = static()
    alpha: Scalar | None

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        smoothness, residual = constants.of_batch(self.batch(problem))
        return 1 / (2 * (smoothness + 2 * residual))

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        m = self.inner_steps or max(32, self.steps_for(problem, 1))
        eta, start = state.step_size, state.memory
        alpha = l2_range(problem, start)[0] if self.alpha is None else self.alpha
        decay = jnp.log1p(-jnp.minimum(eta * alpha, 0.999)).astype(eta.dtype)
        shares = jax.nn.softmax(decay * jnp.arange(m - 1, -1, -1, dtype=eta.dtype))

        def step(carry: tuple, inputs: tuple) -> tuple:
            (x, mean), (batch, share) = carry, inputs
            g = problem.svrg_gradient(state.snapshot, x, batch)
            return descend(problem, x, g, eta), accumulate(mean, x, start, share)

        inputs = (self.recalled_batches(problem, state, key, m), shares)
        (x, mean), records = run_steps(
            problem, step, (start, tree.zeros_like(start)), inputs, state, watch
        )
        gradients = problem.difference_cost * m
        return self.advanced(problem, state, tree.add(start, mean), gradients, memory=x), records
