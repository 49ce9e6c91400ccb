"""A block of lanes, of shape (groups, width), stepped as one.

The lanes of a group have one key, so they draw the same batches and their products with the data
become one matrix product. Each device takes whole groups and runs them with no communication.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvr import devices, staging
from jaxvr.driver.loop import Task
from jaxvr.methods.base import bind
from jaxvr.methods.stepper import Origin, Report, Stepper, Watch
from jaxvr.newton.certificate import Gap, Request
from jaxvr.staging import xp
from jaxvr.sweeps.axes import WEIGHTINGS, lane_task, traced_fields
from jaxvr.tree import PyTree, pytree, static

Places = dict[str, Array]  # Each lane has a position on each axis.


@pytree
class Job:
    """What all blocks of a sweep have in common."""

    task: Task
    tables: dict[str, PyTree]
    init: PyTree
    mesh: Mesh | None = static()
    resumed: bool = static()  # Lanes may then have different numbers of epochs behind them.
    summed_loss: bool = static()

    @property
    def varies_rows(self) -> bool:
        return bool(self.tables.keys() & {"y", *WEIGHTINGS})

    @property
    def has_one_problem(self) -> bool:
        """Whether the lanes differ only in their methods' options and seeds."""
        return self.tables.keys() <= set(traced_fields(self.task.method))

    def lane(self, place: Places) -> Task:
        return lane_task(self.task, self.tables, place, self.summed_loss)

    def stepper(self, place: Places) -> Stepper:
        task = self.lane(place)
        return bind(task.method, task.problem, self.init)

    def put(self, x: PyTree, spec: PartitionSpec) -> PyTree:
        """On the job's devices, once rather than at every call."""
        if self.mesh is None:
            return jax.device_put(x)
        sharding = NamedSharding(self.mesh, spec)

        def put(leaf: Any) -> jax.Array:
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

        return jax.tree.map(put, x)


class Block:
    """A `Stepper` whose arrays lead with the block's axes. Only the states stay on the devices."""

    refines = always_polishes = False

    def __init__(self, job: Job, placed: Job, places: Places) -> None:
        self.job, self.placed, self.places = job, placed, places
        self.shape = next(iter(places.values())).shape

    def init(self, params: PyTree, key: Array) -> Any:
        return _over_lanes(_init, self.placed, self.places, None, key[:, 0], params)

    def epoch(self, state: Any, key: Array, watch: Watch | None, live: Array) -> tuple[Any, PyTree]:
        # Every lane holds a copy of what picks the batches. Reading only one keeps them shared.
        shared, own = (None, key) if self.job.resumed else (key[:, 0], None)
        state, records = _over_lanes(
            _epoch, self.placed, self.places, watch, shared, state, own, live
        )
        return state, _on_host(records)

    def report(self, state: Any) -> Report:
        return self._ask("report", None, state)

    def origin(self, first: Report, null_value: Any) -> Origin:
        return self._ask("origin", None, first, null_value)

    def certify(self, state: Any, params: PyTree, due: Array, request: Request) -> Gap:
        if self.job.has_one_problem and (due & request.tight).sum() > 1:
            return self._certify_by_best(state, params, due, request)
        return self._certify_each(params, due, request)

    def _certify_each(self, params: PyTree, due: Array, request: Request) -> Gap:
        """The lanes take turns, with the same programs as a single solve."""
        gaps = jax.tree.map(np.array, Gap.unknown(xp.zeros_like(request.target)))
        for lane in map(tuple, np.argwhere(due)):
            place, at, target, tight = jax.tree.map(
                operator.itemgetter(lane), (self.places, params, *request[:2])
            )
            task = self.job.lane(place)
            stepper = Stepper.of(task.problem, task.method, self.job.init)
            gap = stepper.certify(None, at, due[lane], Request(target, tight))
            for column, entry in zip(gaps, gap, strict=True):
                staging.write(column, lane, entry)
        return gaps

    def record(self, function: Callable, params: PyTree, state: Any) -> PyTree:
        return _on_host(
            _over_lanes(_record, self.placed, self.places, function, None, params, state)
        )

    def separates(self, params: PyTree, due: Array) -> Array:
        return self._ask("separates", None, params, due) if due.any() else due

    def is_bounded(self, true: Array) -> Array:
        return self._ask("is_bounded", None, true) if self.job.varies_rows else true

    def export(self, state: Any) -> Any:
        return state

    def adopt(self, state: Any) -> Any:
        state = self.job.put(state, PartitionSpec(devices.AXIS))
        return _over_lanes(_CALLS["adopt"], self.placed, self.places, None, None, state)

    def value_at(self, params: PyTree) -> tuple[Array, Array]:
        return self._ask("value_at", None, params)

    def inherit(self, state: Any, neighbour: Any) -> Any:
        return state

    def _certify_by_best(self, state: Any, params: PyTree, due: Array, request: Request) -> Gap:
        """All lanes have the same f*, so the best lane's bound gives one for each that is worse."""
        report = self.report(state)
        values, noise = np.where(due, report.value, np.inf), 2 * report.noise
        best = np.unravel_index(values.argmin(), values.shape)
        above = values - values[best]
        # A lane that may have converged gets a bound of its own.
        worse = due & request.tight & (above > 8 * noise + request.target)
        tight = request.tight | (above == 0)
        gap = self._certify_each(params, due & ~worse, request._replace(tight=tight))
        return gap._replace(
            lower=xp.where(worse, gap.lower[best] + above - noise, gap.lower),
            upper=xp.where(worse, gap.upper[best] + above + noise, gap.upper),
        )

    def _ask(self, name: str, *arguments: Any) -> Any:
        return _on_host(_over_lanes(_CALLS[name], self.placed, self.places, None, *arguments))


def over_block(
    lane: Callable, common: Any, of_group: PyTree, *of_lane: PyTree, mesh: Mesh | None = None
) -> PyTree:
    """`lane(common, of_group, *of_lane)` in every lane of a block."""

    def on_device(common: Any, *arguments: PyTree) -> PyTree:
        def group(shared: PyTree, *own: PyTree) -> PyTree:
            return _vmap(functools.partial(lane, common, shared), *own)

        return _vmap(group, *arguments)

    if mesh is None:
        return on_device(common, of_group, *of_lane)
    spread = PartitionSpec(devices.AXIS)
    specs = (PartitionSpec(), *[spread] * (1 + len(of_lane)))
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=spread, check_vma=False)
    return mapped(common, of_group, *of_lane)


@functools.partial(staging.program, static_argnums=0)
def _over_lanes(
    call: Callable, job: Job, places: Places, common: Any, of_group: Any, *of_lane: Any
) -> PyTree:
    """`call(stepper, common, of_group, *of_lane)` with each lane's own stepper."""

    def lane(both: tuple[Job, Any], of_group: Any, place: Places, *own: Any) -> PyTree:
        return call(both[0].stepper(place), both[1], of_group, *own)

    return over_block(lane, (job, common), of_group, places, *of_lane, mesh=job.mesh)


def _init(stepper: Stepper, _: None, key: Array, params: PyTree) -> Any:
    return stepper.init(params, key)


def _epoch(stepper: Stepper, watch: Any, shared: Any, state: Any, own: Any, live: Array) -> tuple:
    new, records = stepper.epoch(state, shared if own is None else own, watch, np.True_)
    return staging.select(live, new, state), records


def _record(stepper: Stepper, function: Callable, _: None, params: PyTree, state: Any) -> PyTree:
    return function(params, state)


def _calling(name: str) -> Callable:
    return lambda stepper, _, __, *own: getattr(stepper, name)(*own)


_CALLS = {
    name: _calling(name)
    for name in ("report", "origin", "separates", "is_bounded", "adopt", "value_at")
}


def _on_host(x: PyTree) -> PyTree:
    return x if staging.is_traced(x) else jax.tree.map(staging.to_host, x)


def _vmap(function: Callable, *arguments: PyTree) -> PyTree:
    """One lane goes without `vmap`, which would run both branches of every `cond`."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], arguments)))
