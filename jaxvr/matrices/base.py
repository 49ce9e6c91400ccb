"""What a linear model needs of its data matrix."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from jax import Array


class Rows(abc.ABC):
    """The products that a batch of rows offers."""

    if TYPE_CHECKING:  # A subclass may have these as fields or as properties.

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def dtype(self) -> np.dtype: ...

    @abc.abstractmethod
    def matvec(self, w: Array) -> Array:
        """Xw, for w of shape (d,) or (d, k)."""

    @abc.abstractmethod
    def rmatvec(self, a: Array) -> Array:
        """Xᵀa, for a of shape (n,) or (n, k)."""

    @abc.abstractmethod
    def to_dense(self) -> Array: ...


class Matrix(Rows):
    """A whole matrix. None of its operations copies it, except `to_dense`."""

    is_dense: ClassVar[bool]  # If so, any rows or columns are cheap to gather.
    origin: Any  # This much was subtracted from each column before it was stored, or None.

    @property
    @abc.abstractmethod
    def entries(self) -> int:
        """A product costs as much as reading so many entries of a dense matrix."""

    @property
    def unshifted(self) -> "Matrix":
        """X − origin."""
        return self

    @abc.abstractmethod
    def rows(self, rows: Array) -> Rows: ...

    @abc.abstractmethod
    def row_squares(self) -> Array:
        """Σⱼ xᵢⱼ²."""

    @abc.abstractmethod
    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        """Σᵢ weightsᵢ·(xᵢⱼ − centreⱼ)²."""

    @abc.abstractmethod
    def with_entries(self, place: Callable[[Array], Array]) -> Self:
        """The matrix with `place` applied to each array of entries. It may append zeros."""
