"""Turning what users pass into clean arrays, or into an error that names the argument.

A traced value cannot be read, so a bad one becomes NaN instead, and the solve never converges.
"""

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import hardware
from jaxvr.staging import is_traced, program, to_host, xp
from jaxvr.tree import PyTree

Array = Any  # numpy or JAX: input stays on the host while it is checked, so nothing compiles

STREAM_IT = ". To read it a block at a time, pass jaxvr.stream({}) instead."


def namespace(*arrays: PyTree) -> Any:
    """The module that can compute with these arrays without compiling, if there is one."""
    return jnp if is_traced(arrays) else np


def as_array(name: str, x: Any) -> Array:
    """A real array from an array, a list or a pandas object. JAX arrays stay where they are."""
    if is_traced(x):
        return jnp.asarray(x)
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        x = np.ma.filled(x.astype(float), np.nan)
    if hasattr(x, "chunks") and hasattr(x, "shape"):  # It is on disk, and this would read it all.
        require_memory(name, math.prod(x.shape) * x.dtype.itemsize, STREAM_IT.format(name))
    try:
        array = x if isinstance(x, jax.Array) else np.asarray(x)
        if array.dtype == object:  # pandas columns of mixed or nullable types
            if pandas := sys.modules.get("pandas"):
                array = np.where(pandas.isna(array), np.nan, array)
            array = np.asarray(array, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        advice = ". Number the labels with np.unique(y, return_inverse=True)[1]." * (name == "y")
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}{advice}")
    return array


def is_list_of_numbers(node: Any) -> bool:
    """Lists of numbers, however deeply nested, stand for arrays and not for pytrees."""
    while isinstance(node, list) and node and isinstance(node[0], list):
        node = node[0]
    return isinstance(node, list) and all(isinstance(x, int | float | np.generic) for x in node)


def map_arrays(function: Callable[[Any], Array], x: PyTree) -> PyTree:
    return jax.tree.map(function, x, is_leaf=is_list_of_numbers)


def spread(name: str, prefix: PyTree, params: PyTree) -> PyTree:
    """Broadcast a prefix of the parameters' pytree to their structure, and as numpy does."""
    if isinstance(params, list) and getattr(prefix, "shape", None) == (len(params),):
        prefix = list(prefix)  # a list of numbers was one for each part, after all

    def broadcast(part: Array, leaf: Array) -> Array:
        return xp.broadcast_to(xp.asarray(part, jnp.promote_types(leaf.dtype, "f4")), leaf.shape)

    try:
        return jax.tree.map(broadcast, jax.tree.broadcast(prefix, params), params)
    except ValueError:
        raise ValueError(
            f"{name} has shape {jax.tree.map(jnp.shape, prefix)}, which does not fit "
            f"the parameters' {jax.tree.map(jnp.shape, params)}"
        ) from None


def on_device(array: Array, dtype: Any) -> jax.Array:
    """A JAX array of this dtype. A host array is copied and converted, which compiles nothing."""
    if isinstance(array, jax.Array):
        return jnp.asarray(array, dtype)
    return jax.device_put(np.array(array, dtype))


def as_column(name: str, x: Any, n: int) -> Array:
    """One number for each of n rows."""
    array = as_array(name, x)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (n,):
        raise ValueError(f"{name} must have one entry for each of the {n} rows, not {array.shape}")
    return array if is_traced(array) else to_host(array)


def float_dtype(dtype: Any) -> np.dtype:
    """The dtype in which data of this dtype is solved, under the current x64 flag."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize <= 4
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))


def require_rows(name: str, array: Array, ok: Array, rule: str) -> Array:
    """`array`, if `ok` holds in every row; `rule` completes "<name> must ..."."""
    if is_traced((array, ok)):
        return jnp.where(ok, array, jnp.nan)
    if not np.all(ok):
        row = int(np.argwhere(~np.asarray(ok))[0, 0])
        raise ValueError(f"{name} must {rule}, but row {row} is {array[row]}")
    return array


def require_finite_rows(name: str, finite: Array, weights: Array | None) -> Array:
    """Refuse NaN and infinity in rows that count. Returns whether all is well, for traced data."""
    if is_on_device(finite) and not is_traced(weights) and _all_count(finite, weights):
        return np.True_
    finite, weights = (
        x if x is None or is_traced((finite, weights)) else to_host(x) for x in (finite, weights)
    )
    ok = finite if weights is None else finite | (weights == 0)
    if not is_traced(ok) and not ok.all():
        raise ValueError(
            f"{name} has NaN or infinity in row {int(np.argmin(ok))}, the first of "
            f"{int((~ok).sum())} such rows. Fill them in, or leave them out with weights of 0."
        )
    return ok.all()


@program
def _all_count(finite: Array, weights: Array | None) -> Array:
    return (finite if weights is None else finite | (weights == 0)).all()


def is_on_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and not is_traced(x)


def finite_rows(array: Array) -> Array:
    return namespace(array).isfinite(array).all(axis=tuple(range(1, array.ndim)))


def as_weights(weights: Any, n: int, dtype: Any) -> Array | None:
    """Example weights, scaled to a mean of 1."""
    if weights is None:
        return None
    weights = as_column("weights", weights, n)
    ok = namespace(weights).isfinite(weights) & (weights >= 0)
    weights = require_rows("weights", weights.astype(float), ok, "be finite and non-negative")
    if not is_traced(weights) and not weights.any():
        raise ValueError("weights must not all be 0")
    weights = weights / weights.max()  # so that their sum cannot overflow
    return (weights / weights.mean()).astype(dtype)


def as_strength(name: str, x: Any) -> Array:
    """A penalty's strength: finite and non-negative, of any shape."""
    array = as_array(name, x)
    if is_traced(array):
        return jnp.where(array >= 0, array, jnp.nan)
    array = np.array(array, float)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be finite and non-negative, not {x}")
    return array


def as_positive(name: str, x: Any, zero: bool = False) -> Any:
    """A traceable hyperparameter: one positive number (or 0 if `zero`), or None."""
    if x is None:
        return None
    array = as_array(name, x)
    if array.ndim:
        raise ValueError(f"{name} must be one number; use jaxvr.sweep or jax.vmap for several")
    if is_traced(array):
        return jnp.where((array >= 0) if zero else (array > 0), array, jnp.nan)
    if not (0 < float(array) < np.inf or (zero and float(array) == 0)):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {x}")
    return float(array)


def as_count(name: str, x: Any, least: int = 1) -> Any:
    """A static hyperparameter: a whole number, or None."""
    if x is None:
        return None
    if is_traced(x):
        raise TypeError(f"{name} sets the shapes of the compiled program, so it cannot be traced")
    x = x.item() if getattr(x, "shape", None) == () else x
    if isinstance(x, bool) or not isinstance(x, numbers.Real) or x % 1 != 0 or x < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {x!r}")
    return int(x)  # type: ignore[call-overload]


def require_choice(name: str, x: Any, choices: Any) -> None:
    if x not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {x!r}")


def returned(name: str, value: PyTree, like: PyTree) -> PyTree:
    """What a user's function returned, if it has the shapes that it should."""
    shapes, wanted = (jax.tree.map(jnp.shape, x) for x in (value, like))
    if shapes != wanted:
        raise ValueError(f"{name} must return shape {wanted} here, but it returned {shapes}")
    return value


def returned_pair(name: str, value: Any, parts: str) -> tuple:
    """What a user's function returned, if it is a pair."""
    if not (isinstance(value, tuple) and len(value) == 2):
        raise TypeError(f"{name} must return the pair ({parts}), not {type(value).__name__}")
    return value


def require_memory(what: str, size: float, advice: str = "") -> None:
    """Refuse a request of `size` bytes that cannot fit."""
    if size > (limit := hardware.device_memory()):
        raise MemoryError(
            f"{what} needs {size / 1e9:,.1f} GB; the device has {limit / 1e9:.1f} GB free{advice}"
        )
