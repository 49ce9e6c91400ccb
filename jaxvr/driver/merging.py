"""Running the default method on a matrix's merged columns, and expanding only its result.

The method steps in those columns anyway. This spares it writing out every epoch's point in full.
"""

from collections.abc import Callable
from typing import Any

from jaxvr import tree
from jaxvr.driver.loop import Task
from jaxvr.driver.result import Result
from jaxvr.matrices.merged import Basis
from jaxvr.methods.base import declared
from jaxvr.newton.flattening import basis_for


def on_merged_columns(task: Task, run: Callable[[Task], Result]) -> Result:
    """`run(task)` from the null model. It sees the merged columns alone, if nothing is recorded."""
    problem: Any = task.problem
    basis = basis_for(problem) if declared(task.method).merges_columns else None
    if basis is None or task.record is not None:
        return run(task)
    smaller = tree.replace(problem, X=problem.X.stored)
    return _expanded(run(tree.replace(task, problem=smaller)), basis)


def _expanded(result: Result, basis: Basis) -> Result:
    state, snapshot = result.state, result.state.method.snapshot
    params, grad = (
        part._replace(coef=basis.expand(part.coef)) for part in (result.params, snapshot.grad)
    )
    method = tree.replace(state.method, snapshot=tree.replace(snapshot, params=params, grad=grad))
    state = tree.replace(state, params=params, method=method)
    return tree.replace(result, params=params, state=state)
