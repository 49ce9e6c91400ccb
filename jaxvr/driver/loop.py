"""The loop of a solve: start a run, take epochs until it ends, and make its result.

A stepper's arrays may lead with the axes of a block of lanes, which all that is here carries along.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.driver import resuming, stopping
from jaxvr.driver.result import FORMAT, History, Result, State
from jaxvr.driver.stopping import RUNNING, Status
from jaxvr.methods.base import blank
from jaxvr.methods.stepper import Origin, Report, Watch
from jaxvr.problems.base import Problem
from jaxvr.staging import select, xp
from jaxvr.tree import PyTree, Scalar, pytree, static


@pytree
class Task:
    """What stays fixed during one call of `solve`."""

    problem: Problem
    method: Any
    tol: Scalar | None
    record: Any
    record_every: int | None = static()
    max_epochs: int = static()
    timed: bool = static(default=False)

    @property
    def watch(self) -> Watch | None:
        return None if self.record_every is None else Watch(self.record, self.record_every)


class Run(NamedTuple):
    state: State
    code: Array
    history: History
    records: PyTree
    first_epoch: Array  # The state had this count when the call began.
    clock: Array  # All lanes share this count of the call's epochs, even those that have ended.
    coarse: Array  # The last bound deserves a second look in float64.


def start(task: Task, stepper: Any, init: PyTree, key: Array, null_value: Any = None) -> Run:
    """A run of no epochs yet. A problem with no null model measures progress from `null_value`."""
    method_state = stepper.init(init, _epoch_key(key, -1))
    report = stepper.report(method_state)
    state = _first_state(task, method_state, report, stepper.origin(report, null_value), key)
    return _begin(task, stepper, state, xp.full_like(state.epoch, RUNNING))


def resume(task: Task, stepper: Any, state: State) -> Run:
    """A run that carries on from a saved state. It has diverged if that is another problem's."""
    method_state = stepper.adopt(state.method)
    state = tree.replace(staging.fetch(tree.replace(state, method=None)), method=method_state)
    (value, margin), saved = stepper.value_at(state.params), state.monitor.value
    converged = state.converged & (state.monitor.residual <= _tol(task, state))
    code = xp.where(converged, int(Status.converged), RUNNING)
    fits = (xp.abs(value - saved) <= margin) | ~xp.isfinite(saved)
    code = xp.where(fits, code, int(Status.diverged)).astype(xp.int32)
    return _begin(task, stepper, tree.replace(state, converged=code == Status.converged), code)


def advance(task: Task, stepper: Any, run: Run) -> Run:
    """Take epochs until every lane has ended."""
    return staging.while_loop(is_running, functools.partial(next_epoch, task, stepper), run)


def is_running(run: Run) -> Any:
    return staging.any_lane(run.code == RUNNING)


def next_epoch(task: Task, stepper: Any, run: Run) -> Run:
    old, live, clock = run.state, run.code == RUNNING, run.clock + 1
    key = _epoch_key(old.key, run.first_epoch + run.clock)
    method_state, inside = stepper.epoch(old.method, key, task.watch, live)
    state = tree.replace(old, method=method_state, epoch=old.epoch + live)
    state, code, coarse = _test(task, stepper, state, clock == task.max_epochs, live)

    history, records = _write(run.history, clock, _entry(state), live), run.records
    if task.record_every is not None:
        records = _write(records, run.clock, inside, live)
    elif task.record is not None:
        records = _write(records, clock, _record(task, stepper, state), live)
    code, coarse = select(live, (code, coarse), (run.code, run.coarse))
    return Run(state, code, history, records, run.first_epoch, clock, coarse)


def with_last_state(task: Task, stepper: Any, run: Run, state: State) -> Run:
    """A run that has ended, with another state in place of its last."""
    live, records = xp.ones((), bool), run.records
    if task.record is not None and task.record_every is None:
        records = _write(records, run.clock, _record(task, stepper, state), live)
    history = _write(run.history, run.clock, _entry(state), live)
    code = xp.int32(Status.converged if state.converged else Status.stalled)
    return run._replace(state=state, code=code, history=history, records=records)


def finish(task: Task, stepper: Any, run: Run) -> Result:
    state, problem = run.state, task.problem
    separable = stepper.separates(state.params, state.monitor.value < state.monitor.null_value / 10)
    state = tree.replace(state, method=stepper.export(state.method))
    history = run.history._replace(seconds=stepper.seconds(run.history) if task.timed else None)
    rest = run.code, history, run.records, _tol(task, state), separable
    return Result(state.params, state.monitor.value, state, *rest, problem.exact, problem.narrowed)


def ended(task: Task, report: Report, origin: Origin, history: History, key: Array) -> Result:
    """The result of lanes that converged in another run, from its last report and their history."""
    lanes, epochs, none = np.shape(report.value), history.value.shape[-1] - 1, 0 * report.value
    state = _first_state(task, None, report, origin, key)
    monitor = tree.replace(
        state.monitor,
        residual=history.residual[..., -1],
        passes=(history.passes - history.own_passes)[..., -1],
    )
    changes = {"monitor": monitor, "passes": history.passes[..., -1], "converged": none == 0}
    state = tree.replace(state, epoch=state.epoch + epochs, **changes)
    whole = blank(_entry(state), task.max_epochs + 1, len(lanes))
    whole = jax.tree.map(lambda a, b: staging.write(a, (..., slice(epochs + 1)), b), whole, history)
    rest = xp.full(lanes, Status.converged, xp.int32), whole, None, _tol(task, state), none != 0
    return Result(
        report.params, report.value, state, *rest, task.problem.exact, task.problem.narrowed
    )


def _first_state(
    task: Task, method_state: Any, report: Report, origin: Origin, key: Array
) -> State:
    lanes = np.shape(report.value)
    monitor, names = stopping.start(report, origin), _names(task)
    return State(
        method=method_state,
        monitor=monitor,
        params=report.params,
        key=xp.broadcast_to(key, (*lanes, 2)),
        epoch=xp.zeros(lanes, xp.int32),
        passes=report.passes + monitor.passes,
        converged=xp.zeros(lanes, bool),
        names=xp.broadcast_to(names, lanes + names.shape),
        format=xp.full(lanes, FORMAT, xp.int32),
    )


def _begin(task: Task, stepper: Any, state: State, code: Array) -> Run:
    lanes, records, true = np.ndim(code), None, xp.ones_like(code, bool)
    coarse = ~true
    if task.max_epochs == 0:
        state, code, coarse = _test(task, stepper, state, true, true)
    bounded = stepper.is_bounded(true)
    code = xp.where(bounded, code, xp.int32(Status.unbounded))
    state = tree.replace(state, converged=state.converged & bounded)
    history = _write(blank(_entry(state), task.max_epochs + 1, lanes), 0, _entry(state), true)
    if task.record_every is not None:
        with staging.eagerly(False):
            shapes = jax.eval_shape(stepper.epoch, state.method, state.key, task.watch, true)[1]
        records = blank(shapes, task.max_epochs, lanes)
    elif task.record is not None:
        record = jax.tree.map(xp.asarray, _record(task, stepper, state))
        records = _write(blank(record, task.max_epochs + 1, lanes), 0, record, true)
    return Run(state, code, history, records, state.epoch, xp.int32(0), coarse)


def _test(task: Task, stepper: Any, state: State, last: Any, live: Array) -> tuple:
    report: Report = stepper.report(state.method)

    def certify(due: Array, request: Any) -> Any:
        return stepper.certify(state.method, report.params, due, request)

    tol = _tol(task, state)
    polish = xp.isfinite(report.finer) & (task.tol is None or stepper.always_polishes)
    monitor, code, coarse = stopping.test(report, state.monitor, certify, tol, polish, last, live)
    # A run that overflows reports its last finite point. The l2 term sees every parameter.
    params, monitor = select(
        live & xp.isfinite(report.value), (report.params, monitor), (state.params, state.monitor)
    )
    passes, converged = select(
        live,
        (report.passes + monitor.passes, code == Status.converged),
        (state.passes, state.converged),
    )
    changes = {"monitor": monitor, "params": params, "passes": passes, "converged": converged}
    return tree.replace(state, **changes), code, coarse


def _names(task: Task) -> np.ndarray:
    return resuming.names(task.problem, task.method)


def _tol(task: Task, state: State) -> Array:
    tol = stopping.default_tol(state.params) if task.tol is None else task.tol
    return xp.full_like(state.monitor.value, tol)


def _entry(state: State) -> History:
    return History(
        state.monitor.value,
        state.monitor.residual,
        state.passes,
        state.passes - state.monitor.passes,
    )


def _record(task: Task, stepper: Any, state: State) -> PyTree:
    return stepper.record(task.record, state.params, state.method)


def _write(log: PyTree, position: Any, entry: PyTree, live: Array) -> PyTree:
    index = (*[slice(None)] * np.ndim(live), position)
    return jax.tree.map(lambda a, b: staging.write(a, index, select(live, b, a[index])), log, entry)


def _epoch_key(words: Array, epoch: Any) -> Array:
    """Threefry makes any two keys independent, so they need only differ."""
    offset = xp.asarray(epoch + 2).astype(xp.uint32) * np.uint32(0x9E3779B9)
    return xp.stack([words[..., 0] + offset, words[..., 1]], axis=-1)
