"""A user's object that is not a pytree, as a constant of the compiled program."""

import hashlib
import inspect
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_DEPTH = 6  # An object's attributes are followed this far.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def as_pytree(value: Any) -> Any:
    """The value itself if JAX can look inside it, else a constant that stands in for it."""
    return Constant(value) if jax.tree_util.all_leaves([value]) else value


@jax.tree_util.register_pytree_node_class
class Constant:
    """Programs are compiled anew whenever the object's attributes have changed."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def __call__(self, *arguments: Any) -> Any:
        return self.wrapped(*arguments)

    def tree_flatten(self) -> tuple[tuple, "_Version"]:
        return (), _Version(self.wrapped)

    @classmethod
    def tree_unflatten(cls, version: "_Version", _: Any) -> "Constant":
        return cls(version.value)


class _Version:
    """An object as it is now."""

    def __init__(self, value: Any) -> None:
        self.value, self.contents = value, _contents(value, _DEPTH)

    def __eq__(self, other: Any) -> bool:
        same = isinstance(other, _Version) and self.contents == other.contents
        hashable = type(self.value).__hash__ is not None  # Equal ones then stay equal.
        return same and (self.value is other.value or (hashable and self.value == other.value))

    def __hash__(self) -> int:
        return hash(type(self.value))


def _contents(value: Any, depth: int) -> Any:
    """Something that compares equal only while the value holds the same data."""
    if isinstance(value, int | float | complex | str | bytes | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, str(value.dtype), hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, jax.Array):  # It cannot change, and is kept so that its id is not reused.
        return _Identity(value)
    if depth == 0 or isinstance(value, _OPAQUE):
        return _Identity(value)
    if isinstance(value, types.MethodType):
        parts: Any = [value.__func__, value.__self__]
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    else:
        names = (name for name in dir(value) if not name.startswith(("__", "_abc_")))
        found = ((name, inspect.getattr_static(value, name, None)) for name in names)
        parts = [
            getattr(value, name, None) if inspect.ismemberdescriptor(part) else part
            for name, part in found
            if not (inspect.ismethoddescriptor(part) or isinstance(part, property))
        ]
    return [_contents(part, depth - 1) for part in parts]


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
