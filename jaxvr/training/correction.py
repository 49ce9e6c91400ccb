"""Apply the SVRG estimator to one batch's gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import estimator, tree
from jaxvr.staging import is_traced
from jaxvr.training.leaves import conform
from jaxvr.tree import PyTree, Scalar


def check_coefficient(coefficient: Any) -> None:
    value = coefficient if is_traced(coefficient) else np.asarray(coefficient)
    real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    if value.ndim or not real:
        raise TypeError(f"coefficient must be one real number, not {coefficient!r}.")
    if not is_traced(value) and not np.isfinite(value):
        raise ValueError(f"coefficient must be finite, not {coefficient}.")


def correct(
    grads: PyTree,
    snapshot_grads: Callable[[], PyTree],
    full_grad: PyTree,
    coefficient: Scalar,
) -> PyTree:
    """The estimate, in the dtypes of `grads`. A coefficient of 0 skips `snapshot_grads`."""
    grads = jax.tree.map(jnp.asarray, grads)
    full_grad = conform(full_grad, grads, "full_grad")

    def corrected() -> PyTree:
        difference = estimator.gradient_difference(grads, snapshot_grads(), coefficient)
        return tree.cast_like(estimator.svrg_gradient(difference, full_grad, coefficient), grads)

    if is_traced(coefficient):
        return jax.lax.cond(coefficient == 0, lambda: grads, corrected)
    return grads if float(coefficient) == 0 else corrected()
