"""Running a grid block by block, and gathering its lanes on the host."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxvr import checks, hardware, staging, tree
from jaxvr.driver import loop, timing
from jaxvr.driver.progress import Bar
from jaxvr.driver.result import Result, State
from jaxvr.driver.solve import advance_eagerly, clocked, resume_eagerly
from jaxvr.matrices.streamed import outlined
from jaxvr.methods.preconditioned_state import unstarted
from jaxvr.sweeps import path, schedule, stacking, threads
from jaxvr.sweeps.blocks import Block, Job, Places

_SMALL_STATES = 2**26  # bytes


class Grid(NamedTuple):
    """Lanes are numbered in row-major order over the axes, of which the seeds' comes last."""

    labels: dict[str, Any]
    keys: Any  # one for each seed

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for labels in self.labels.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def places(self, lanes: Any) -> Places:
        positions = np.unravel_index(lanes, self.shape)
        return {name: np.int32(at) for name, at in zip(self.labels, positions, strict=True)}  # type: ignore[misc]

    def by_seed(self, along: str | None = None) -> np.ndarray:
        """The lanes' numbers, of shape (seeds, others, path); a path runs from strong to weak."""
        lanes = np.arange(self.size).reshape(*self.shape, 1)
        if along is not None:
            axis, order = list(self.labels).index(along), np.argsort(-self.labels[along])
            lanes = np.swapaxes(lanes.take(order, axis), axis, -1)
        return lanes.reshape(-1, len(self.keys), lanes.shape[-1]).swapaxes(0, 1)


def run_grid(
    job: Job,
    grid: Grid,
    along: str | None,
    together: bool,
    state: State | None,
    max_lanes: int | None,
    keep_state: bool | None,
    progress: bool | None,
) -> Result:
    """Every lane's result, in numpy arrays with one leading axis.

    Lanes may be solved `together`, and start from each other `along` an axis.
    """
    lane = jax.eval_shape(_one_lane, outlined(job), grid.places(0), grid.keys[0])
    if keep_state is None:
        keep_state = grid.size * tree.nbytes(lane.state.method) <= _SMALL_STATES

    def kept(result: Result) -> Result:
        state = result.state if keep_state else tree.replace(result.state, method=None)
        return tree.replace(result, state=state)

    checks.require_memory(
        f"The result of {grid.size:,} lanes with max_epochs={job.task.max_epochs:,}",
        grid.size * tree.nbytes(kept(lane)),
    )
    store = jax.tree.map(lambda a: np.empty((grid.size, *a.shape), a.dtype), kept(lane))
    runner = _Runner(job, job.put(job, PartitionSpec()), grid, along, state)
    lanes, done, lock = grid.by_seed(along), np.zeros(grid.size, bool), threading.Lock()
    paths, thread_count = schedule.arrange(job, lanes, lane, max_lanes)
    stacked = (
        together and len(lanes) == 1 and max_lanes != 1 and stacking.suits(job, lanes.shape[1:])
    )
    single = paths.shape[:2] == (1, 1) and not stacked  # Then the bar counts epochs.

    def keep(lanes: np.ndarray, result: Result) -> None:
        for room, leaf in zip(*map(jax.tree.leaves, (store, kept(result))), strict=True):
            room[lanes] = staging.to_host(leaf)
        with lock:
            done[lanes] = True
            bar.show(int(done.sum()))

    def run_path(block_path: np.ndarray, checkpoint: Callable[[], None]) -> None:
        results = functools.partial(runner.results, block_path, checkpoint, single and progress)
        with staging.eagerly():
            timed = job.task.timed and timing.once_compiled(lambda: list(results()))
            for lanes, result in timed or results():
                keep(lanes, result)

    with Bar(False if single else progress, grid.size, "lane") as bar:
        if stacked:
            with staging.eagerly():
                for solved in stacking.solve(job, lanes[0], grid.places, max_lanes):
                    if solved.done.any():
                        keep(*runner.result_of_stack(solved, kept(lane).state.method))
            paths, thread_count = _unfinished(lanes[0], done), min(thread_count, hardware.cores())
        threads.for_each(run_path, paths, thread_count)
    return store


def _unfinished(lanes: np.ndarray, done: np.ndarray) -> Any:
    """What is left of each path, as blocks of one lane."""
    return [path[~done[path], None, None] for path in lanes if not done[path].all()]


class _Runner(NamedTuple):
    job: Job
    placed: Job  # This is the same, on the job's devices.
    grid: Grid
    along: str | None
    state: State | None

    def results(
        self, block_path: np.ndarray, checkpoint: Callable[[], None], progress: bool | None
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Each block's lanes and result in turn."""
        job, grid, along = self.job, self.grid, self.along
        task, init = job.task, staging.fetch(job.init)
        if block_path[0].size == 1 and job.mesh is None:  # One lane runs just as a solve does.
            block_path = block_path.ravel()
        if along is not None:
            smooth = task.problem.is_smooth and "l1" not in grid.labels
            steps = grid.places(block_path.reshape(len(block_path), -1)[:, 0])[along]
            shares = path.extrapolations(grid.labels[along][steps], smooth)

        trail = last = None
        for step, lanes in enumerate(block_path):
            places, keys = grid.places(lanes), grid.keys[lanes % len(grid.keys)]
            stepper: Any = (
                Block(job, self.placed, places)
                if lanes.ndim
                else clocked(task, job.stepper(places))
            )
            if job.resumed:
                saved = jax.tree.map(operator.itemgetter(lanes), self.state)
                run = resume_eagerly(task, stepper, saved)
            elif trail is None:
                own = jax.tree.map(lambda a, at=lanes: np.broadcast_to(a, at.shape + a.shape), init)
                run = loop.start(task, stepper, own, keys)
                trail = None if along is None else path.Trail.starting_at(run)
            else:
                # Each lane measures its progress from `init`, as a solve from there would.
                cold = None if task.problem.has_null_model else stepper.value_at(trail.cold)[0]
                run = loop.start(task, stepper, trail.guess(shares[step]), keys, cold)
                if np.all(trail.length > 0):
                    method_state = stepper.inherit(run.state.method, last)
                    run = run._replace(state=tree.replace(run.state, method=method_state))
            run = advance_eagerly(task, stepper, run, progress, checkpoint)
            trail, last = trail and trail.extended(run), run.state.method
            yield lanes, loop.finish(task, stepper, run)

    def result_of_stack(self, solved: stacking.Solved, shapes: Any) -> tuple[np.ndarray, Result]:
        """The lanes that are done, and their result. `shapes` are of a state, if one is kept."""
        lanes, _, report, origin, history = jax.tree.map(operator.itemgetter(solved.done), solved)
        key = self.grid.keys[0]
        result = loop.ended(self.job.task, report, origin, history, key)
        if shapes is None:
            return lanes, result
        method = unstarted(shapes, result.params, result.value, history.own_passes[:, -1])
        return lanes, tree.replace(result, state=tree.replace(result.state, method=method))


@staging.program
def _one_lane(job: Job, place: Places, key: Any) -> Result:
    task, stepper = tree.replace(job.lane(place), timed=False), job.stepper(place)
    result = loop.finish(task, stepper, loop.start(task, stepper, job.init, key))
    seconds = result.history.value if job.task.timed else None
    return tree.replace(result, history=result.history._replace(seconds=seconds))
