"""Making sure that a saved state belongs to the problem and method that are to carry it on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import staging
from jaxvr.driver.result import State
from jaxvr.matrices.streamed import outlined
from jaxvr.methods.base import bind
from jaxvr.problems.base import Problem
from jaxvr.tree import PyTree

_NAME_BYTES = 32
_ADVICE = "To start from its parameters, pass init=state.params instead."
OTHER_OBJECTIVE = f"state is from another problem: the data or the penalties differ. {_ADVICE}"


def names(problem: Problem, method: Any) -> np.ndarray:
    """Their names as an array, since a checkpoint keeps nothing else."""
    both = problem.name, type(getattr(method, "wrapped", method)).__name__
    return np.array(
        [list(name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES)) for name in both], np.uint8
    )


def decode(name: np.ndarray) -> str:
    """One row of `names` as text."""
    return name.tobytes().decode(errors="ignore").strip()


def require_match(state: Any, problem: Problem, method: Any) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must be a result's `.state`, not {type(state).__name__}")
    if np.ndim(state.epoch):
        raise ValueError("state holds several lanes: index one out, or resume under jax.vmap")
    if not staging.is_traced(state.names):
        require_names(np.asarray(state.names), problem, method)

    def layout(method_state: Any) -> dict:
        leaves = by_path(method_state).items()
        return {path: (np.shape(leaf), jnp.result_type(leaf)) for path, leaf in leaves}

    # A state may lack caches, and a migrated one may hold more than a new one does.
    needed = layout(first_state(problem, method, problem.as_params(state.params, "state")))
    given = layout(state.method)
    if any(needed.get(path, found) != found for path, found in given.items()) or not (
        given.keys() <= needed.keys() or getattr(state.method, "is_migrated", False)
    ):
        raise other_layout(problem)


def require_names(saved: np.ndarray, problem: Problem, method: Any) -> None:
    for what, *pair in zip(("problem", "method"), saved, names(problem, method), strict=True):
        old, given = map(decode, pair)
        if old != given:
            raise ValueError(f"state is from the {what} {old}, not {given}. {_ADVICE}")


def other_layout(problem: Problem) -> ValueError:
    return ValueError(
        f"state has other shapes or dtypes than this method needs for {problem}: the data, "
        f"the method's options or jax_enable_x64 differ. {_ADVICE}"
    )


def by_path(x: PyTree) -> dict[str, Any]:
    """The leaves, under the names by which a checkpoint knows them."""
    leaves = jax.tree.leaves_with_path(x)
    return {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in leaves}


def first_state(problem: Problem, method: Any, params: PyTree) -> Any:
    """The shapes of the method's state before any epoch."""
    return jax.eval_shape(_first_state, outlined(problem), method, params)


@staging.program
def _first_state(problem: Problem, method: Any, params: PyTree) -> Any:
    return bind(method, problem, params).init(params, jnp.zeros(2, jnp.uint32))
