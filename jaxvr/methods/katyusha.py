"""Katyusha: SVRG with momentum, held back by a pull towards the snapshot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import checks, staging, tree
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import (
    PlainMethod,
    PlainState,
    accumulate,
    common_arguments,
    descend,
    restarted,
    run_steps,
)
from jaxvr.problems.base import Problem
from jaxvr.problems.smoothness import Smoothness, l2_range
from jaxvr.tree import PyTree, Scalar, pytree, static


def katyusha(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    alpha: Any = None,
    sampling: str = "uniform",
) -> "Katyusha":
    """Katyusha, which needs n + √(nκ) gradients for each digit where SVRG needs n + κ.

        x = τ·z + ½·x̃ + (½ − τ)·y,    g = the SVRG estimate at x,
        z ← z − (η/τ)·g,               y ← x − η·g.

    The steps treat (α/2)‖x‖² of f implicitly, and the next x̃ is the mean of the epoch's y with
    weights (1 + αη/τ)ᵗ.

    Args:
      step_size: η. By default 1/(3·L(b)), and cut if f rises.
      batch_size: b; by default about √n/8, at most 64.
      inner_steps: m; by default 2n/b, and at least 32.
      alpha: the strong convexity, which sets τ = min{√(mαη), ½}. By default the least l2 strength
        stands in for it. As that may be far too low, τ is then at least 2/(s + 4) in epoch s, the
        rule for α = 0, and s and the momentum start again whenever f rises.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.katyusha()).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Allen-Zhu, "Katyusha: the first direct acceleration of stochastic gradient methods", 2017.
    """
    return Katyusha(
        *common_arguments(step_size, batch_size, sampling),
        checks.as_count("inner_steps", inner_steps),
        checks.as_positive("alpha", alpha),
    )


class _Memory(NamedTuple):
    y: PyTree
    z: PyTree
    age: Array  # s, the epochs since the momentum started


@pytree
class Katyusha(PlainMethod):
    inner_steps: int | None = static()
    alpha: Scalar | None

    leniency = 0.8

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        return 1 / (3 * constants.of_batch(self.batch(problem))[0])

    def restart(self, problem: Problem, state: PlainState) -> PlainState:
        x = tree.widen(state.params)
        return tree.replace(state, memory=_Memory(x, x, jnp.zeros_like(state.cut)))

    first_memory = restart

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        m = self.inner_steps or max(32, self.steps_for(problem, 2))
        eta, anchor, (y0, z0, age) = state.step_size, tree.widen(state.params), state.memory
        alpha = l2_range(problem, anchor)[0] if self.alpha is None else self.alpha
        alpha = jnp.asarray(alpha, eta.dtype)
        tau = jnp.clip(jnp.sqrt(m * alpha * eta), 2 / (age + 4) if self.alpha is None else 0, 0.5)
        shares = jax.nn.softmax(jnp.log1p(alpha * eta / tau) * jnp.arange(m, dtype=eta.dtype))
        short, long = 1 / (1 / eta + alpha), 1 / (tau / eta + alpha)  # the implicit steps

        def couple(y: PyTree, z: PyTree) -> PyTree:
            return accumulate(accumulate(y, anchor, y, 0.5), z, y, tau)

        def step(carry: tuple, inputs: tuple) -> tuple:
            (x, _, z, mean), (batch, share) = carry, inputs
            g = problem.svrg_gradient(state.snapshot, x, batch)
            y = descend(problem, x, g, short)
            z = descend(problem, z, accumulate(g, z, x, alpha), long)
            return couple(y, z), y, z, accumulate(mean, y, y0, share)

        carry = (couple(y0, z0), y0, z0, tree.zeros_like(y0))
        inputs = (self.recalled_batches(problem, state, key, m), shares)
        (_, y, z, mean), records = run_steps(problem, step, carry, inputs, state, watch)

        gradients, memory = problem.difference_cost * m, _Memory(y, z, age + 1)
        return self.advanced(problem, state, tree.add(y0, mean), gradients, memory=memory), records

    def settled(self, problem: Problem, old: PlainState, new: PlainState) -> PlainState:
        overshot = (self.alpha is None) & (new.snapshot.value > old.snapshot.value)
        return staging.cond(overshot, lambda: restarted(self, problem, new), new)
