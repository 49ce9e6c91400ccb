"""From a problem to its objective, its plan, and a preconditioner for one point."""

import dataclasses
from typing import Any

from jax import Array

from jaxvr import hardware
from jaxvr.matrices.merged import Basis, Merged
from jaxvr.newton import plan, preconditioners
from jaxvr.newton.general_objective import GeneralObjective
from jaxvr.newton.linear_objective import LinearObjective
from jaxvr.newton.objective import Objective, Point
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.streamed_objective import StreamedObjective
from jaxvr.problems.base import Problem
from jaxvr.problems.finite_sum import FiniteSum
from jaxvr.problems.linear import LinearModel
from jaxvr.staging import xp
from jaxvr.tree import PyTree, replace

_OBJECTIVES: dict[type, Any] = {
    LinearModel: (LinearObjective, StreamedObjective),
    FiniteSum: (GeneralObjective, GeneralObjective),
}


def flatten(problem: Problem, params: PyTree) -> Objective:
    """The problem in flat coordinates. `params` is where a run starts, if that was given."""
    in_memory, streamed = _OBJECTIVES[type(problem)]
    return (streamed if problem.streams else in_memory).of(problem, params)


def basis_for(problem: Any) -> Basis | None:
    """The basis of X's merged columns, if it has any and their span holds the solution."""
    X = getattr(problem, "X", None)
    return X.basis if isinstance(X, Merged) and problem.regulariser.is_isotropic else None


def flatten_merged(problem: Any, params: PyTree) -> Objective:
    """`flatten`, but only over that span."""
    if (basis := basis_for(problem)) is None:
        return flatten(problem, params)
    is_needed = params is not None and not problem.row_loss.finite_everywhere
    start = params._replace(coef=basis.project(params.coef)) if is_needed else None
    objective: Any = flatten(replace(problem, X=problem.X.stored), start)
    return replace(objective, coordinates=replace(objective.coordinates, basis=basis))


def plan_for(objective: Objective, **overrides: Any) -> plan.Plan:
    step, accelerator = objective.regulariser.structure, hardware.on_accelerator()
    chosen = plan.choose(objective.shape, step, accelerator, **overrides)
    rank = chosen.rank and min(chosen.rank, objective.sizes[1])  # Padding adds no direction.
    most = objective.shape.outputs * objective.sizes[1]
    sets = tuple(sorted({min(size, most) for size in chosen.working_sets}))
    return dataclasses.replace(chosen, rows=objective.sizes[0], rank=rank, working_sets=sets)


def fresh_preconditioner(
    objective: Objective, point: Point, build: bool = False
) -> tuple[Preconditioner, Array]:
    """P at the point, and the passes that it took. Unless `build`, a costly one is a diagonal."""
    blank = preconditioners.blank(plan_for(objective), objective.n, point.w.shape, point.w.dtype)
    return blank.refresh(objective.hessian(point), xp.zeros(2, xp.uint32), xp.asarray(build))
