"""Finishing in float64 a float32 run that rounding has stalled.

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
from jaxvr.driver.stopping import Status
from jaxvr.methods.base import bind
from jaxvr.staging import with_floats
from jaxvr.tree import PyTree

_MOST_EPOCHS = 100
_AIM = 1 / 16  # This share of the tolerance leaves the rest for rounding the answer.


def refined(task: Task, stepper: Any, run: Run) -> Run:
    """The run with a better last point and bound, if it stalled in float32. It is eager."""
    old = run.state
    if not (
        stepper.refines and run.code == Status.stalled and _can_widen(task.problem, old.params)
    ):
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

        def solved(task: Task, init: PyTree) -> Run:
            first = loop.start(task, wide_stepper, init, old.key, null_value=old.monitor.null_value)
            return loop.advance(task, wide_stepper, first)

        found = solved(wide, init).state
        rounded = with_floats(found.params, np.float32), old.params
        params = min(rounded, key=lambda p: wide_stepper.value_at(with_floats(p, np.float64))[0])
        checked = solved(
            tree.replace(wide, tol=tol, max_epochs=0), with_floats(params, np.float64)
        ).state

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
