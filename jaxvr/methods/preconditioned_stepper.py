"""An epoch of the default method, and its decisions: when to renew P, and when to trust it less."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.methods import preconditioned_steps
from jaxvr.methods.base import MethodState, inner_loop
from jaxvr.methods.stepper import Report, Stepper, Watch
from jaxvr.newton import certificate, conjugate_gradients, directions, preconditioners
from jaxvr.newton.certificate import Gap
from jaxvr.newton.flattening import flatten, plan_for
from jaxvr.newton.line_search import Line
from jaxvr.newton.objective import Move, Point
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.preconditioners.base import PROBES
from jaxvr.newton.regularisers import first_order_gap
from jaxvr.newton.secants import Secants
from jaxvr.problems.base import Problem
from jaxvr.products import dot
from jaxvr.staging import light, select, stage, xp
from jaxvr.tree import PyTree, pytree, static

_SLOW = 0.2  # An epoch is slow if it gains more than this fraction of what the last one did.
_DRIFT = 0.4  # The predictions may move this far before their curvatures need measuring again.
_FORCING = 1e-6  # A step with the exact Hessian leaves this share of the squared gradient.
_HIDDEN = 1e-8  # In any precision, an epoch that gains this share of f has made progress.
_MOST_PRODUCTS = 500  # One epoch takes at most so many with the exact Hessian.


class Progress(NamedTuple):
    """What the last epochs have shown."""

    epochs: Array
    step_factor: Array  # This multiplies the automatic step.
    decrease: Array  # f fell by this much in the last epoch, as the slope predicted it.
    slow: Array
    slow_epochs: Array
    has_preconditioner: Array
    age: Array  # So many epochs have used this P,
    drift: Array  # in which the predictions have moved about this far.
    exact_from: Array  # Steps with the exact Hessian wait until this epoch.


@pytree
class PreconditionedState(MethodState):
    progress: Progress
    point: Point
    preconditioner: Preconditioner
    secants: Secants

    @property
    def is_migrated(self) -> bool:
        """Whether the state is from an earlier format, whose caches must be computed again."""
        return self.point is None


@pytree
class PreconditionedStepper(Stepper):
    plan: Plan = static()

    gap_per_gradient_norm = 0.5

    @classmethod
    def of(cls, problem: Problem, method: Any, params: PyTree) -> Self:
        objective = flatten(problem, params)
        options = {"batch_size": method.batch_size, "inner_steps": method.inner_steps}
        plan = plan_for(objective, preconditioner=method.preconditioner, **options)
        for name, option in {"step_size": method.step_size, **options}.items():
            if option is not None and plan.step in ("groups", "prox"):
                penalty = problem.regulariser.summary()[-1]
                raise ValueError(
                    f"preconditioned_svrg takes no {name} with {penalty}, for which it takes "
                    "proximal Newton steps on all rows. Use jaxvr.svrg."
                )
        return cls(problem, method, objective, plan)

    def init(self, params: PyTree, key: Array) -> PreconditionedState:
        objective = self.objective
        point = self._null_point() if params is None else objective.evaluate(self._feasible(params))
        one, zero, false = xp.ones_like(point.value), xp.int32(0), xp.zeros((), bool)
        progress = Progress(zero, one, one * xp.inf, false, zero, false, zero, 0 * one, zero)
        memory = self._blank(objective.n, point.w.shape[1])
        return PreconditionedState(objective.snapshot(point), one, progress, point, *memory)

    def next_state(
        self, state: PreconditionedState, key: Array, watch: Watch | None
    ) -> tuple[PreconditionedState, PyTree]:
        state = staging.when(self._is_stale(state.progress, state), _refreshed, state, self, key)
        point, plan = state.point, self.plan
        epoch = directions.Epoch(
            self.objective,
            plan,
            point,
            self.objective.hessian(point),
            state.preconditioner,
            state.secants,
            functools.partial(self._inner_steps, state, key, watch),
            automatic=self.method.step_size is None,
        )
        proposal = directions.PROPOSALS[plan.step](epoch)
        line = staging.cond(~_descends(proposal.line), proposal.fallback, proposal.line)
        exact, passes = self._wants_exact_step(state), state.passes + proposal.passes
        if epoch.automatic:
            step = functools.partial(directions.EXACT[plan.step], epoch, self._effort(state))
            newton, products = staging.cond(exact, step, (line, 0 * passes))
            line, passes = select(_descends(newton), newton, line), passes + products
        move = self.objective.search(point, line, None if plan.step == "smooth" else 1.0)

        lower = move.point.value <= point.value + point.margin
        new = select(lower, move.point, point)
        secants = state.secants.forget(~_descends(proposal.line))
        secants = secants.remember((point.w, point.grad), (new.w, new.grad))
        progress = self._progress(state, proposal, move, lower, exact)
        passes += move.passes + self._batch_passes
        records = proposal.records if plan.batches else watch and _one_record(state, watch)
        snapshot = self.objective.snapshot(new)
        state = PreconditionedState(snapshot, passes, progress, new, state.preconditioner, secants)
        return state, records

    def report(self, state: PreconditionedState) -> Report:
        objective, point, P = self.objective, state.point, state.preconditioner
        room, diagonal = objective.room(point.value), staging.fetch(P.diagonal)
        r, gap = first_order_gap(objective.regulariser, point.w, point.grad, room + point.noise)
        norm, ready = (
            conjugate_gradients.squared_norm(r, diagonal),
            state.progress.has_preconditioner,
        )
        if self.plan.is_factored and self.plan.step == "smooth":
            hessian = objective.hessian(point)
            norm = staging.cond(ready, lambda: _dot(r, P.precondition(hessian, r, None)), norm)
        rounding = certificate.rounding_gap(objective, point, diagonal)
        rounding = select(ready, rounding, 0 * state.passes)
        # Classes that separate have no best fit to come near.
        null = objective.baseline.value if objective.baseline else room
        polish = ~(objective.may_separate & (room < 1e-3 * null)) & xp.isfinite(room)
        rest = room, norm, gap, rounding, state.passes, 0 * state.passes, polish
        return Report(state.params, point.value, point.noise, point.margin, *rest)

    def export(self, state: PreconditionedState) -> PreconditionedState:
        return self._resized(state, *self.objective.sizes) if self._is_padded else state

    def adopt(self, state: PreconditionedState) -> PreconditionedState:
        if state.is_migrated:
            return self._rebuilt(staging.fetch(state))
        if not staging.is_eager():
            return state
        state = self._resized(state, self.objective.n, self.objective.coordinates.shape[1])
        return tree.replace(staging.place(tree.replace(state, secants=None)), secants=state.secants)

    def inherit(self, state: PreconditionedState, neighbour: Any) -> PreconditionedState:
        P, old = neighbour.preconditioner, neighbour.progress
        moved = _distance(state.point.w, neighbour.point.w, staging.fetch(P.diagonal))
        drift = old.drift + self._drift(moved / 2, state.point)
        changes = {"has_preconditioner": old.has_preconditioner, "age": old.age, "drift": drift}
        return tree.replace(state, preconditioner=P, progress=state.progress._replace(**changes))

    def _epoch(self, state: Any, key: Array, watch: Watch | None) -> tuple[Any, PyTree]:
        return self.next_state(state, key, watch)

    def _inner_steps(
        self,
        state: PreconditionedState,
        key: Array,
        watch: Watch | None,
        P: Preconditioner,
        free: Array | None,
        grad: Array,
        first: Array | None,
    ) -> tuple[Array, PyTree]:
        hessian, step_size = self.objective.hessian(state.point), state.progress.step_factor
        if self.plan.batches:
            batches, suitable = preconditioned_steps.draw_batches(
                hessian, state.preconditioner, key, self.plan.batches
            )
            step_size = step_size * suitable
        if self.method.step_size is not None:
            step_size = xp.asarray(self.method.step_size, grad.dtype)
        if not self.plan.batches:
            ascent = P.precondition(hessian, grad, free)
            return preconditioned_steps.one_step(ascent, first, step_size), None
        watched = None if watch is None else (watch, state, self.objective.coordinates)
        return preconditioned_steps.svrg_steps(
            hessian, P, free, grad, first, batches, step_size, watched
        )

    def _progress(
        self, state: Any, proposal: directions.Proposal, move: Move, lower: Array, exact: Array
    ) -> Progress:
        """What the line search has shown about the step and the progress."""
        old, factor = state.progress, state.progress.step_factor
        length = select(_descends(proposal.line) & lower, move.length, factor * 0 + 0.25)
        if self.plan.batches:
            factor = select(length < 0.5, factor / 2, xp.minimum(1, 1.5 * factor))
        else:
            factor = factor * xp.minimum(xp.maximum(length, 0.1), 10) ** 0.7
        slow = ~(move.decrease < _SLOW * old.decrease) | (move.length == 0) | ~lower
        futile = exact & ~(move.decrease > self.objective.eps * state.point.noise)
        return Progress(
            epochs=old.epochs + 1,
            step_factor=select(exact, old.step_factor, xp.minimum(xp.maximum(factor, 1e-6), 1e6)),
            decrease=move.decrease,
            slow=slow & proposal.uses_preconditioner,
            slow_epochs=old.slow_epochs + slow,
            has_preconditioner=old.has_preconditioner,
            age=old.age + 1,
            drift=old.drift + self._drift(move.decrease, state.point),
            exact_from=select(futile, old.epochs + 2 + old.epochs // 2, old.exact_from),
        )

    def _drift(self, decrease: Array, point: Point) -> Array:
        """About how far the predictions moved, on a step that lowered f by this much."""
        changes = (point.curvature > 0) & (not self.objective.is_quadratic)
        distance = xp.sqrt(2 * decrease / (point.curvature * len(point.w)))
        return select(changes & (decrease > 0), distance, 0 * point.curvature)

    def _is_stale(self, progress: Progress, state: PreconditionedState) -> Array:
        """A refresh waits until the epochs since the last have cost a fair part of what it will."""
        plan, (n, dim, *_) = self.plan, self.objective.shape
        upkeep = plan.cost * n / (n + dim) if plan.preconditioner == "woodbury" else plan.cost
        patience, refreshed = round(upkeep / 4), progress.epochs - progress.age
        drifted = progress.drift > _DRIFT
        if plan.preconditioner == "cholesky" and plan.is_whole and patience == 0:  # This is Newton.
            drifted = (progress.age > 0) & (not self.objective.is_quadratic)
        # Slow progress that a refresh has not cured has other causes, so the wait grows.
        wait = xp.maximum(patience, refreshed // 2) * (patience > 0 or not plan.is_whole)
        slow = progress.slow & (plan.sample is not None or not self.objective.is_quadratic)
        stale = (drifted & (progress.age >= patience)) | (slow & (progress.age >= wait))
        stale |= drifted & self._wants_exact_step(state)  # That takes many products with P.
        if plan.deferred:
            unseen = (state.point.curvature == 0) & (progress.age > refreshed + 3)
            waiting = drifted | unseen | self._is_worth_building(progress)
            stale = select(state.preconditioner.built, stale, waiting)  # type: ignore[attr-defined]
        return stale | ~progress.has_preconditioner

    def _is_worth_building(self, progress: Progress) -> Array:
        # For a quadratic one build lasts to the end, so it is worth paying for sooner.
        share = (0.1 if self.objective.is_quadratic else 0.3) * self.plan.deferred
        return progress.slow & (progress.epochs >= share * self.plan.cost)

    def _wants_exact_step(self, state: PreconditionedState) -> Array:
        """Whether P has had its chance, so that conjugate gradients should make up for it."""
        progress, plan = state.progress, self.plan
        by_prox = plan.step in ("groups", "prox")
        patience = 1 if by_prox else 8 if plan.is_whole and plan.is_factored else 40
        stuck = progress.slow & (progress.slow_epochs > 2)
        stuck &= progress.decrease <= xp.minimum(state.point.noise, _HIDDEN * state.point.magnitude)
        due = (progress.slow_epochs >= patience) | stuck
        due &= progress.epochs >= progress.exact_from
        # Only a proximal step can free a group, so those go on in every other epoch.
        return due & (progress.epochs % 2 == 1) if by_prox else due

    def _effort(self, state: PreconditionedState) -> directions.Effort:
        """If a run goes on though nothing is gained, the gap hides behind a tiny gradient."""
        eps, dtype = self.objective.eps, state.passes.dtype
        hidden = state.progress.decrease <= min(eps**0.75, _HIDDEN) * state.point.magnitude
        products = xp.minimum(xp.maximum(4 * state.progress.slow_epochs, 50), _MOST_PRODUCTS)
        products = xp.where(hidden, _MOST_PRODUCTS, products).astype(dtype)
        return directions.Effort(xp.where(hidden, eps**1.6, _FORCING).astype(dtype), products)

    def _basis(self, state: PreconditionedState, params: PyTree) -> tuple:
        return state.point, state.preconditioner, state.progress

    @staticmethod
    def _certify(gap: Gap, stepper: Any, *basis: Any) -> Gap:
        (point, P, progress, request), objective, plan = basis, stepper.objective, stepper.plan
        is_quick = ~(progress.slow | request.tight) & progress.has_preconditioner

        def by_all_rows() -> Gap:
            def measured() -> tuple:
                new, passes = P.refresh(objective.hessian(point), xp.zeros(2, xp.uint32), is_quick)
                return new, gap.passes + passes

            ready, passes = staging.cond(~progress.has_preconditioner, measured, (P, gap.passes))
            # Where each epoch is Newton's step on a few coordinates, another costs less than this.
            is_gaining = is_quick & bool(plan.working_sets) & (progress.decrease > point.noise)
            products = select(is_gaining, 0, certificate.MOST_PRODUCTS)
            found = certificate.certify(
                objective, point, ready, request._replace(products=products)
            )
            return found._replace(passes=found.passes + passes)

        def by_sample() -> Gap:
            return certificate.certify_by_sample(objective, point, P, request._replace(products=15))

        # Sparse rows are quicker to read in full than to gather.
        if not (plan.sample and plan.is_factored and plan.is_whole) or objective.shape.is_sparse:
            return by_all_rows()
        return staging.cond(~is_quick, by_all_rows, staging.cond(is_quick, by_sample, gap))

    def _rebuilt(self, state: Any) -> PreconditionedState:
        """A migrated state with its caches, and with its secants in flat coordinates."""
        new, coordinates = (
            self.init(state.params, xp.zeros(2, xp.uint32)),
            self.objective.coordinates,
        )
        moves, changes = (
            staging.each(function, pairs).astype(new.secants.moves.dtype)
            for function, pairs in zip(
                (coordinates.from_params, coordinates.from_gradient), state.secants[:2], strict=True
            )
        )
        secants = Secants(moves, changes, *state.secants[2:])
        return tree.replace(new, passes=state.passes, progress=state.progress, secants=secants)

    def _null_point(self) -> Point:
        baseline = self.objective.baseline
        assert baseline is not None
        return self.objective.evaluate(baseline.w, baseline.rows)

    @property
    def _batch_passes(self) -> float:
        rows = math.prod(self.plan.batches or [0])
        # Only a sampled P knows its leverages already.
        probes = PROBES * bool(rows) * (self.plan.preconditioner != "sampled")
        cost = self.objective.difference_cost
        return cost * rows / self.objective.sizes[0] + (cost - 1) * probes

    @property
    def _is_padded(self) -> bool:
        return (self.objective.n, self.objective.coordinates.shape[1]) != self.objective.sizes

    def _blank(self, n: int, dim: int) -> tuple[Preconditioner, Secants]:
        shape, dtype = (self.objective.shape.outputs, dim), self.objective.coordinates.dtype
        return preconditioners.blank(self.plan, n, shape, dtype), Secants.empty(shape, dtype)

    def _resized(self, state: PreconditionedState, n: int, dim: int) -> PreconditionedState:
        """A copy of the state on the host, cut or padded to n rows and vectors of length dim."""

        def copy_into(room: Any, leaf: Any) -> Any:
            room, leaf = (
                np.array(room) if np.size(room) < 2**16 else np.asarray(room),
                np.asarray(leaf),
            )
            shared = tuple(map(slice, map(min, room.shape, leaf.shape)))
            room[shared] = leaf[shared]
            return room[()]

        def like(leaf: Any, axis: int, size: int) -> Any:
            shape = tuple(size if k == axis else old for k, old in enumerate(np.shape(leaf)))
            return copy_into(staging.zeros(shape, leaf.dtype), staging.to_host(leaf))

        state = staging.fetch(state)
        point = jax.tree.map(lambda leaf: like(leaf, 1, dim), tree.replace(state.point, rows=None))
        rows = jax.tree.map(lambda leaf: like(leaf, 0, n), state.point.rows)
        P, secants = jax.tree.map(
            copy_into, self._blank(n, dim), (state.preconditioner, state.secants)
        )
        return tree.replace(
            state, point=tree.replace(point, rows=rows), preconditioner=P, secants=secants
        )


def _refreshed(
    state: PreconditionedState, stepper: PreconditionedStepper, key: Array
) -> PreconditionedState:
    objective, plan, old = stepper.objective, stepper.plan, state.progress
    point, passes = state.point, state.passes
    if (null := objective.baseline) is not None:
        # Far from the solution the curvature overflows or vanishes, and says nothing useful.
        worse = (old.epochs == 0) & ~(
            point.value <= null.value + xp.abs(null.value) * objective.eps**0.5
        )
        worse &= xp.isfinite(null.value)
        point, passes = staging.cond(worse, stepper._null_point, point), passes + worse
    worth_it = stepper._is_worth_building(old)
    P, cost = state.preconditioner.refresh(objective.hessian(point), key, worth_it)

    # Old secants only spoil a P that is right by itself, or one for a different Hessian.
    faithful = P.is_exact & xp.asarray(plan.is_whole)
    is_built = state.preconditioner.built if plan.deferred else True  # type: ignore[attr-defined]
    renewed = faithful | (worth_it & ~xp.asarray(is_built))
    progress = old._replace(
        step_factor=select(renewed & (not plan.batches), xp.ones_like(passes), old.step_factor),
        has_preconditioner=xp.ones((), bool),
        age=0 * old.age,
        drift=xp.zeros_like(passes),
    )
    secants = state.secants.forget(faithful | (is_built & (old.drift > 2 * _DRIFT)))
    return PreconditionedState(state.snapshot, passes + cost, progress, point, P, secants)


def _descends(line: Line) -> Array:
    return xp.isfinite(line.slope) & (line.slope < 0)


@stage
def _one_record(state: PreconditionedState, watch: Watch) -> PyTree:
    return inner_loop(lambda carry, _: carry, (state.params,), xp.zeros(1), state, watch)[1]


@light
def _dot(x: Array, y: Array) -> Array:
    return xp.abs(dot(x, y))


@light
def _distance(x: Array, y: Array, diagonal: Array) -> Array:
    return dot(x - y, diagonal * (x - y))
