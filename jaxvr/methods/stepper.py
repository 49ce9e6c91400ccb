"""A method bound to a problem: all that the driver and the sweeps ask of either."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array

from jaxvr import sampling, staging, tree
from jaxvr.newton import certificate
from jaxvr.newton.certificate import Gap, Request
from jaxvr.newton.flattening import flatten, fresh_preconditioner
from jaxvr.newton.objective import Objective
from jaxvr.newton.vectors import dot
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.staging import program, stage, xp
from jaxvr.tree import PyTree, pytree, static


@pytree
class Watch:
    """Keep `function(iterate, state)` before every `every`-th step of an epoch."""

    function: Callable[[PyTree, Any], PyTree]
    every: int = static()


class Report(NamedTuple):
    """What the stopping test reads after an epoch."""

    params: PyTree
    value: Array
    noise: Array
    margin: Array
    room: Array  # This is f minus a lower bound on the loss.
    gradient_norm: Array  # It is squared, and in the method's metric if it has one.
    duality_gap: Array
    rounding: Array  # Rounding the parameters may add this much to any gap.
    passes: Array  # The method has taken these since the start,
    monitoring: Array  # and this report took these.
    finer: Array  # If this is finite, a default run also aims at a gap that is small beside it.


class Origin(NamedTuple):
    """Where progress is measured from."""

    value: Array
    resolution: Array  # If f₀ − f* is less than this, the null model is as good as any.
    gap_per_gradient_norm: Array  # This is a first guess at the ratio, or 0 if there is none.


@pytree
class Stepper:
    """This class serves any method with `init` and `epoch`, each of which it compiles whole."""

    problem: Problem
    method: Any
    objective: Objective

    gap_per_gradient_norm: ClassVar[float] = 0.0
    refines: ClassVar[bool] = False  # If so, a run that stalls in float32 ends in float64.
    always_polishes: ClassVar[bool] = False  # If so, `Report.finer` counts with any `tol`.

    @classmethod
    def of(cls, problem: Problem, method: Any, params: PyTree) -> Self:
        return cls(problem, method, flatten(problem, params))

    def pilot(self) -> Problem | None:
        """A cheap problem whose solution is a better start than the null model, if that pays."""
        return None

    def init(self, params: PyTree, key: Array) -> Any:
        return _init(self.method, self.problem, self._or_null(params), key)

    def epoch(self, state: Any, key: Array, watch: Watch | None, live: Any) -> tuple[Any, PyTree]:
        """The next state, and what `watch` kept. Lanes that are not `live` keep their state."""
        new, records = self.next_state(state, key, watch)
        return staging.keep_ended(live, new, state), records

    def report(self, state: Any) -> Report:
        snapshot, monitoring = self._snapshot(state)
        coordinates, room = self.objective.coordinates, self.objective.room(snapshot.value)
        w, grad = coordinates.stack(snapshot.params), coordinates.stack(snapshot.grad)
        r, gap = self.objective.regulariser.first_order_gap(w, grad, 1, room + snapshot.noise)
        zero = xp.zeros_like(snapshot.value)
        passes = xp.asarray(staging.fetch(getattr(state, "passes", 0)), zero.dtype)
        passes -= self.idle_snapshots(state)
        rest = room, dot(r, r), gap, zero, passes, zero + monitoring, zero + xp.inf
        return Report(snapshot.params, snapshot.value, snapshot.noise, snapshot.margin, *rest)

    def origin(self, first: Report, null_value: Any) -> Origin:
        """The null model if it has a finite value, and else `null_value` or the first point."""
        ratio = xp.full_like(first.value, self.gap_per_gradient_norm)
        own = Origin(first.value, first.noise, ratio)
        if (baseline := self.objective.baseline) is not None:
            null = Origin(baseline.value, baseline.resolution, ratio)
            return staging.select(xp.isfinite(null.value), null, own)
        if null_value is None:
            return own
        return own._replace(value=xp.asarray(null_value, first.value.dtype))

    def certify(self, state: Any, params: PyTree, due: Array, request: Request) -> Gap:
        """A bound on the gap at the state's `params` if one is due, and else an infinite one."""
        unknown = Gap.unknown(xp.zeros_like(request.target))
        return staging.when(
            due, type(self)._certify, unknown, self, *self._basis(state, params), request
        )

    def idle_work(self, state: Any) -> Callable[[], Any] | None:
        """The part of an epoch that only the stopping test needs, so that it can be timed."""
        is_idle = self.idle_snapshots(state) > 0
        return functools.partial(_snapshot, self.problem, state.params) if is_idle else None

    def record(self, function: Callable, params: PyTree, state: Any) -> PyTree:
        return _call(function, params, state)

    def separates(self, params: PyTree, due: Array) -> Array:
        """Whether the parameters prove that f has no minimiser, because the classes separate."""
        due = due & self.objective.may_separate
        w = self.objective.coordinates.from_params(params)
        return staging.cond(due, lambda: self.objective.separates(w), due)

    def idle_snapshots(self, state: Any) -> Any:
        """The passes in `state.passes` that only the stopping test needed."""
        return 0

    def is_bounded(self, true: Array) -> Array:
        """Whether the null model's intercept is finite, as it is unless y is all of one kind."""
        baseline = self.objective.baseline
        return true if baseline is None else baseline.bounded

    def export(self, state: Any) -> Any:
        """The state as users get it, whose layout is the same in both modes."""
        return state

    def adopt(self, state: Any) -> Any:
        """The inverse of `export`. It never changes the arrays that it is given."""
        return state

    def value_at(self, params: PyTree) -> tuple[Array, Array]:
        """f, and a change in it that rounding cannot explain."""
        point = self.objective.evaluate(self.objective.coordinates.from_params(params))
        return point.value, point.margin

    def inherit(self, state: Any, neighbour: Any) -> Any:
        """The first state, helped by the last of a run on the same data with another penalty."""
        return state

    def next_state(self, state: Any, key: Array, watch: Watch | None) -> tuple[Any, PyTree]:
        return _epoch(self.method, self.problem, state, key, watch)

    def _or_null(self, params: PyTree) -> PyTree:
        if params is not None or self.objective.baseline is None:
            return params
        return self.objective.coordinates.to_params(self.objective.baseline.w)

    def _feasible(self, params: PyTree) -> Array:
        return self.objective.coordinates.from_params(self.problem.regulariser.feasible(params))

    def _snapshot(self, state: Any) -> tuple[Evaluation, Any]:
        """The method's own snapshot if it keeps one, and the passes that getting it took."""
        if isinstance(snapshot := getattr(state, "snapshot", None), Evaluation):
            return staging.fetch(tree.replace(snapshot, memory=None)), 0
        if not hasattr(state, "params"):
            raise TypeError(f"a method's state needs a `params` field; got {type(state).__name__}")
        return _snapshot(self.problem, state.params), 1

    def _basis(self, state: Any, params: PyTree) -> tuple:
        """What `_certify` starts from."""
        return (params,)

    @staticmethod
    def _certify(_: Gap, stepper: Any, *basis: Any) -> Gap:
        (params, request), objective = basis, stepper.objective
        point = objective.evaluate(objective.coordinates.from_params(params))
        preconditioner, passes = fresh_preconditioner(objective, point)
        gap = certificate.certify(objective, point, preconditioner, request)
        rounding = certificate.rounding_gap(
            objective, point, staging.fetch(preconditioner.diagonal)
        )
        upper = certificate.add_gaps(gap.upper, rounding)
        return gap._replace(upper=upper, passes=gap.passes + passes + 1)


@pytree
class StagedStepper(Stepper):
    """This one serves a method that divides its own work into stages."""

    def init(self, params: PyTree, key: Array) -> Any:
        return self.method.init(self.problem, self._or_null(params), key)

    def idle_snapshots(self, state: Any) -> Any:
        return 0 if self.method.uses_snapshots else state.epochs.astype(state.passes.dtype)

    def _snapshot(self, state: Any) -> tuple[Evaluation, Any]:
        idle = (state.epochs > 0) & (not self.method.uses_snapshots)
        return super()._snapshot(state)[0], idle.astype(state.passes.dtype)

    def adopt(self, state: Any) -> Any:
        state = staging.fetch(state)
        if state.snapshot.memory is not None:
            return state
        memory = _memory(self.problem, state.params)
        return tree.replace(state, snapshot=tree.replace(state.snapshot, memory=memory))

    def next_state(self, state: Any, key: Array, watch: Watch | None) -> tuple[Any, PyTree]:
        return self.method.watched_epoch(self.problem, state, key, watch)


@program
def _init(method: Any, problem: Problem, params: PyTree, key: Array) -> Any:
    return method.init(problem, params, sampling.as_key(key))


@program
def _epoch(method: Any, problem: Problem, state: Any, key: Array, watch: Watch | None) -> tuple:
    if watch is None:
        return method.epoch(problem, state, sampling.as_key(key)), None
    return method.watched_epoch(problem, state, sampling.as_key(key), watch)


@stage
def _snapshot(problem: Problem, params: PyTree) -> Evaluation:
    return tree.replace(problem.snapshot(params), memory=None)


@stage
def _memory(problem: Problem, params: PyTree) -> PyTree:
    return problem.snapshot(params).memory


@stage
def _call(function: Callable, params: PyTree, state: Any) -> PyTree:
    return function(params, state)
