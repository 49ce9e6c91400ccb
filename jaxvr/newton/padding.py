"""Rounding a small model's shape up, so that many problems share the same few programs.

The added rows have weight 0 and the added columns are 0, so neither changes the solution.
"""

import jax
import numpy as np

from jaxvr import tree
from jaxvr.hardware import pad
from jaxvr.matrices import Dense
from jaxvr.problems.linear import LinearModel

_COLUMN_GRAIN = 16
_MOST_COLUMNS = 128
_LEAST_ENTRIES = 2**14
_FINER_FROM = 2**16  # From so many entries on, the rows double rather than quadruple.
_MOST_ENTRIES = 2**20  # A larger problem is not worth the copy, nor the wasted work.


def rounded_shape(model: LinearModel) -> tuple[int, int]:
    """The shape of X to which the model is padded: its own, unless it is small and dense."""
    n, d = model.X.shape
    # A penalty that acts on more than one coordinate at a time would see the added columns.
    rows, width = next_size(n, d, model.regulariser.structure in ("smooth", "piecewise"))
    size = rows * max(width, *model.outputs, 1)
    small = model.X.is_dense and width <= _MOST_COLUMNS and size <= _MOST_ENTRIES
    return (rows, width) if small else (n, d)


def next_size(n: int, d: int, widen: bool = True) -> tuple[int, int]:
    """The least of a few standard shapes that holds n × d."""
    width = max(1, -(-d // _COLUMN_GRAIN)) * _COLUMN_GRAIN if widen else max(1, d)
    rows = 2 ** max(0, (_LEAST_ENTRIES // max(width, _COLUMN_GRAIN)).bit_length() - 1)
    while rows < n:
        rows *= 4 if rows * width < _FINER_FROM else 2
    return rows, width


def padded(model: LinearModel, shape: tuple[int, int]) -> LinearModel:
    """A copy of the model in which X has this shape. It always has weights."""
    n, y = shape[0], np.asarray(model.y)
    weights = np.ones(model.n, y.dtype) if model.weights is None else np.asarray(model.weights)
    arrays = {
        "X": Dense(pad(model.X.to_dense(), shape)),
        "y": np.concatenate([y, np.broadcast_to(y[weights.argmax()], (n - len(y), *y.shape[1:]))]),
        "weights": pad(weights * (n / model.n), (n,)),
        "offset": None if model.offset is None else pad(model.offset, (n,)),
    }
    return tree.replace(model, **jax.device_put(arrays))
