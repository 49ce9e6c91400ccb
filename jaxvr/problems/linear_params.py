"""The parameters of a linear model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCOO, BCSR

from jaxvr import checks, frames, matrices, staging
from jaxvr.products import matmul
from jaxvr.streams.source import Stream
from jaxvr.tree import PyTree


class _Pair(NamedTuple):
    coef: Array
    intercept: Array


class _Names:
    """Column names in a pytree's structure. All are equal, so that none causes a compilation."""

    def __init__(self, columns: frames.Columns) -> None:
        self.columns = columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Names)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "columns"


_UNNAMED = _Names(None)
_KEYS = tuple(map(jax.tree_util.GetAttrKey, _Pair._fields))


class LinearParams(_Pair):
    """`coef` has shape (d,); `intercept` is 0 when it is not fitted.

    `columns` holds the column names if X was a data frame, and is None otherwise.
    """

    columns: frames.Columns = None
    _feature_axis = -1

    def predict(self, X: Any) -> Array:
        """The linear predictions z = X·coef + intercept, before any link or offset.

        A data frame's columns are matched by name to those that were fitted. If the parameters
        have the axes of a sweep, so has the result, ahead of the rows.
        """
        coef = self.in_order_of("X", frames.labels(X)).coef
        X = matrices.as_input(X)
        if isinstance(X, Stream):
            fitted = self.in_order_of("X", X.columns)
            parts = [fitted.predict(X.block(k)) for k in range(len(X.loaders))]
            return jnp.concatenate(parts, axis=self._feature_axis)
        if X.ndim not in (1, 2) or X.shape[-1] != coef.shape[-1]:
            raise ValueError(f"X must have {coef.shape[-1]} columns, not shape {X.shape}")
        if matrices.is_sparse(X):
            z = _sparse_product(X, coef.reshape(-1, X.shape[-1]).T)
            z = z.T.reshape(coef.shape[:-1] + X.shape[:-1])
        else:
            z = matmul(coef, X.astype(coef.dtype).T)
        return z + jnp.expand_dims(self.intercept, range(1 - X.ndim, 0))

    def in_order_of(self, name: str, columns: frames.Columns) -> Self:
        """The same model, for data called `name` whose columns have this order."""
        if (order := frames.positions(name, columns, self.columns)) is None:
            return self
        coef = jnp.take(self.coef, order, self._feature_axis)
        return frames.with_columns(self._replace(coef=coef), columns)

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        return frames.with_columns(super()._replace(**changes), self.columns)

    def _flatten(self) -> tuple[tuple, _Names]:
        return tuple(self), _UNNAMED if self.columns is None else _Names(self.columns)

    def _flatten_with_keys(self) -> tuple[tuple, _Names]:
        return tuple(zip(_KEYS, self, strict=True)), self._flatten()[1]

    @classmethod
    def _unflatten(cls, names: _Names, parts: Any) -> Self:
        params = cls(*parts)
        # A traced function is reused for other names, so it must neither see nor return these.
        if names.columns is None or staging.is_traced(tuple(params)):
            return params
        return frames.with_columns(params, names.columns)

    def __init_subclass__(cls) -> None:
        _register(cls)


def _register(cls: type[LinearParams]) -> None:
    jax.tree_util.register_pytree_with_keys(
        cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
    )


_register(LinearParams)


class MulticlassParams(LinearParams):
    """`coef` has shape (d, classes), and `intercept` (classes,)."""

    _feature_axis = -2

    def predict(self, X: Any) -> Array:
        by_class = LinearParams(jnp.swapaxes(self.coef, -1, -2), self.intercept)
        z = frames.with_columns(by_class, self.columns).predict(X)
        return jnp.moveaxis(z, jnp.ndim(self.intercept) - 1, -1)


def _sparse_product(X: Any, columns: Array) -> Array:
    """X·columns, in which a NaN or an infinity in X counts as it does in a dense product."""
    dtype = checks.float_dtype(columns.dtype)
    if scipy.sparse.issparse(X):
        if not staging.is_traced(columns):  # scipy compiles nothing
            return jnp.asarray(X.astype(dtype, copy=False) @ np.asarray(columns, dtype))
        X = X.tocoo()
        X = BCOO((jnp.asarray(X.data, dtype), jnp.stack(X.coords, axis=1)), shape=X.shape)
    return (X.to_bcoo() if isinstance(X, BCSR) else X).astype(dtype) @ columns.astype(dtype)


def linear_params(coef: Any, intercept: Any, outputs: tuple[int, ...]) -> LinearParams:
    # Two types, since under vmap the shapes cannot tell a class axis from a lane axis.
    return (MulticlassParams if outputs else LinearParams)(coef, intercept)


def pack_intercepts(carry: PyTree, problem: Any) -> tuple[Callable, Callable]:
    """Functions that stack the intercepts in a loop's carry, or drop fixed ones, and undo that.

    Each would otherwise take a kernel in every step, and XLA runs a loop of more than eight kernels
    three times as slowly on a CPU.
    """
    flatten = functools.partial(jax.tree.flatten, is_leaf=lambda x: isinstance(x, LinearParams))
    nodes, structure = flatten(carry)
    linear = [i for i, node in enumerate(nodes) if isinstance(node, LinearParams)]

    if not linear:
        return (lambda carry: carry), (lambda packed: packed)
    fitted = problem.fit_intercept

    def pack(carry: PyTree) -> tuple:
        parts = flatten(carry)[0]
        intercepts = jnp.stack([parts[i].intercept for i in linear]) if fitted else None
        return [part.coef if i in linear else part for i, part in enumerate(parts)], intercepts

    def unpack(packed: tuple) -> PyTree:
        parts, intercepts = list(packed[0]), packed[1]
        for row, i in enumerate(linear):
            intercept = intercepts[row] if fitted else nodes[i].intercept
            parts[i] = nodes[i]._replace(coef=parts[i], intercept=intercept)
        return jax.tree.unflatten(structure, parts)

    return pack, unpack
