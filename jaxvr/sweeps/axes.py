"""A sweep's axes: checking their values, and putting one of each into a lane's task."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxvr import checks, staging, tree
from jaxvr.driver.loop import Task
from jaxvr.penalties import Box
from jaxvr.problems.building import per_coefficient
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.regulariser import as_regulariser
from jaxvr.staging import xp
from jaxvr.sweeps import rows
from jaxvr.tree import PyTree

PENALTIES = ("l2", "l1", "scale")  # scale multiplies the other two
WEIGHTINGS = ("weights", "folds")


class Axis(NamedTuple):
    labels: Any  # the values if each is one number, else their positions
    table: PyTree  # the values, stacked
    held_out: Any = None  # for each value, the rows that validate it


def as_axes(task: Task, given: dict[str, Any]) -> dict[str, Axis]:
    """The checked axes, in the order given."""
    problem = task.problem
    possible = [*traced_fields(task.method), *PENALTIES, *_penalty_inputs(task)]
    possible += ["y"] * isinstance(problem, LinearModel) + [*WEIGHTINGS, "seeds"]
    for name in given:
        if name not in possible:
            static = name not in ("init", "epoch") and hasattr(task.method, name)
            cause = "is fixed in the compiled program, so loop over it" if static else "is unknown"
            raise TypeError(
                f"sweep has no axis {name!r}: it {cause}. The axes here are {', '.join(possible)}."
            )
        if name in _fields(problem.regulariser.penalty) and name not in _penalty_inputs(task):
            message = (
                f"sweep's own axis {name} leaves the penalty's {name} alone. Rename the field."
            )
            warnings.warn(message, stacklevel=3)
    if "l1" in given:
        as_regulariser(0.0, 1.0, problem.regulariser.penalty)  # refuses penalties that bar l1

    strengths = problem.regulariser.l2, problem.regulariser.l1
    alone = given.keys() & PENALTIES == {"scale"} and not staging.is_traced(strengths)
    if alone and not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(strengths)):
        raise ValueError("scale multiplies the problem's l2 and l1, but both are 0")

    def as_axis(name: str, values: Any) -> Axis:
        if name == "folds":
            fitted, held_out = rows.as_folds(problem, values)
            return Axis(np.arange(len(fitted)), fitted, held_out)
        values = as_list(name, values)
        if name == "weights":
            table = rows.as_weight_sets(problem, values)
            return Axis(np.arange(len(table)), table, table == 0)
        if name == "y":
            assert isinstance(problem, LinearModel)
            return Axis(np.arange(len(values)), rows.as_targets(problem, values))
        values = [_as_value(task, name, value) for value in values]
        table = _stack(name, values)
        bound = name in ("lower", "upper") and isinstance(problem.regulariser.penalty, Box)
        if isinstance(problem, LinearModel) and (bound or name in ("l2", "l1")):
            shape = (problem.X.shape[1], *problem.outputs)
            table = _stack(name, [per_coefficient(name, value, shape) for value in values])
        return Axis(table if getattr(table, "ndim", 0) == 1 else np.arange(len(values)), table)

    return {name: as_axis(name, values) for name, values in given.items()}


def as_list(name: str, values: Any) -> list:
    if hasattr(values, "shape"):  # a data frame would yield its headings
        values = checks.as_array(name, values)
        values = checks.namespace(values).asarray(values)
    if isinstance(values, str | dict) or not np.iterable(values):
        raise TypeError(f"{name} must be a list of values, such as [{values}], to be an axis")
    if not (values := list(values)):
        raise ValueError(f"{name} must have at least one value")
    return values


def lane_task(task: Task, tables: dict[str, PyTree], place: dict[str, Array], summed: bool) -> Task:
    """The task at one place in the grid. What no axis names stays shared among the lanes."""
    values = {name: pick(table, place[name]) for name, table in tables.items()}
    problem: Any = task.problem
    method, regulariser = _with_inputs(task.method, values), staging.fetch(problem.regulariser)
    changes = {name: values.get(name, getattr(regulariser, name)) for name in ("l2", "l1")}
    scales = [values["scale"]] if "scale" in values else []
    if factors := [values[name] for name in WEIGHTINGS if name in values]:
        problem, share = rows.reweighted(problem, factors)
        scales += [1 / share] * summed
    for scale in scales:
        changes = jax.tree.map(lambda a, s=scale: (s * a).astype(a.dtype), changes)
    if penalty := {name: values[name] for name in _penalty_inputs(task) if name in values}:
        changes["penalty"] = _with_inputs(regulariser.penalty, penalty)
    problem = tree.replace(problem, regulariser=tree.replace(regulariser, **changes))
    if "y" in values:
        problem = tree.replace(problem, y=jax.device_put(values["y"]))
    return tree.replace(task, problem=problem, method=method)


def pick(table: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[index], table)


def _as_value(task: Task, name: str, value: Any) -> PyTree:
    if name == "scale":
        return checks.as_positive(name, value, zero=True)
    if name in (*PENALTIES, "strength"):
        return checks.map_arrays(lambda leaf: checks.as_strength(name, leaf), value)
    if value is None:
        raise ValueError(f"{name} cannot hold None: leave the axis out to have it worked out")
    if name == "step_size" and not callable(value):
        return checks.as_positive(name, value)
    if name == "alpha":
        return checks.as_positive(name, value, zero=True)
    return checks.map_arrays(lambda leaf: checks.as_array(name, leaf) * 1.0, value)


def _stack(name: str, values: list[PyTree]) -> PyTree:
    xp = checks.namespace(values)
    try:
        return jax.tree.map(lambda *leaves: xp.stack(leaves), *values)
    except ValueError:
        raise ValueError(f"the values of {name} must all have one shape and structure") from None


def _children(node: Any) -> tuple[list, Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _fields(node: Any) -> list[str]:
    names = (getattr(path[0], "name", None) for path, _ in _children(node)[0] if path)
    return [name for name in names if name]


def traced_fields(node: Any) -> list[str]:
    """The names of a pytree's fields that are traced, other than those that other axes have."""
    return [name for name in _fields(node) if name not in (*PENALTIES, *WEIGHTINGS, "y")]


def _penalty_inputs(task: Task) -> list[str]:
    penalty = task.problem.regulariser.penalty
    if penalty is None:
        return []
    taken = [*traced_fields(task.method), "groups"]
    return [name for name in traced_fields(penalty) if name not in taken]


def _with_inputs(node: Any, values: dict[str, PyTree]) -> Any:
    children, structure = _children(node)
    changes = {name: values[name] for name in traced_fields(node) if name in values}
    return structure.unflatten(
        changes.get(getattr(path[0], "name", ""), child) for path, child in children
    )
