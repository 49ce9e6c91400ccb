"""The default method's state, and its changes of layout."""

from typing import Any

import jax
import numpy as np

from jaxvr import staging, tree
from jaxvr.methods.base import MethodState
from jaxvr.newton import preconditioners
from jaxvr.newton.objective import Objective, Point
from jaxvr.newton.plan import Plan
from jaxvr.newton.policy import Progress
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.secants import Secants
from jaxvr.tree import pytree


@pytree
class PreconditionedState(MethodState):
    progress: Progress
    point: Point
    preconditioner: Preconditioner
    secants: Secants

    @property
    def is_migrated(self) -> bool:
        """Whether the state is from an earlier format, whose caches must be computed again."""
        return self.point is None

    @property
    def is_unstarted(self) -> Any:
        """Whether the state holds only its point, so that a run from it starts afresh there."""
        return self.progress.step_factor == 0


def unstarted(
    shapes: PreconditionedState, params: Any, values: Any, passes: Any
) -> PreconditionedState:
    """The states of lanes that were solved by other means, with these answers and costs."""
    zeros = jax.tree.map(lambda a: np.zeros((len(values), *a.shape), a.dtype), shapes)
    snapshot = tree.replace(zeros.snapshot, params=params, value=values)
    return tree.replace(zeros, snapshot=snapshot, passes=passes)


def blank_memory(
    objective: Objective, plan: Plan, n: int, dim: int
) -> tuple[Preconditioner, Secants]:
    shape, dtype = (objective.shape.outputs, dim), objective.coordinates.dtype
    return preconditioners.blank(plan, n, shape, dtype), Secants.empty(shape, dtype)


def resized(
    state: PreconditionedState, objective: Objective, plan: Plan, n: int, dim: int
) -> PreconditionedState:
    """A copy of the state on the host, cut or padded to n rows and vectors of length dim."""

    def copy_into(room: Any, leaf: Any) -> Any:
        # The blanks show the shapes, and hold what padding should: 1 on a diagonal, and else 0.
        room = np.array(room) if staging.is_short(room) else room  # Short ones may be shared.
        leaf = staging.to_host(leaf)
        shared = tuple(map(slice, map(min, room.shape, leaf.shape)))
        room[shared] = leaf[shared]
        return room[()]

    def like(leaf: Any, axis: int, size: int) -> Any:
        shape = tuple(size if k == axis else old for k, old in enumerate(np.shape(leaf)))
        return copy_into(staging.zeros(shape, leaf.dtype), leaf)

    state = staging.fetch(state)
    point = jax.tree.map(lambda leaf: like(leaf, 1, dim), tree.replace(state.point, rows=None))
    point = tree.replace(point, rows=jax.tree.map(lambda leaf: like(leaf, 0, n), state.point.rows))
    blanks = blank_memory(objective, plan, n, dim)
    P, secants = jax.tree.map(copy_into, blanks, (state.preconditioner, state.secants))
    return tree.replace(state, point=point, preconditioner=P, secants=secants)


def migrated(old: Any, new: PreconditionedState, objective: Objective) -> PreconditionedState:
    """A format 1 state with the caches of `new`, and with its secants in flat coordinates."""
    dtype, (moves, changes, *rest) = new.secants.moves.dtype, old.secants
    moves = staging.each(objective.coordinates.from_params, moves).astype(dtype)
    changes = staging.each(objective.coordinates.from_gradient, changes).astype(dtype)
    secants = Secants(moves, changes, *rest)
    return tree.replace(new, passes=old.passes, progress=old.progress, secants=secants)
