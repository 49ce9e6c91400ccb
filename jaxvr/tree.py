"""Pytrees as vectors, and dataclasses as pytrees. `optax.tree` has the rest of the arithmetic."""

import dataclasses
import inspect
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import optax

PyTree = Any
Scalar = float | jax.Array
T = TypeVar("T")

replace = dataclasses.replace
size, where, zeros_like = optax.tree.size, optax.tree.where, optax.tree.zeros_like


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `pytree` class as part of the compiled program rather than an input."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can trace."""
    own_repr = cls.__repr__ is object.__repr__  # A base class's summary is kept.
    # JAX finds the structures of two dataclasses equal whatever their classes, so `jit` would now
    # and then run one's program for the other. A static field with the class's name prevents that.
    cls.__annotations__ = inspect.get_annotations(cls) | {"_class": str}
    options: Any = {"kw_only": True, "repr": False, "metadata": {"static": True}}
    cls._class = dataclasses.field(default=cls.__qualname__, **options)  # type: ignore[attr-defined]
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, eq=False, repr=own_repr)(cls)
    )


def add(x: PyTree, y: PyTree, scale: Scalar = 1.0) -> PyTree:
    """x + scale·y, in the dtypes of x."""
    return jax.tree.map(lambda a, b: (a + scale * b).astype(a.dtype), x, y)


def subtract(x: PyTree, y: PyTree) -> PyTree:
    """x − y, in at least float32."""
    return optax.tree.sub(widen(x), widen(y))


def scale(factor: Scalar, x: PyTree) -> PyTree:
    """factor·x, in the dtypes of x."""
    return cast_like(optax.tree.scale(factor, x), x)


def dot(x: PyTree, y: PyTree) -> jax.Array:
    """The inner product, summed in at least float32."""
    return optax.tree.vdot(widen(x), widen(y))


def norm(x: PyTree) -> jax.Array:
    return jnp.sqrt(dot(x, x))


def widen(x: PyTree) -> PyTree:
    """Raise half-precision leaves to float32, in which sums can accumulate."""

    def widened(a: jax.Array) -> jax.Array:
        dtype = jnp.result_type(a)
        narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return a.astype(jnp.float32) if narrow else a

    return jax.tree.map(widened, x)


def cast_like(x: PyTree, like: PyTree) -> PyTree:
    """x in the dtypes of `like`, either of which may hold Python numbers."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), x, like)


def nbytes(x: PyTree) -> int:
    """The bytes in the leaves, which may be mere shapes."""
    leaves = (a if hasattr(a, "dtype") else np.asarray(a) for a in jax.tree.leaves(x))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
