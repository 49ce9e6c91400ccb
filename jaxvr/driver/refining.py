"""Finishing in float64 a float32 run that rounding has stalled, or may have misled.

Columns such as times and row numbers can hide a gap from float32, or keep it from being bounded,
even though float32 can hold the answer. So the run goes on with a float64 copy of the data, and its
answer is rounded. What rounding costs is measured, and added to that run's bound.
"""

from typing import Any

import jax
import numpy as np

from jaxvr import devices, hardware, tree
from jaxvr.driver import loop, stopping
from jaxvr.driver.loop import Run, Task
from jaxvr.driver.result import State
from jaxvr.driver.stopping import Status
from jaxvr.methods.base import bind
from jaxvr.staging import with_floats
from jaxvr.tree import PyTree

_MOST_EPOCHS = 100
_AIM = 1 / 16  # This share of the tolerance leaves the rest for rounding the answer.
_SINGLE_PER_DOUBLE = 2.0**29  # This is the ratio of their eps.
_WORST_ROUNDING = 24  # Errors that all fall one way cost so many times what random ones do.


def refined(task: Task, stepper: Any, run: Run) -> Run:
    """The run with a better last point and bound, if float32 fell short. It is eager."""
    old, doubted = run.state, run.coarse & (run.code == Status.converged)
    is_due = stepper.refines and (doubted or run.code == Status.stalled)
    if not (is_due and _can_widen(task.problem, old.params)):
        return run
    tol = stopping.default_tol(old.params) if task.tol is None else float(task.tol)
    with jax.enable_x64(True):
        problem = jax.device_put(with_floats(task.problem, np.float64))
        if not problem.computes_in_float64(with_floats(old.params, np.float64)):
            return run
        wide = Task(problem, task.method, _AIM * tol, None, None, _MOST_EPOCHS)
        params, residual, spent = _finished(wide, old, doubted)

    new, passes = stepper.init(params, old.key), old.passes + spent
    report = stepper.report(new)
    monitor = tree.replace(
        old.monitor, value=report.value, residual=residual, passes=passes - report.passes
    )
    changes = {"params": params, "passes": passes, "converged": residual <= tol}
    state = tree.replace(old, method=new, monitor=monitor, **changes)
    return loop.with_last_state(task, stepper, run, state)


def _finished(wide: Task, old: State, doubted: Any) -> tuple[PyTree, Any, Any]:
    """The better of the old answer and the rounded one of float64; its residual; the passes."""
    init = with_floats(old.params, np.float64)
    stepper = bind(wide.method, wide.problem, init)
    first = loop.start(wide, stepper, init, old.key, null_value=old.monitor.null_value)
    found = loop.advance(wide, stepper, first).state
    best, rounded = stepper.report(found.method), with_floats(found.params, np.float32)
    judge = bind(wide.method, _unconstrained(wide.problem), init)
    before, after = (judge.value_at(p)[0] for p in (init, with_floats(rounded, np.float64)))

    # Huge coefficients can fit the rounding of two equal columns, but float32 cannot use them.
    cost = doubted * _WORST_ROUNDING * _SINGLE_PER_DOUBLE**2 * best.rounding
    params, value = (rounded, after) if before - after > cost else (old.params, before)
    excess = np.maximum(value - best.value, 0) + 2 * best.noise
    gain = np.maximum(found.monitor.null_value - best.value, 0)
    is_null = excess + gain <= old.monitor.resolution
    residual = found.monitor.residual + (0 if is_null else excess / gain)
    return params, np.float32(residual), np.float32(found.passes + 1)


def _unconstrained(problem: Any) -> Any:
    """Rounding moves a point just off a set, and projecting it back can cost far more."""
    if not problem.regulariser.is_constraint:
        return problem
    return tree.replace(problem, regulariser=tree.replace(problem.regulariser, penalty=None))


def _can_widen(problem: Any, params: PyTree) -> bool:
    single = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(params))
    fits = 4 * tree.nbytes(problem) < hardware.device_memory() and not devices.is_spread(problem)
    return single and fits and hardware.platform() != "tpu"
