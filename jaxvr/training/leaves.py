"""Pytrees as network libraries make them: with boxed arrays, and leaves that are not trained."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr.tree import PyTree


def trainable(params: PyTree) -> PyTree:
    """`params` with None in place of each leaf that is not trained.

    A tree that `jax.grad` accepts is trained whole. Any other is a model with its settings inside,
    and a Python float there is a setting too, such as a dropout rate: only its arrays are trained.
    """

    def is_float_array(leaf: Any) -> bool:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
        return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)

    if all(is_float_array(x) or isinstance(x, float | complex) for x in jax.tree.leaves(params)):
        return params
    return jax.tree.map(lambda x: x if is_float_array(x) else None, params)


def fill(x: PyTree, rest: PyTree) -> PyTree:
    """x with each None replaced by what `rest` has there."""
    return jax.tree.map(lambda a, b: b if a is None else a, x, rest, is_leaf=lambda a: a is None)


def conform(x: PyTree, like: PyTree, name: str) -> PyTree:
    """The leaves of x in the containers of `like`, or an error that names x.

    Leaves are matched by path, because the same parameters come in different containers: nnx boxes
    an array as a Param in the model and an OptVariable in the optimiser, and unboxes it for optax.
    Where `like` has None, as equinox marks what is not trained, x's leaves are left out.
    """
    given = {_address(path): leaf for path, leaf in jax.tree.leaves_with_path(x)}

    def take(path: jax.tree_util.KeyPath, expected: Any) -> Any:
        address = _address(path)
        leaf = given.pop(address, None)
        if expected is None:
            return None
        if leaf is None:
            raise ValueError(
                f"{name} must have the structure of the parameters, but {name}{address} is not an "
                f"array. Got {jax.tree.structure(x)}; expected {jax.tree.structure(like)}."
            )
        if jnp.shape(leaf) != jnp.shape(expected):
            raise ValueError(
                f"{name}{address} has shape {jnp.shape(leaf)}, but that parameter has shape "
                f"{jnp.shape(expected)}."
            )
        return leaf

    conformed = jax.tree.map_with_path(take, like, is_leaf=lambda a: a is None)
    if given:
        raise ValueError(f"{name}{next(iter(given))} is not one of the parameters being trained.")
    return conformed


def gradient_at(grad_fn: Callable, stored: PyTree, params: PyTree, like: PyTree) -> PyTree:
    """The gradient at stored parameters, which take what is not trained from `params`."""
    at = stored if params is None else fill(stored, params)
    return conform(grad_fn(at), like, "grad_fn(params)")


def copied(x: PyTree, like: PyTree, name: str) -> PyTree:
    """x in the containers and dtypes of `like`, in buffers that outlive a step's donation."""
    return jax.tree.map(lambda a, b: jnp.array(a, b.dtype), conform(x, like, name), like)


def _address(path: jax.tree_util.KeyPath) -> str:
    address = jax.tree_util.keystr(path)
    while address.endswith(".value"):  # the inside of a flax box
        address = address.removesuffix(".value")
    return address


def value_and_grad(loss: Callable[..., Any], has_aux: bool) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad`, with None as the gradient of each leaf that cannot have one."""

    def evaluate(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        def of_trained(trained: PyTree) -> Any:
            output = loss(fill(trained, params), *args, **kwargs)
            if isinstance(output, tuple) and not has_aux:
                raise TypeError("loss returned a tuple. If that is (loss, aux), pass has_aux=True.")
            return output

        trained = trainable(params)
        if not jax.tree.leaves(trained):
            raise TypeError("params holds no floating-point array, so it has no gradient.")
        return jax.value_and_grad(of_trained, has_aux=has_aux)(trained)

    return evaluate
