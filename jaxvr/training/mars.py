"""MARS: variance reduction that needs no full pass, in front of any momentum optimiser."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvr import checks, staging, tree
from jaxvr.training import leaves
from jaxvr.training.state import ScaleByMarsState
from jaxvr.tree import PyTree, Scalar

_GRADIENT, _PARAMETERS = 1, 2


def mars(
    learning_rate: optax.ScalarOrSchedule,
    gamma: Scalar = 0.025,
    b1: Scalar = 0.95,
    b2: Scalar = 0.99,
    weight_decay: Scalar = 0.0,
    *,
    eps: Scalar = 1e-8,
    max_norm: Scalar | None = 1.0,
    mask: Any = None,
    mu_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """MARS-AdamW: `scale_by_mars`, and then `optax.adamw`, whose place it takes in a loop.

    The second argument is γ, and not AdamW's `b1`, so give the others by name.

    Args:
        learning_rate: a number or a schedule.
        gamma: the share of the correction. With 0, and no clipping, this is AdamW.
        b1: the decay of the momentum.
        b2: the decay of the mean square.
        weight_decay: as in `optax.adamw`, and so are `eps`, `mask` and `mu_dtype`.
        max_norm: as in `scale_by_mars`.

    >>> import jax, jax.numpy as jnp, jaxvr, optax
    >>> tx, w = jaxvr.mars(0.1), jnp.zeros(())
    >>> opt_state = tx.init(w)
    >>> for _ in range(200):
    ...     updates, opt_state = tx.update(w - 3, opt_state, w)
    ...     w = optax.apply_updates(w, updates)
    >>> print(f"{w:.1f}")
    3.0

    References:
        Yuan, Liu, Wu, Zhou and Gu, MARS: Unleashing the Power of Variance Reduction for Training
        Large Models, 2024.
    """
    _require_decay("b2", b2)
    options = {"eps": eps, "mu_dtype": mu_dtype, "weight_decay": weight_decay, "mask": mask}
    adamw = optax.adamw(learning_rate, b1, b2, **options)
    return optax.chain(scale_by_mars(gamma, b1, max_norm), adamw)


def scale_by_mars(
    gamma: Scalar = 0.025, b1: Scalar = 0.95, max_norm: Scalar | None = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Correct a batch's gradient g by its change since the last step, and clip it.

        c = g + γ·b1/(1 − b1)·(g − g′)

    By default g′ is the last step's gradient, which costs nothing. If `update` is given `grad_fn`,
    as `scale_by_svrg` is, g′ is this batch's gradient at the last parameters: the exact form. The
    first step has no correction.

    Args:
        gamma: γ. With 1, the momentum that follows is STORM's.
        b1: the decay of the momentum in the optimiser that follows, such as Adam, Lion or Muon.
        max_norm: each array of c is scaled down to this norm, as in the authors' code; None for no
            clipping.
    """
    checks.as_positive("gamma", gamma, zero=True)
    checks.as_positive("max_norm", max_norm)
    _require_decay("b1", b1)

    def init(params: optax.Params) -> ScaleByMarsState:
        return ScaleByMarsState(jnp.zeros((), jnp.int32), tree.zeros_like(leaves.trainable(params)))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, ScaleByMarsState]:
        holds = _GRADIENT if grad_fn is None else _PARAMETERS
        ready = state.holds == holds
        if grad_fn is None:
            kept = leaves.copied(updates, state.previous, "updates")
            old = leaves.conform(state.previous, updates, "the state")
        else:
            if params is None:
                raise ValueError("scale_by_mars needs params beside grad_fn, to remember them")
            kept = leaves.copied(params, state.previous, "params")
            old = leaves.gradient_at(
                grad_fn, tree.where(ready, state.previous, kept), params, updates
            )
        corrected = functools.partial(
            _corrected, jnp.where(ready, gamma * b1 / (1 - b1), 0), max_norm
        )
        new = ScaleByMarsState(jnp.full_like(state.holds, holds), kept)
        return jax.tree.map(corrected, updates, old), new

    return optax.GradientTransformationExtraArgs(init, update)


def _require_decay(name: str, decay: Scalar) -> None:
    if not staging.is_traced(decay) and not checks.as_positive(name, decay, zero=True) < 1:
        raise ValueError(f"{name} must be below 1, not {decay}")


def _corrected(share: jax.Array, max_norm: Scalar | None, grad: Any, old: Any) -> jax.Array:
    g, old = tree.widen((jnp.asarray(grad), jnp.asarray(old)))
    c = g + share.astype(g.real.dtype) * (g - old)
    if max_norm is not None:
        c *= jax.lax.rsqrt(jnp.maximum((c * c.conj()).real.sum() / max_norm**2, 1))
    return c.astype(jnp.result_type(grad))
