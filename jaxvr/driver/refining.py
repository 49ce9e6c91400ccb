"""Finishing in float64 a float32 run that rounding has stalled, or may have misled.

Columns such as times and row numbers can hide a gap from float32, or keep it from being bounded,
even though float32 can hold the answer. So the run goes on with a float64 copy of the data, and its
answer is rounded and then certified.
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
    old, doubted = run.state, run.coarse and run.code == Status.converged
    is_due = stepper.refines and (doubted or run.code == Status.stalled)
    if not (is_due and _can_widen(task.problem, old.params)):
        return run
    tol = stopping.default_tol(old.params) if task.tol is None else float(task.tol)
    with jax.enable_x64(True):
        problem, init = (
            jax.device_put(with_floats(task.problem, np.float64)),
            with_floats(old.params, np.float64),
        )
        if not problem.computes_in_float64(init):
            return run
        wide = Task(problem, task.method, _AIM * tol, None, None, _MOST_EPOCHS)
        wide_stepper = bind(task.method, problem, init)

        def solved(task: Task, init: PyTree) -> State:
            init, null = with_floats(init, np.float64), old.monitor.null_value
            first = loop.start(task, wide_stepper, init, old.key, null_value=null)
            return loop.advance(task, wide_stepper, first).state

        def value(params: PyTree) -> float:
            return wide_stepper.value_at(with_floats(params, np.float64))[0]

        found = solved(wide, init)
        rounded = with_floats(found.params, np.float32)
        gain = value(old.params) - value(rounded)
        # Huge coefficients can fit the rounding of two equal columns, but float32 cannot use them.
        cost = _WORST_ROUNDING * _SINGLE_PER_DOUBLE**2 * wide_stepper.report(found.method).rounding
        params = rounded if gain > doubted * cost else old.params
        checked = solved(tree.replace(wide, tol=tol, max_epochs=0), params)

    new, spent = stepper.init(params, old.key), np.float32(found.passes + checked.passes)
    report, residual = stepper.report(new), np.float32(checked.monitor.residual)
    passes = old.passes + spent
    monitor = tree.replace(
        old.monitor, value=report.value, residual=residual, passes=passes - report.passes
    )
    changes = {"params": params, "passes": passes, "converged": checked.converged}
    state = tree.replace(old, method=new, monitor=monitor, **changes)
    return loop.with_last_state(task, stepper, run, state)


def _can_widen(problem: Any, params: PyTree) -> bool:
    single = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(params))
    fits = 4 * tree.nbytes(problem) < hardware.device_memory() and not devices.is_spread(problem)
    return single and fits and hardware.platform() != "tpu"
