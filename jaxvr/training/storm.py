"""STORM: momentum whose error is corrected at each step, with a rate that adapts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvr import checks, tree
from jaxvr.training import leaves
from jaxvr.training.state import StormState
from jaxvr.tree import PyTree, Scalar


def storm(
    learning_rate: Scalar = 0.1, c: Scalar = 100.0, w: Scalar = 0.1
) -> optax.GradientTransformationExtraArgs:
    """Stochastic recursive momentum. With g and g′ this batch's gradients here and a step ago,

        d ← g + (1 − a)·(d − g′),   η = k/(w + Σ‖g‖²)^⅓,   x ← x − η·d,   a = min(1, c·η²).

    `update` needs the parameters and the keyword `grad_fn`, as `scale_by_svrg` does.

    Args:
        learning_rate: k. To make it decay, chain `optax.scale_by_schedule` after this.
        c: sets the share a of the momentum that the next step forgets. The authors tune only this.
        w: keeps the first steps short.

    >>> import jax.numpy as jnp, jaxvr, optax
    >>> tx, x = jaxvr.storm(0.5), jnp.zeros(())
    >>> opt_state = tx.init(x)
    >>> for _ in range(50):
    ...     updates, opt_state = tx.update(x - 3, opt_state, x, grad_fn=lambda x: x - 3)
    ...     x = optax.apply_updates(x, updates)
    >>> print(f"{x:.2f}")
    3.00

    References:
        Cutkosky and Orabona, Momentum-Based Variance Reduction in Non-Convex SGD, 2019.
    """
    if callable(learning_rate):
        raise TypeError("learning_rate must be a number; chain optax.scale_by_schedule after storm")
    for name, number in {"learning_rate": learning_rate, "c": c, "w": w}.items():
        checks.as_positive(name, number)

    def rate(squares: jax.Array) -> jax.Array:
        return learning_rate / jnp.cbrt(w + squares)

    def init(params: optax.Params) -> StormState:
        trained = leaves.trainable(params)
        squares = jnp.zeros((), jnp.result_type(jnp.float32, *jax.tree.leaves(trained))).real
        return StormState(squares, tree.zeros_like(trained), tree.zeros_like(trained))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, StormState]:
        if not callable(grad_fn) or params is None:
            raise TypeError(
                "storm needs params, and grad_fn, a function from them to this batch's gradient: "
                "tx.update(grads, opt_state, params, grad_fn=lambda p: jax.grad(loss)(p, batch)). "
                "Where keywords do not reach the optimiser, as in flax's TrainState, use "
                "jaxvr.mars."
            )
        here, started = leaves.copied(params, state.previous_params, "params"), state.squares > 0
        before = tree.where(started, state.previous_params, here)
        error = tree.subtract(
            leaves.conform(state.estimate, updates, "the state"),
            leaves.gradient_at(grad_fn, before, params, updates),
        )
        kept = jnp.where(started, jnp.maximum(1 - c * rate(state.squares) ** 2, 0), 0)
        grads = tree.widen(jax.tree.map(jnp.asarray, updates))
        estimate = tree.add(grads, error, kept)
        squares = state.squares + tree.dot(grads, grads).real.astype(state.squares.dtype)
        new = StormState(squares, leaves.copied(estimate, state.estimate, "updates"), here)
        return tree.cast_like(tree.scale(-rate(squares), estimate), updates), new

    return optax.GradientTransformationExtraArgs(init, update)
