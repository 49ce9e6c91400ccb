"""Solving many lanes of the default method as one problem, so that they share each reading of X.

The lanes' objectives are added up, each in units of its null model's. No lane's gap is more than
the gap of that sum, so one certificate serves them all. A lane that it cannot serve runs alone.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxvr import devices, hardware, staging, tree
from jaxvr.driver import loop, stopping
from jaxvr.driver.result import History
from jaxvr.driver.stopping import Status
from jaxvr.methods.preconditioned_stepper import PreconditionedStepper
from jaxvr.methods.stepper import Origin, Report
from jaxvr.newton.certificate import Gap, Request
from jaxvr.newton.linear_objective import bare
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.linear_params import LinearParams, MulticlassParams
from jaxvr.problems.null_model import null_model
from jaxvr.problems.regulariser import Regulariser
from jaxvr.problems.stacked import Stacked
from jaxvr.staging import xp
from jaxvr.sweeps import schedule
from jaxvr.sweeps.axes import PENALTIES, WEIGHTINGS
from jaxvr.sweeps.blocks import Job, Places
from jaxvr.tree import pytree, static

_LEAST_WORK = 2**23  # With fewer entries of X over all lanes, compiling costs more than it saves,
_MANY = 64  # unless there are so many lanes.
_PREDICTIONS = 2**21  # A stack holds about so many, and eight times as many on an accelerator.
_MOST_STRENGTHS = 4  # The curvature changes too much over a longer stretch of a path.
_MOST_EPOCHS = _MOST_PRODUCTS = 60  # Lanes that need more do better with their own Hessians.
_LEAST_GAIN = 1e-4  # A lane that gains less over its null model would hold the others up.


class Solved(NamedTuple):
    """Lanes, and how far they came. Only those that are `done` have kept their promise."""

    lanes: np.ndarray
    done: np.ndarray
    last: Report
    origin: Origin
    history: History  # It ends with their last epoch.


def suits(job: Job, shape: tuple[int, int]) -> bool:
    """Whether a grid of shape (others, path) gains by stacking."""
    problem, count = job.task.problem, shape[0] * shape[1]
    if not isinstance(problem, LinearModel) or job.mesh is not None or devices.is_spread(problem):
        return False
    is_default = job.task.method.is_automatic and job.task.max_epochs > 0
    simple = is_default and problem.row_loss.elementwise and problem.regulariser.penalty is None
    simple &= problem.X.origin is None and job.tables.keys() <= {*PENALTIES, *WEIGHTINGS, "y"}
    (n, d), is_smooth = problem.X.shape, problem.is_smooth and "l1" not in job.tables
    fits = (d <= 2048 and 2 * n >= d) if is_smooth else (d <= 512 and n >= d * (1 + d // 128))
    fits |= is_smooth and not problem.X.is_dense
    if problem.streams:
        return simple and fits and count > 1
    return (
        simple
        and fits
        and count >= 4
        and (count >= _MANY or problem.X.entries * count >= _LEAST_WORK)
    )


def solve(
    job: Job, lanes: np.ndarray, places: Callable[[Any], Places], max_lanes: int | None
) -> Iterator[Solved]:
    """Each stack in turn, for lanes of shape (others, path). It is eager."""
    problem: Any = job.task.problem
    room = _PREDICTIONS * (8 if hardware.on_accelerator() else 1) // max(problem.X.shape)
    most = max_lanes or min(max(room, 10), 128 if hardware.on_accelerator() else 50)
    width = _even_part(len(lanes), most)
    longest = most if problem.row_loss.quadratic else max(_MOST_STRENGTHS, 8 // width)
    length = _even_part(lanes.shape[1], min(most // width, longest))
    lanes = schedule.filled(schedule.filled(lanes, 0, width), 1, length)
    for paths in lanes.reshape(-1, width, lanes.shape[1]):
        yield from _along_paths(job, paths.T.reshape(-1, length * width), width, places)


@pytree
class _Stepper(PreconditionedStepper):
    null_values: Array
    floors: Array
    polishes: bool = static()

    always_polishes = True

    def values(self, state: Any) -> Any:
        """Each lane's objective."""
        penalties = self.objective.regulariser.by_output(state.point.w)
        return staging.fetch(state.point.rows.losses) + penalties

    def aims(self, values: np.ndarray) -> Any:
        """Each lane's gap must be below `tol` times this."""
        gains = self.null_values - values
        return np.minimum(gains, values - self.floors) if self.polishes else gains

    def report(self, state: Any) -> Report:
        aims = self.aims(self.values(state))
        least = aims.min(initial=1, where=aims > _LEAST_GAIN)
        return super().report(state)._replace(finer=0.9 * least)

    def certify(self, state: Any, params: Any, due: Array, request: Request) -> Gap:
        return super().certify(state, params, due, request._replace(products=_MOST_PRODUCTS))

    def record(self, function: Any, params: Any, state: Any) -> np.ndarray:
        return self.values(state)


def _along_paths(job: Job, stacks: np.ndarray, width: int, places: Callable) -> Iterator[Solved]:
    """The stacks of `width` paths, from strong to weak, until one fails."""
    own = [job.lane(places(lane)).problem for lane in stacks[0, :width]]
    model, units, null_values, floors = _normalised(job.task.problem, own, stacks.shape[1])
    default = stopping.default_tol(units)
    tol, last = job.task.tol or default, None
    task = loop.Task(
        model, job.task.method, tol, True, None, min(job.task.max_epochs, _MOST_EPOCHS)
    )
    for lanes in stacks:
        regularisers = [job.lane(places(lane)).problem.regulariser for lane in lanes]
        problem = tree.replace(model, regulariser=_stacked(regularisers, units))
        plain = PreconditionedStepper.of(problem, task.method, None)
        parts = problem, task.method, plain.objective, plain.plan, null_values, floors
        stepper = _Stepper(*parts, polishes=job.task.tol is None)

        init = None if last is None else _from_weakest(last.params, width)
        run = loop.start(task, stepper, init, xp.zeros(2, xp.uint32))
        if last is not None:
            inherited = stepper.inherit(run.state.method, last.method)
            run = run._replace(state=tree.replace(run.state, method=inherited))
        run = loop.advance(task, stepper, run)
        yield _by_lane(lanes, stepper, run, units, tol)
        if not (last := run.state).converged:
            return


def _normalised(problem: Any, own: list, count: int) -> tuple:
    """The stack without its penalties; and each lane's unit, null value and least value."""
    dtype, weights = problem.X.dtype, problem.row_weights(problem.X.dtype)
    pairs = [(lane.y, np.where(weights > 0, lane.row_weights(dtype) / weights, 0)) for lane in own]
    y = np.ascontiguousarray(np.array(pairs, dtype).T)
    offset = problem.offset
    offset = None if offset is None else np.repeat(np.asarray(offset)[:, None], count, axis=1)
    changes = {"row_loss": Stacked(problem.row_loss, count), "regulariser": Regulariser(0.0)}
    model = tree.replace(problem, y=jax.device_put(y), offset=jax.device_put(offset), **changes)
    null: Any = null_model(bare(model)[0], None)
    (null_values, floors), bounded = null.by_output, null.bounded
    units = np.where(bounded & (null_values > floors), null_values - floors, 1)

    # An output with no finite fit is left to run alone, and here weighs nothing.
    y = y * np.stack([np.ones(len(own), dtype), (bounded / units)[: len(own)]])
    scaled = (np.where(bounded, values / units, 0) for values in (null_values, floors))
    return tree.replace(model, y=jax.device_put(y)), units, *scaled


def _stacked(regularisers: list[Regulariser], units: np.ndarray) -> Regulariser:
    def stack(*strengths: Any) -> np.ndarray:
        return (np.atleast_2d(np.stack(strengths, axis=-1)) / units).astype(units.dtype)

    return jax.tree.map(stack, *regularisers)


def _from_weakest(params: LinearParams, width: int) -> LinearParams:
    """Each path's last answer, as the start of all its next lanes."""
    repeats = len(params.intercept) // width
    return MulticlassParams(*(np.tile(np.asarray(a)[..., -width:], repeats) for a in params))  # type: ignore[arg-type]


def _by_lane(lanes: np.ndarray, stepper: _Stepper, run: Any, units: Any, tol: Any) -> Solved:
    """The run, as each of its lanes saw it."""
    state, end = run.state, int(run.clock) + 1
    values, (total, residual, *passes) = run.records[:end].T, (a[:end] for a in run.history[:4])
    # This inverts the stopping test's residual = gap/(gain + gap).
    gaps = np.where(
        residual < 1, residual / (1 - residual) * (state.monitor.null_value - total), np.inf
    )
    noise, aims = state.method.point.noise, stepper.aims(values[:, -1])
    gains = stepper.null_values[:, None] - values - noise
    residuals = xp.where((gains > 0) & (gaps >= 0), np.fmin(gaps / (gains + gaps), 1), np.inf)
    done = (aims > _LEAST_GAIN) & (gaps[-1] <= tol * aims) & (residuals[:, -1] <= tol)

    coef, intercept = jax.device_get(state.params)
    params, zeros = LinearParams(coef.T, intercept), xp.zeros_like(units)
    history = History(values * units[:, None], residuals, *(a + zeros[:, None] for a in passes))
    last = Report(*[zeros] * len(Report._fields))
    last = last._replace(params=params, value=history.value[:, -1], duality_gap=zeros + np.inf)
    origin = Origin(stepper.null_values * units, zeros, zeros + stepper.gap_per_gradient_norm)
    return Solved(lanes, done & (run.code != Status.diverged), last, origin, history)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts that are at most `most`."""
    return -(-count // -(-count // most))
