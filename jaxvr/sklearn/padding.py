"""Rounding the data's shape up, so that folds and small data sets share one compilation.

The added rows have weight 0 and the added columns are 0, so neither changes the solution.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse

from jaxvr.hardware import pad
from jaxvr.matrices.dense import to_device
from jaxvr.newton.padding import next_size

_SMALL = 2**17  # entries; a solve of this size takes far less time than compiling it
_ROW_GRAIN = 32


def padded_shape(n: int, d: int) -> tuple[int, int]:
    """A standard shape for small data, and otherwise about 3% more rows and columns at most."""
    rows, columns = next_size(n, d)
    if rows * columns <= _SMALL:
        return rows, columns
    return _round_up(n, _ROW_GRAIN), _round_up(d, 1)


def pad_matrix(X: Any) -> Any:
    """X in its padded shape. Small data is always dense float64, which saves more compilations."""
    shape, sparse = padded_shape(*X.shape), scipy.sparse.issparse(X)
    if math.prod(shape) <= _SMALL:
        return pad(X.toarray() if sparse else X, shape).astype(np.float64, copy=False)
    if sparse:
        starts = np.pad(X.indptr, (0, shape[0] - X.shape[0]), mode="edge")
        return scipy.sparse.csr_array((X.data, X.indices, starts), shape)
    return to_device("X", X, X.dtype, shape)[0]  # the one copy that a problem would make anyway


def _round_up(size: int, least_grain: int) -> int:
    grain = max(least_grain, 1 << max(0, size.bit_length() - 6))
    return -(-size // grain) * grain
