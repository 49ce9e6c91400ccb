"""Read a batch from any loader, and find how much it counts towards the mean."""

import math
from collections.abc import Callable
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr.staging import is_traced
from jaxvr.tree import PyTree, Scalar


def as_arrays(batch: PyTree) -> PyTree:
    """The batch with its data frames, tensors, integers and lists of numbers as arrays."""

    def is_numbers(x: Any) -> bool:
        if not isinstance(x, list) or not x:
            return False
        return all(isinstance(item, Number) or is_numbers(item) for item in x)

    def convert(x: Any) -> Any:
        array_like = is_numbers(x) or type(x) is int or hasattr(x, "__array__")
        # A copy, because a loader may refill its buffer while the device is still reading it.
        return np.asarray(x).copy() if array_like and not isinstance(x, jax.Array) else x

    return jax.tree.map(convert, batch, is_leaf=is_numbers)


def weigh(batch: PyTree, weight: Callable[[PyTree], Scalar] | None, index: int) -> Scalar:
    """`weight(batch)`, or by default the number of rows."""
    if weight is None:
        return float(_rows(batch, index))
    value = weight(batch)
    if np.ndim(value):
        raise ValueError(
            f"weight must return one number for a batch, such as its mask's sum, but for batch "
            f"{index} it returned shape {np.shape(value)}."
        )
    if is_traced(value):
        return value
    if not 0 <= float(value) < math.inf:
        raise ValueError(
            f"weight must be finite and not negative, but is {value} for batch {index}."
        )
    return float(value)


def _rows(batch: PyTree, index: int) -> int:
    # A sparse matrix is a pytree, but its leaves are as long as its non-zeros, not its rows.
    parts = jax.tree.leaves(batch, is_leaf=lambda x: hasattr(x, "shape"))
    arrays = [x for x in parts if np.ndim(x)]
    # A raw key that travels with the batch is two words, not two rows.
    data = [x for x in arrays if (x.shape, x.dtype) != ((2,), jnp.uint32)] or arrays
    lengths = {x.shape[0] for x in data}
    if len(lengths) != 1:
        raise ValueError(
            f"Cannot count the examples of batches[{index}], whose leaves have shapes "
            f"{jax.tree.map(np.shape, batch)}. Each item of batches must be one batch, with "
            "arrays that share a leading axis; otherwise pass weight=lambda batch: its size."
        )
    return lengths.pop()
