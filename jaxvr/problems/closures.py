"""Turning the traced values that a loss closes over into inputs of the problem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxvr import constants, staging
from jaxvr.products import at_full_precision


def hoist(function: Callable, *example_arguments: Any) -> tuple[Callable, list]:
    """A function that takes the captured values as a last argument, and those values.

    Otherwise `vmap` and `grad` would not see them as part of the problem. If nothing traced was
    captured, the function is returned as it is, so that its compilations are still found.
    """
    call = functools.partial(at_full_precision, lambda *arguments: function(*arguments))
    traced, shape = jax.make_jaxpr(call, return_shape=True)(*example_arguments)
    if not staging.is_traced(traced.consts):
        return function, []
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shape)

    def hoisted(*arguments: Any) -> Any:
        *arguments, captured = arguments  # type: ignore[assignment]
        return jax.tree.unflatten(
            structure, jaxpr_as_fun(ClosedJaxpr(jaxpr, captured))(*jax.tree.leaves(arguments))
        )

    return constants.as_pytree(hoisted), list(traced.consts)
