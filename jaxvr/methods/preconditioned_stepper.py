"""An epoch of the default method, and what it reports to the stopping test."""

import functools
import math
from typing import Any, Self

import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.methods import preconditioned_steps
from jaxvr.methods.base import inner_loop
from jaxvr.methods.preconditioned_state import PreconditionedState, blank_memory, migrated, resized
from jaxvr.methods.stepper import Report, Stepper, Watch
from jaxvr.newton import certificate, conjugate_gradients, directions
from jaxvr.newton.certificate import Gap
from jaxvr.newton.epoch import Epoch
from jaxvr.newton.flattening import basis_for, flatten_merged, plan_for
from jaxvr.newton.line_search import Line
from jaxvr.newton.objective import Objective, Point, Rules
from jaxvr.newton.plan import Plan
from jaxvr.newton.policy import DRIFT, Policy, Progress
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.preconditioners.base import PROBES
from jaxvr.newton.preconditioners.sampled import even_sample
from jaxvr.newton.vectors import add, dot, squared_norm
from jaxvr.problems.base import Problem
from jaxvr.sampling import Batch
from jaxvr.staging import light, select, stage, xp
from jaxvr.tree import PyTree, pytree, static


@pytree
class PreconditionedStepper(Stepper):
    plan: Plan = static()

    gap_per_gradient_norm = 0.5

    @property
    def refines(self) -> bool:  # type: ignore[override]
        return self.method.step_size is None

    @classmethod
    def of(cls, problem: Problem, method: Any, params: PyTree) -> Self:
        objective = flatten_merged(problem, params)
        options = {"batch_size": method.batch_size, "inner_steps": method.inner_steps}
        plan = plan_for(objective, preconditioner=method.preconditioner, **options)
        for name, option in {"step_size": method.step_size, **options}.items():
            if option is not None and plan.by_prox:
                penalty = problem.regulariser.summary()[-1]
                raise ValueError(
                    f"preconditioned_svrg takes no {name} with {penalty}, for which it takes "
                    "proximal Newton steps on all rows. Use jaxvr.svrg."
                )
        return cls(problem, method, objective, plan)

    def pilot(self) -> Problem | None:
        """A stream's sample is in memory, and takes the first and least regular epochs for it."""
        problem: Any = self.problem
        size, n = self.plan.sample, self.objective.n
        if not (size and self.plan.keeps_sample and problem.has_null_model):
            return None
        batches = even_sample(xp.zeros(2, xp.uint32), n, (1, n), size, problem.X.dtype)
        return problem.subset(Batch(batches.rows[0]))

    def init(self, params: PyTree, key: Array) -> PreconditionedState:
        objective = self.objective
        point = self._null_point() if params is None else objective.evaluate(self._feasible(params))
        one = xp.ones_like(point.value)
        progress, memory = Progress.first(one), blank_memory(objective, self.plan, *self._padded)
        return PreconditionedState(objective.snapshot(point), one, progress, point, *memory)

    def next_state(
        self, state: PreconditionedState, key: Array, watch: Watch | None
    ) -> tuple[PreconditionedState, PyTree]:
        stale = self._policy(state).is_stale(state.preconditioner)
        state = staging.when(stale, _refreshed, state, self, key)
        point, plan, policy = state.point, self.plan, self._policy(state)
        epoch = Epoch(
            self.objective,
            plan,
            point,
            self.objective.hessian(point),
            state.preconditioner,
            state.secants,
            functools.partial(self._inner_steps, state, key, watch),
            rounds=3 + state.progress.slow_epochs,
            automatic=self.method.step_size is None,
        )
        proposal = directions.propose(epoch)
        line = staging.cond(~_descends(proposal.line), proposal.fallback, proposal.line)
        exact, passes = policy.wants_exact_step, state.passes + proposal.passes
        if epoch.automatic:
            step = functools.partial(directions.EXACT[plan.step], epoch, policy.effort)
            newton, products = staging.cond(exact, step, (line, 0 * passes))
            line, passes = select(_descends(newton), newton, line), passes + products
        limit = None if plan.step == "smooth" else 1.0
        margin = self.objective.margin(point, epoch.diagonal)
        move = self.objective.search(point, line, Rules(limit, margin, state.progress.roughly))

        lower = move.point.value <= point.value + margin
        new = select(lower, move.point, point)
        secants = state.secants.forget(~_descends(proposal.line))
        secants = secants.remember((point.w, point.grad), (new.w, new.grad))
        progress = policy.after(move, _descends(proposal.line), lower, proposal.uses_preconditioner)
        passes += move.passes + self._batch_passes
        records = proposal.records if plan.batches else watch and _one_record(state, watch)
        snapshot = self.objective.snapshot(new)
        state = PreconditionedState(snapshot, passes, progress, new, state.preconditioner, secants)
        return state, records

    def report(self, state: PreconditionedState) -> Report:
        objective, point, P = self.objective, state.point, state.preconditioner
        room, ready = objective.room(point.value), state.progress.has_preconditioner
        diagonal = staging.fetch(P.diagonal)
        norm, gap, rounding = _first_order(objective, point, diagonal)
        margin = select(ready, objective.margin(point, diagonal), point.margin)

        def in_metric() -> Array:
            return xp.abs(
                dot(point.grad, P.precondition(objective.hessian(point), point.grad, None))
            )

        if self.plan.is_factored and self.plan.step == "smooth":
            norm = staging.cond(ready, in_metric, norm)
        rounding = select(ready, rounding, 0 * state.passes)
        # Classes that separate have no best fit to come near.
        null = objective.baseline.value if objective.baseline else room
        finer = select(objective.may_separate & (room < 1e-3 * null), room + xp.inf, room)
        rest = room, norm, gap, rounding, state.passes, 0 * state.passes, finer
        return Report(state.params, point.value, point.noise, margin, *rest)

    def export(self, state: PreconditionedState) -> PreconditionedState:
        if self._padded == self.objective.sizes:
            return state
        return resized(state, self.objective, self.plan, *self.objective.sizes)

    def adopt(self, state: PreconditionedState) -> PreconditionedState:
        def afresh() -> PreconditionedState:
            new = self.init(staging.fetch(state.params), xp.zeros(2, xp.uint32))
            return tree.replace(new, passes=new.passes + staging.fetch(state.passes))

        if state.is_migrated:
            return migrated(staging.fetch(state), afresh(), self.objective)
        if state.preconditioner is None:
            P = blank_memory(self.objective, self.plan, *self.objective.sizes)[0]
            progress = state.progress._replace(has_preconditioner=xp.zeros((), bool))
            state = tree.replace(state, preconditioner=P, progress=progress)
        if staging.is_eager():
            state = resized(state, self.objective, self.plan, *self._padded)
            placed = staging.place(tree.replace(state, secants=None))
            state = tree.replace(placed, secants=state.secants)
        return staging.cond(state.is_unstarted, afresh, state)

    def value_at(self, params: PyTree) -> tuple[Array, Array]:
        if basis_for(self.problem) is None:
            return super().value_at(params)
        # A saved point may lie outside the span of the merged columns.
        return Stepper.of(self.problem, self.method, params).value_at(params)

    def inherit(self, state: PreconditionedState, neighbour: Any) -> PreconditionedState:
        P, old = neighbour.preconditioner, neighbour.progress
        moved = squared_norm(add(state.point.w, neighbour.point.w, -1), staging.fetch(P.diagonal))
        drift = old.drift + self._policy(state).drift(moved / 2)
        changes = {"has_preconditioner": old.has_preconditioner, "age": old.age, "drift": drift}
        return tree.replace(state, preconditioner=P, progress=state.progress._replace(**changes))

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

    def _policy(self, state: PreconditionedState) -> Policy:
        return Policy(self.objective, self.plan, state.point, state.progress)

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
            products = select(is_gaining, 0, request.products)
            found = certificate.certify(
                objective, point, ready, request._replace(products=products)
            )
            return found._replace(passes=found.passes + passes)

        def by_sample() -> Gap:
            return certificate.certify_by_sample(objective, point, P, request._replace(products=15))

        # Sparse rows are quicker to read in full than to gather.
        samples = (
            plan.sample and plan.is_factored and plan.is_whole and not objective.shape.is_sparse
        )
        # A fast run soon gets there by the duality gap, so a finite sum's programs go uncompiled.
        waits = is_quick & plan.awaits_duality_gap & xp.all(objective.regulariser.l2 > 0)
        if not samples:
            return staging.cond(~waits, by_all_rows, gap)
        gap = staging.cond(is_quick & ~waits, by_sample, gap)
        return staging.cond(~is_quick, by_all_rows, gap)

    def _null_point(self) -> Point:
        baseline = self.objective.baseline
        assert baseline is not None
        return self.objective.evaluate(baseline.w, baseline.rows)

    @property
    def _padded(self) -> tuple[int, int]:
        return self.objective.n, self.objective.coordinates.shape[1]

    @property
    def _batch_passes(self) -> float:
        rows = math.prod(self.plan.batches or [0])
        # Only a sampled P knows its leverages already.
        probes = PROBES * bool(rows) * (self.plan.sample is None)
        cost = self.objective.difference_cost
        return cost * rows / self.objective.sizes[0] + (cost - 1) * probes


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
    worth_it = stepper._policy(state).is_worth_building
    P, cost = state.preconditioner.refresh(objective.hessian(point), key, worth_it)

    # Old secants only spoil a P that is right by itself, or one for a different Hessian.
    faithful = P.is_exact & xp.asarray(plan.is_whole)
    is_built = state.preconditioner.is_built
    renewed = faithful | (worth_it & ~is_built)
    progress = old._replace(
        step_factor=select(renewed & (not plan.batches), xp.ones_like(passes), old.step_factor),
        has_preconditioner=xp.ones((), bool),
        age=0 * old.age,
        drift=xp.zeros_like(passes),
    )
    secants = state.secants.forget(faithful | (is_built & (old.drift > 2 * DRIFT)))
    return PreconditionedState(state.snapshot, passes + cost, progress, point, P, secants)


def _descends(line: Line) -> Array:
    return xp.isfinite(line.slope) & (line.slope < 0)


@stage
def _one_record(state: PreconditionedState, watch: Watch) -> PyTree:
    return inner_loop(lambda carry, _: carry, (state.params,), xp.zeros(1), state, watch)[1]


@light
def _first_order(objective: Objective, point: Point, diagonal: Array) -> tuple[Array, ...]:
    """A subgradient's squared norm, its bound on the gap, and what rounding may add to that."""
    room = objective.room(point.value) + point.noise
    r, gap = objective.regulariser.first_order_gap(point.w, point.grad, diagonal, room)
    rounding = certificate.rounding_gap(objective, point, diagonal)
    # A square that overflows is no sign of divergence.
    norm, largest = conjugate_gradients.squared_norm(r, diagonal), np.finfo(r.dtype).max
    return select(xp.isinf(norm) & xp.isfinite(r).all(), largest, norm), gap, rounding
