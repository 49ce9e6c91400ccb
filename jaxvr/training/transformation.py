"""The optax transformation, and the call that gives it a new snapshot."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvr import staging, tree
from jaxvr.training import leaves
from jaxvr.training.correction import check_coefficient, correct
from jaxvr.training.placement import check_placement, check_unmasked
from jaxvr.training.state import ScaleBySvrgState, Snapshot
from jaxvr.tree import PyTree, Scalar


def scale_by_svrg(
    coefficient: Scalar | optax.Schedule = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Replace a batch's gradient by the SVRG estimate. It stands first in an `optax.chain`.

        g = ∇f_B(w) − c·(∇f_B(w̃) − ∇f(w̃))

    `refresh` supplies the snapshot w̃ and its full gradient ∇f(w̃). `update` takes the keyword
    `grad_fn`, which maps parameters to the gradient on the same batch B, with the same random key,
    and ignores other keywords. A step with c ≠ 0 before the first `refresh` raises an error, or
    gives NaN updates where tracing forbids one.

    Args:
        coefficient: c, or a schedule of the number of updates so far. 1 is SVRG, and a decay to 0
            is α-SVRG. At 0 the gradient passes unchanged, and no snapshot is needed.

    >>> import jax, jax.numpy as jnp, jaxvr, optax
    >>> def loss(w, batch):
    ...     return jnp.mean((w - batch) ** 2) / 2
    >>> batches = [jnp.array([1.0, 2.0]), jnp.array([3.0, 10.0])]
    >>> tx = optax.chain(jaxvr.scale_by_svrg(), optax.sgd(0.5))
    >>> w = jnp.zeros(())
    >>> opt_state = tx.init(w)
    >>> for epoch in range(10):
    ...     opt_state = jaxvr.refresh(opt_state, w, jaxvr.full_gradient(loss, w, batches))
    ...     for batch in batches:
    ...         grad_fn = lambda p: jax.grad(loss)(p, batch)
    ...         updates, opt_state = tx.update(grad_fn(w), opt_state, w, grad_fn=grad_fn)
    ...         w = optax.apply_updates(w, updates)
    >>> print(f"{w:.3f}")
    4.000

    References:
        Johnson and Zhang, Accelerating Stochastic Gradient Descent using Predictive Variance
        Reduction, 2013. Yin, Xu, Li, Darrell and Liu, A Coefficient Makes SVRG Effective, 2025.
    """
    if not callable(coefficient):
        check_coefficient(coefficient)

    def init(params: optax.Params) -> ScaleBySvrgState:
        trainable = leaves.trainable(params)
        return ScaleBySvrgState(
            steps=jnp.zeros((), jnp.int32),
            has_snapshot=jnp.zeros((), bool),
            snapshot_params=tree.zeros_like(trainable),
            full_grad=tree.zeros_like(trainable),
        )

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, ScaleBySvrgState]:
        if not callable(grad_fn):
            raise TypeError(
                "scale_by_svrg needs grad_fn, a function from parameters to this batch's gradient: "
                "tx.update(grads, opt_state, params, grad_fn=lambda p: jax.grad(loss)(p, batch)). "
                "Where keywords do not reach the optimiser, as in flax's TrainState, use "
                "jaxvr.svrg_value_and_grad instead."
            )
        check_unmasked(updates)

        def snapshot_grads() -> PyTree:
            return leaves.gradient_at(grad_fn, state.snapshot_params, params, updates)

        c: Any = coefficient(state.steps) if callable(coefficient) else coefficient
        check_coefficient(c)
        estimate = correct(updates, snapshot_grads, state.full_grad, c)
        estimate = _require_snapshot(estimate, state.has_snapshot, c)
        return estimate, state._replace(steps=optax.safe_increment(state.steps))

    return optax.GradientTransformationExtraArgs(init, update)


def _require_snapshot(estimate: PyTree, has_snapshot: jax.Array, coefficient: Scalar) -> PyTree:
    if staging.is_traced(has_snapshot) or staging.is_traced(coefficient):
        valid = has_snapshot | (coefficient == 0)
        return jax.tree.map(lambda g: jnp.where(valid, g, jnp.nan), estimate)
    if not has_snapshot and float(coefficient) != 0:
        raise ValueError(
            "scale_by_svrg has no snapshot yet. Before the first step, and then once an epoch, run "
            "opt_state = jaxvr.refresh(opt_state, params, "
            "jaxvr.full_gradient(loss, params, batches))."
        )
    return estimate


def refresh(opt_state: optax.OptState, params: PyTree, full_grad: PyTree) -> optax.OptState:
    """Return `opt_state` with a new snapshot: w̃ ← `params`, ∇f(w̃) ← `full_grad`.

    Both are copied, and the rest of the state is kept. It works under `jit`, `scan` and `vmap`.

    Args:
        opt_state: the state of the whole optimiser, with `scale_by_svrg` anywhere inside.
        params: the parameters at which `full_grad` was taken.
        full_grad: the gradient of the mean loss over all the data, as from `full_gradient`.

    Raises:
        ValueError: if `scale_by_svrg` comes after another link, or inside `MultiSteps` or a mask,
            or if `proximal` is not last or follows more than plain `optax.sgd`.

    >>> import jax.numpy as jnp, jaxvr, optax
    >>> w = jnp.ones(2)
    >>> opt_state = optax.chain(jaxvr.scale_by_svrg(), optax.adam(0.1)).init(w)
    >>> opt_state = jaxvr.refresh(opt_state, w, full_grad=3 * w)
    >>> print(optax.tree.get(opt_state, "full_grad"))
    [3. 3.]
    """
    check_placement(opt_state)

    def is_ours(node: PyTree) -> bool:
        return isinstance(node, ScaleBySvrgState)

    def stored(new: PyTree, old: PyTree, name: str) -> PyTree:
        return tree.cast_like(leaves.conform(new, old, name), old)

    def refreshed(state: ScaleBySvrgState) -> ScaleBySvrgState:
        copies = Snapshot(
            stored(params, state.snapshot_params, "params"),
            stored(full_grad, state.full_grad, "full_grad"),
        )
        return state._replace(
            has_snapshot=jax.tree.map(jnp.ones_like, state.has_snapshot),  # nnx keeps it in a box
            snapshot_params=copies.params,
            full_grad=copies.full_grad,
        )

    return jax.tree.map(lambda x: refreshed(x) if is_ours(x) else x, opt_state, is_leaf=is_ours)
