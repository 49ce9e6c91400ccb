"""The SVRG estimate as a gradient function, for hosts that pass no keywords to their optimiser."""

from collections.abc import Callable
from typing import Any

from jaxvr import staging
from jaxvr.training import leaves
from jaxvr.training.correction import check_coefficient, correct
from jaxvr.training.state import Snapshot
from jaxvr.tree import PyTree, Scalar


def svrg_value_and_grad(
    loss: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad(loss)`, but the gradient is the SVRG estimate.

        g = ∇f_B(w) − c·(∇f_B(w̃) − ∇f(w̃))

    The result is called as `(params, batch, *args, snapshot, coefficient=1.0, **kwargs)`. Both
    gradients get the same arguments, so a key gives them the same dropout. The value and the
    auxiliary output are those at `params`, so batch statistics update once. Use it with an
    optimiser that has no `scale_by_svrg`. While `coefficient` is 0, `snapshot` may be None.

    Args:
        loss: `loss(params, batch, *args, **kwargs)`, the batch's mean.
        has_aux: whether `loss` returns `(value, aux)`.

    >>> import jax.numpy as jnp, jaxvr
    >>> def loss(w, a):
    ...     return jnp.mean(a * w**2) / 2
    >>> batches = [jnp.array([1.0]), jnp.array([3.0])]
    >>> snapshot = jaxvr.Snapshot(1.0, jaxvr.full_gradient(loss, 1.0, batches))
    >>> print(*jaxvr.svrg_value_and_grad(loss)(2.0, batches[0], snapshot=snapshot))
    2.0 3.0

    References:
        Johnson and Zhang, Accelerating Stochastic Gradient Descent using Predictive Variance
        Reduction, 2013.
    """
    plain = leaves.value_and_grad(loss, has_aux)

    def value_and_grad(
        params: PyTree,
        /,
        *args: Any,
        snapshot: Snapshot | None,
        coefficient: Scalar = 1.0,
        **kwargs: Any,
    ) -> tuple[Any, PyTree]:
        check_coefficient(coefficient)
        if snapshot is None and not staging.is_traced(coefficient) and float(coefficient) == 0:
            return plain(params, *args, **kwargs)
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                "snapshot must be jaxvr.Snapshot(params, jaxvr.full_gradient(loss, params, "
                f"batches)), not {type(snapshot).__name__}."
            )
        output, grads = plain(params, *args, **kwargs)
        at = leaves.fill(leaves.conform(snapshot.params, grads, "snapshot.params"), params)

        def snapshot_grads() -> PyTree:
            return plain(at, *args, **kwargs)[1]

        return output, correct(grads, snapshot_grads, snapshot.full_grad, coefficient)

    return value_and_grad
