"""Checking that the members of a user's loss describe one function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import checks, staging
from jaxvr.problems.losses.base import Loss

_ROWS = 64


def require_sound(loss: Any, y: Array) -> None:
    """Try the loss on a few targets. Under a trace only its shape can be checked."""
    name = type(getattr(loss, "wrapped", loss)).__name__
    for path, leaf in jax.tree.leaves_with_path(loss):
        if isinstance(leaf, str):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a string, which JAX cannot trace. "
                "Leave out its annotation, so that it is no field."
            )
    if loss.outputs:
        raise ValueError(f"{name}.outputs must be (), since a row has one prediction")
    wrong_slope, too_low = _contradictions(loss, y, name)
    if staging.is_traced(too_low):
        return
    if wrong_slope:
        raise ValueError(f"{name}.derivative is not the derivative of {name}.value")
    if too_low:
        raise ValueError(f"{name}.least_value must be a lower bound, but {name}.value is below it")


@functools.partial(staging.program, static_argnums=2)
def _contradictions(loss: Loss, y: Array, name: str) -> tuple[Array, Array]:
    """Whether `derivative` and `least_value` contradict `value`, wherever that is finite."""
    y = y[:_ROWS]
    z = 3 * jnp.cos(jnp.arange(1, len(y) + 1, dtype=y.dtype))
    values = checks.returned(f"{name}.value", loss.value(z, y), z)
    given = checks.returned(f"{name}.derivative", loss.derivative(z, y), z)
    true = jnp.where(jnp.isfinite(values), Loss.derivative(loss, z, y), jnp.nan)
    least, values = loss.least_value(y), jnp.where(jnp.isfinite(values), values, jnp.nan)
    slack = 1e-3 * (jnp.abs(true) + jnp.nanmean(jnp.abs(true)))
    margin = 1e-3 * (jnp.abs(least) + jnp.nanmean(jnp.abs(values)))
    return (jnp.abs(given - true) > slack).any(), (values < least - margin).any()
