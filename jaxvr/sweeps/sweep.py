"""The entry point: check the arguments, run the grid, and name its axes."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxvr import checks, frames, sampling, staging, tree
from jaxvr.devices import as_mesh, is_spread
from jaxvr.driver import resuming
from jaxvr.driver.result import Result, State
from jaxvr.driver.solve import (
    ConvergenceWarning,
    as_init,
    as_key,
    as_task,
    require_resumable,
    solve_traced,
)
from jaxvr.driver.stopping import Status
from jaxvr.methods.base import declared
from jaxvr.problems.base import Problem
from jaxvr.streams.reader import Piece
from jaxvr.sweeps import blocks, rows
from jaxvr.sweeps.axes import PENALTIES, WEIGHTINGS, Axis, as_axes, as_list
from jaxvr.sweeps.blocks import Job, Places
from jaxvr.sweeps.result import SCORED_AT_ONCE, Sweep
from jaxvr.sweeps.running import Grid, run_grid
from jaxvr.tree import PyTree


def sweep(
    problem: Problem,
    method: Any = None,
    init: PyTree = None,
    key: Any = None,
    tol: Any = None,
    max_epochs: int = 500,
    record: Callable[[PyTree, Any], PyTree] | None = None,
    progress: bool | None = None,
    *,
    record_every: int | None = None,
    state: State | None = None,
    timed: bool = False,
    seeds: int | Sequence[int] | None = None,
    warm_start: bool | None = None,
    summed_loss: bool = False,
    keep_state: bool | None = None,
    max_lanes: int | None = None,
    devices: Sequence[jax.Device] | Mesh | None = None,
    **axes: Any,
) -> Sweep:
    """`solve` at every point of a grid, with one compilation and one copy of the data.

    Each point is a lane with its own status. The arguments up to `timed` are those of `solve`.
    Timed lanes run one after another, so that each has its own seconds.

    Args:
      **axes: lists of values, which replace the method's or the problem's own: `step_size`, `l2`,
        `l1`, `y`, or any other traced field of the method or the penalty. `scale` multiplies
        l2 and l1 together. `weights` is a list of sets of example weights. `folds` is a count, a
        label for each row, a scikit-learn splitter, or (train, test) pairs. The result has the
        axes in the order given.
      seeds: a count or a list, for a last axis. Seed s is the run of `solve(key=s)`.
      warm_start: whether each lane starts from its neighbours' answers along a penalty,
        and lanes may be solved together. By default they are for a linear model under the
        default method.
      summed_loss: hold l2 and l1 fixed against the sum of the losses and not their mean, as
        scikit-learn's C is, so that a fold with fewer rows is penalised more.
      keep_state: whether to keep what `state=` needs to carry on. By default it is kept if it
        takes at most 64 MB.
      max_lanes: the most lanes that a device runs at once; by default as many as fit and pay.
      devices: spread the lanes over these, such as `jax.devices()`.

    Examples:
      >>> problem = jaxvr.least_squares([[1.0], [2.0], [3.0]], [2, 4, 6])
      >>> results = jaxvr.sweep(problem, jaxvr.svrg(), step_size=[0.01, 0.1], seeds=3)
      >>> results
      Sweep(step_size [0.01, 0.1] × seeds [0, 1, 2]: 6 converged)
      >>> results.params.coef.shape
      (2, 3, 1)
    """
    task = as_task(problem, method, tol, max_epochs, record, record_every, timed)
    for name, flag in {
        "progress": progress,
        "warm_start": warm_start,
        "keep_state": keep_state,
    }.items():
        checks.require_choice(name, flag, (None, False, True))
    max_lanes, mesh = checks.as_count("max_lanes", max_lanes), None
    if timed and (devices is not None or max_lanes not in (None, 1)):
        raise ValueError("timed runs one lane at a time, so it takes no devices or max_lanes")
    if devices is not None:
        mesh = as_mesh(devices)
        if is_spread(problem) or problem.streams:
            raise ValueError(
                "devices spreads the lanes, but the rows are spread already, or a stream"
            )

    checked = as_axes(task, axes)
    if "y" in checked:
        task = tree.replace(task, problem=rows.for_targets(task.problem, checked["y"].table))
    grid = _as_grid(checked, seeds, key)
    tables = {name: axis.table for name, axis in checked.items()}
    job = Job(task, tables, as_init(problem, init), mesh, state is not None, bool(summed_loss))
    if state is not None:
        require_resumable(state, init, key)
        state = _as_lanes(state, job, grid)

    traced = staging.must_trace(job, grid.keys, state)
    if traced:
        if warm_start or max_lanes:
            raise ValueError("warm_start and max_lanes need a sweep that is outside jit and vmap")
        result = _run_traced(job, grid, state)
    else:
        along = _path_axis(job, checked, warm_start)
        together = warm_start is not False and _wants_answers(job, checked) and job.init is None
        result = run_grid(
            job, grid, along, together, state, 1 if timed else max_lanes, keep_state, progress
        )
    results = _as_sweep(result, job, grid, checked)
    if not traced:
        _warn(results)
    return frames.name_result(results, problem)


def _as_grid(axes: dict[str, Axis], seeds: Any, key: Any) -> Grid:
    labels = {name: axis.labels for name, axis in axes.items()}
    if seeds is None:
        if not axes:
            raise TypeError("sweep needs an axis, such as l2=[0.1, 1.0] or seeds=8")
        return Grid(labels, _readable(_key_words(key))[None])
    if isinstance(seeds, numbers.Number):
        seeds = range(checks.as_count("seeds", seeds))
    seeds = np.array([checks.as_count("seeds", seed, least=0) for seed in as_list("seeds", seeds)])
    keys: Any = np.stack([0 * seeds, seeds % 2**32], axis=1).astype(np.uint32)
    if key is not None:
        root = jax.random.wrap_key_data(_key_words(key), impl="threefry2x32")
        keys = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(root, keys[:, 1]))
    return Grid({**labels, "seeds": seeds}, _readable(keys))


def _key_words(key: Any) -> Any:
    with staging.eagerly(not staging.is_traced(key)):
        return sampling.key_words(as_key(key))


def _readable(x: Any) -> Any:
    return checks.namespace(x).asarray(x)


def _as_lanes(state: Any, job: Job, grid: Grid) -> State:
    """A saved state with its lanes in one axis."""
    if not isinstance(state, State) or np.shape(state.epoch) != grid.shape:
        raise ValueError(f"state must be the `.state` of a sweep of shape {grid.shape}")
    axes = len(grid.shape)
    state = jax.tree.map(lambda a: _readable(a).reshape(grid.size, *a.shape[axes:]), state)
    with staging.eagerly(not staging.must_trace(job)):
        task = job.lane(grid.places(0))
    resuming.require_match(jax.tree.map(lambda a: a[0], state), task.problem, task.method)
    return state


def _path_axis(job: Job, axes: dict[str, Axis], warm_start: bool | None) -> str | None:
    """The axis along which lanes start from each other."""
    penalties = [
        name for name in axes if name in PENALTIES and axes[name].labels is axes[name].table
    ]
    if warm_start and (job.resumed or not penalties):
        raise ValueError("warm_start needs an axis l2, l1 or scale of single numbers, and no state")
    warm_start = _wants_answers(job, axes) if warm_start is None else warm_start
    if not (warm_start and penalties):
        return None
    return max(penalties, key=lambda name: len(axes[name].labels))


def _wants_answers(job: Job, axes: dict[str, Axis]) -> bool:
    """Whoever gives a step, or asks for every epoch, is studying the runs and not the answers."""
    task = job.task
    studied = "step_size" in axes or task.tol == 0 or task.record is not None or task.timed
    return (
        declared(task.method).follows_paths and task.problem.exact and not (studied or job.resumed)
    )


def _run_traced(job: Job, grid: Grid, state: State | None) -> Result:
    """All lanes as one block, inside the caller's program."""

    def lane(job: Job, key: Array, place: Places, state: State | None) -> Result:
        return solve_traced(job.lane(place), job.init, key, state)

    lanes = grid.by_seed()[..., 0]
    state = jax.tree.map(lambda a: a[lanes], state)
    job = tree.replace(job, mesh=None)
    result = blocks.over_block(lane, job, jnp.asarray(grid.keys), grid.places(lanes), state)
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(grid.size, *a.shape[2:]), result)


def _as_sweep(result: Result, job: Job, grid: Grid, axes: dict[str, Axis]) -> Sweep:
    places, validation_loss = grid.places(np.arange(grid.size)), None
    if name := next((name for name in ("folds", "weights") if name in axes), None):
        held_out = tree.replace(job, tables={**job.tables, name: axes[name].held_out}, mesh=None)
        score = _streamed_losses if job.task.problem.streams else _mean_losses
        validation_loss = _readable(score(held_out, places, result.params))
    point = {name: labels[places[name]] for name, labels in grid.labels.items()}
    names_of_fields = (field.name for field in dataclasses.fields(result) if not field.kw_only)
    fields = {name: getattr(result, name) for name in names_of_fields}
    flat = Sweep(**fields, point=point, validation_loss=validation_loss, names=tuple(grid.labels))
    results = jax.tree.map(lambda a: a.reshape(*grid.shape, *a.shape[1:]), flat)

    # The labels stay exact on the host, and the methods' bulky states stay there too.
    state = results.state
    light = jax.device_put(tree.replace(results, point={}, state=tree.replace(state, method=None)))
    state = tree.replace(light.state, method=state.method)
    return tree.replace(light, point=results.point, state=state)


@staging.program
def _mean_losses(job: Job, places: Places, params: PyTree) -> Array:
    def loss(lane: tuple) -> Array:
        return job.lane(lane[0]).problem.loss(lane[1])

    return lax.map(loss, (places, params), batch_size=SCORED_AT_ONCE)


def _streamed_losses(job: Job, places: Places, params: PyTree) -> np.ndarray:
    """The same, in one reading."""
    problem, count = job.task.problem, len(next(iter(places.values())))
    totals = np.zeros((2, count))

    def visit(part: Any, piece: Piece) -> None:
        tables = {name: _in_piece(name, table, piece) for name, table in job.tables.items()}
        own = tree.replace(job, task=tree.replace(job.task, problem=part), tables=tables)
        factors = math.prod(tables[axis][places[axis]] for axis in WEIGHTINGS if axis in tables)
        shares = (factors * part.weights).sum(axis=1) * piece.length / part.n
        totals[...] += np.where(shares > 0, shares * _mean_losses(own, places, params), 0), shares

    problem.for_each_part(visit)
    return np.divide(*problem.widest_stream.reader.total(totals))


def _in_piece(name: str, table: Any, piece: Piece) -> Any:
    return np.asarray(table)[:, piece.rows] if name in ("y", *WEIGHTINGS) else table


def _warn(results: Sweep) -> None:
    code = np.asarray(results.code)
    failed = (code != Status.converged) & (
        (np.asarray(results.tol) > 0) | (code == Status.diverged)
    )
    if failed.any():
        first = results[tuple(np.argwhere(failed)[0])]
        where = ", ".join(f"{name}={first.point[name]:.3g}" for name in results.names)
        text = f"{failed.sum()} of {code.size} lanes did not converge. At {where}: {first.message}"
        warnings.warn(text, ConvergenceWarning, stacklevel=3)
