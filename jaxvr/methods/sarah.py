"""SARAH: a recursive gradient estimate, which also suits losses that are not convex."""

from typing import Any

from jax import Array

from jaxvr import checks, tree
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import PlainMethod, PlainState, common_arguments, descend, run_steps
from jaxvr.problems.base import Problem
from jaxvr.problems.smoothness import Smoothness
from jaxvr.sampling import Batch
from jaxvr.tree import PyTree, pytree, static


def sarah(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    sampling: str = "uniform",
) -> "SARAH":
    """SARAH. An epoch takes m steps xₜ₊₁ = xₜ − η·vₜ, where v₀ = ∇f(x₀) and

        vₜ = ∇f_B(xₜ) − ∇f_B(xₜ₋₁) + vₜ₋₁.

    The estimate is biased, but its error grows with the steps' squared lengths, and not with the
    distance from a snapshot. The next epoch starts from x_m.

    Args:
      step_size: η. By default 1/(L(b) + ρ(b)), which is 1/(2L) at batch size 1, and cut if f
        rises; that also finds the shorter step which a non-convex loss may need.
      batch_size: b; by default about √n/8, at most 64.
      inner_steps: m; by default n/b, and at least 32.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.sarah()).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Nguyen, Liu, Scheinberg and Takáč, "SARAH: a novel method for machine learning problems using
      stochastic recursive gradient", and "Stochastic recursive gradient algorithm for nonconvex
      optimization", both 2017.
    """
    common = common_arguments(step_size, batch_size, sampling)
    return SARAH(*common, checks.as_count("inner_steps", inner_steps))


@pytree
class SARAH(PlainMethod):
    inner_steps: int | None = static()

    leniency = 0.5

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        smoothness, residual = constants.of_batch(self.batch(problem))
        return 1 / (smoothness + residual)

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        m = self.inner_steps or max(32, self.steps_for(problem, 1))

        def step(carry: tuple, batch: Batch) -> tuple:
            x, before, v = carry  # at first x is `before`, so that v stays ∇f(x₀)
            v = tree.add(v, tree.subtract(problem.grad(x, batch), problem.grad(before, batch)))
            return descend(problem, x, v, state.step_size), x, v

        start, batches = tree.widen(state.params), self.batches(problem, state, key, m)
        carry = (start, start, state.snapshot.grad)
        (x, _, _), records = run_steps(problem, step, carry, batches, state, watch)
        return self.advanced(problem, state, x, 2 * m), records
