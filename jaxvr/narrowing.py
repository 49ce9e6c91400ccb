"""Refusing input that the dtype in which it is solved cannot hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxvr import staging
from jaxvr.checks import Array

# The rounding error that a column may have, as a share of its standard deviation.
FEATURE_SHARE = 0.5  # a linear model's X
VALUE_SHARE = 0.01  # everything else
_SAMPLE = 2**16  # entries that screen the columns
_BLOCK = 2**22  # entries of suspect columns that are examined at a time


def require_preserved(
    name: str,
    array: Any,
    dtype: Any,
    weights: Array | None,
    share: float = VALUE_SHARE,
    columns: Sequence | None = None,
) -> None:
    """Refuse a dense or scipy array if casting it to `dtype` destroys a column.

    Rows of weight 0 are ignored, and so are entries that are not finite.
    """
    dtype = np.dtype(dtype)
    if not _narrows(array.dtype, dtype) or not _on_host(array) or 0 in array.shape:
        return
    if columns is None and array.ndim > 1:
        columns = range(np.prod(array.shape[1:]))
    if scipy.sparse.issparse(array):
        array = array if array.format in ("csr", "csc") else array.tocsr()
    else:
        array = np.asarray(array).reshape(len(array), -1)
    unknown = weights is None or staging.is_traced(weights)
    rows = None if unknown else np.flatnonzero(staging.to_host(weights))

    found = (
        _wrapped(array, dtype, rows) if dtype.kind in "iu" else _blurred(array, dtype, rows, share)
    )
    for column, harm in found:
        where = name if columns is None else f"Column {columns[column]!r} of {name}"
        cure = "Subtract an origin, such as its first value"
        if not jax.config.jax_enable_x64:
            cure += ", or turn on jax_enable_x64"
        elif dtype.itemsize < 8:
            cure += ", or give X as float64, since jax_enable_x64 does not widen it"
        else:
            cure += ": even jax_enable_x64 keeps only 16 digits"
        raise ValueError(f"{where} does not survive the cast to {dtype}: {harm}. {cure}.")


def _narrows(source: np.dtype, target: np.dtype) -> bool:
    if jnp.issubdtype(source, jnp.integer) and target.kind == "f":
        return source.itemsize >= target.itemsize
    return source.itemsize > target.itemsize


def _on_host(array: Any) -> bool:
    """Whether the array can be read without a transfer."""
    if isinstance(array, jax.Array) and not staging.is_traced(array):
        return [device.platform for device in array.devices()] == ["cpu"]
    return isinstance(array, np.ndarray) or scipy.sparse.issparse(array)


def _wrapped(array: np.ndarray, dtype: np.dtype, rows: Any) -> Iterator[tuple[int, str]]:
    """The columns with an integer outside the range of `dtype`."""
    limits = np.iinfo(dtype)
    if limits.min <= int(array.min()) and int(array.max()) <= limits.max:
        return
    array = array if rows is None else array[rows]
    for ends in (array.max(axis=0), array.min(axis=0)):
        for column in np.flatnonzero(ends.astype(dtype) != ends):
            yield int(column), f"{ends[column]} would become {ends.astype(dtype)[column]}"


def _blurred(array: Any, dtype: np.dtype, rows: Any, share: float) -> Iterator[tuple[int, str]]:
    """The columns whose rounding error exceeds `share` of their standard deviation."""
    n, sparse = array.shape[0] if rows is None else len(rows), scipy.sparse.issparse(array)
    if n == 0:
        return
    # A column that holds a 0 varies by far more than rounding, so one sparse row rules most out.
    first = 0 if rows is None else rows[0]
    columns = np.unique(array[[first]].nonzero()[1]) if sparse else np.arange(array.shape[1])
    stride = max(1, n // max(8, _SAMPLE // max(1, len(columns))))
    sample = array[::stride] if rows is None else array[rows[::stride]]
    columns = columns[_suspect(sample[:, columns].toarray() if sparse else sample, dtype, n, share)]

    width = max(1, _BLOCK // array.shape[0])
    for start in range(0, len(columns), width):
        chosen = columns[start : start + width]
        block = array[:, chosen].toarray() if sparse else array[:, chosen]
        block = block if rows is None else block[rows]
        suspect = _suspect(block, dtype, n, share) & (block != block[:1]).any(axis=0)
        for column, values in zip(chosen[suspect], block.T[suspect], strict=True):
            error, deviation = _error_and_deviation(values, dtype)
            if error > share * deviation > 0:
                yield (
                    int(column),
                    f"rounding moves it by {error:.2g}, and its standard deviation is "
                    f"{deviation:.2g}",
                )


def _suspect(sample: np.ndarray, dtype: np.dtype, n: int, share: float) -> np.ndarray:
    """False for the columns of n rows that this sample of them proves to be safe.

    Two entries that are r apart make the standard deviation at least r/√(2n).
    """
    limits = np.finfo(dtype)
    low, high = (end.reduce(sample, axis=0).astype(float) for end in (np.fmin, np.fmax))
    size = np.maximum(np.abs(low), np.abs(high))
    with np.errstate(all="ignore"):
        error = float(limits.eps) * size + float(limits.tiny) * (size > 0)
        return ~(share * (high - low) / np.sqrt(2 * n) >= error)


def _error_and_deviation(values: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    """The root mean square of the rounding error, and the standard deviation."""
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype).astype(float)
    finite = np.isfinite(rounded)
    values, rounded = values[finite], rounded[finite]
    if not (size := np.abs(values.astype(float)).max(initial=0)):
        return 0.0, 0.0
    rounded[np.abs(rounded) < np.finfo(dtype).tiny] = 0  # as XLA does
    # A 64-bit integer is the sum of two parts that float64 holds exactly.
    whole = values.dtype.kind in "iu"
    low = values % 2048 if whole else 0
    high = (values - low).astype(float)
    error = np.sqrt(np.mean(((rounded - high - low) / size) ** 2))
    deviation = np.std((high - high[0] + low) / size)
    # Floats that differ only in their last bit, such as sums of shares, are a constant.
    constant = values.min() == values.max() or (not whole and deviation <= np.finfo(float).eps)
    return error * size, 0.0 if constant else deviation * size
