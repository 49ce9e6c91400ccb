"""A linear model's data, dense or sparse, behind the same few products."""

from typing import Any

import numpy as np

from jaxvr import checks, frames
from jaxvr.matrices.base import Matrix
from jaxvr.matrices.dense import Dense, as_dense
from jaxvr.matrices.sparse import Sparse, as_sparse, is_sparse
from jaxvr.streams.source import Stream

__all__ = ["Dense", "Matrix", "Sparse", "as_input", "as_matrix", "is_sparse"]


def as_input(X: Any) -> Any:
    """X as something with a shape and a real dtype, not yet copied."""
    if isinstance(X, Stream):
        return X
    if frames.is_frame(X):
        X = frames.as_matrix("X", X)
    if not is_sparse(X):
        return checks.as_array("X", X)
    checks.as_array("X", np.empty(0, X.dtype))
    return X


def as_matrix(
    X: Any, weights: checks.Array | None, may_merge: bool = False
) -> tuple[Matrix, checks.Array]:
    """The matrix for a checked input, and whether each of its rows was finite."""
    return as_sparse(X, weights, may_merge) if is_sparse(X) else as_dense(X, weights)
