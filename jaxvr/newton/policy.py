"""The default method's decisions: when to renew P, and when to trust it less."""

from typing import NamedTuple

from jax import Array

from jaxvr.newton.epoch import Effort
from jaxvr.newton.objective import Move, Objective, Point
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.staging import select, xp

_SLOW = 0.2  # An epoch is slow if it gains more than this fraction of what the last one did.
DRIFT = 0.4  # The predictions may move this far before their curvatures need measuring again.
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
    rate: Array  # This is a running mean of log(an epoch's decrease / the last one's).
    roughly: Array  # Line searches may judge by a sample of the rows.

    @staticmethod
    def first(one: Array) -> "Progress":
        none, false = xp.int32(0), xp.zeros((), bool)
        return Progress(
            none, one, one * xp.inf, false, none, false, none, 0 * one, none, -one, ~false
        )


class Policy(NamedTuple):
    """The decisions at the start of one epoch."""

    objective: Objective
    plan: Plan
    point: Point
    progress: Progress

    def is_stale(self, P: Preconditioner) -> Array:
        """A refresh waits until the epochs since the last have cost a fair part of what it will."""
        objective, plan, point, progress = self
        patience, refreshed = round(plan.upkeep / 4), progress.epochs - progress.age
        drifted = progress.drift > DRIFT
        if plan.is_newton and patience == 0:
            drifted = (progress.age > 0) & (not objective.is_quadratic)
        # Slow progress that a refresh has not cured has other causes, so the wait grows.
        wait = xp.maximum(patience, refreshed // 2) * (patience > 0 or not plan.is_whole)
        slow = progress.slow & (plan.sample is not None or not objective.is_quadratic)
        stale = (drifted & (progress.age >= patience)) | (slow & (progress.age >= wait))
        stale |= drifted & self.wants_exact_step  # That takes many products with P.
        if plan.deferred:
            unseen = (point.curvature == 0) & (progress.age > refreshed + 3)
            drifted &= (progress.age > refreshed // 3) & (progress.slow | (not plan.working_sets))
            waiting = drifted | unseen | self.is_worth_building
            stale = select(P.is_built, stale, waiting)
        return stale | ~progress.has_preconditioner

    @property
    def is_worth_building(self) -> Array:
        """Whether a better P would cost less than the epochs that it saves."""
        objective, plan, point, progress = self
        if not plan.deferred:
            # Another sample costs two readings, and cures nothing while the curvature drifts.
            return progress.slow & ((progress.drift <= DRIFT) | (not plan.keeps_sample))
        # A sketch saves some of the epochs. A matrix saves nearly all, and more as they slow down.
        saved, soonest = (0.3, 12) if plan.rank else (1.5, 4)
        if plan.rank and plan.step != "smooth":  # The first epochs are slow as they seek the face.
            soonest = 40
        orders = xp.log(progress.decrease / (objective.eps**0.6 * point.magnitude))
        foreseen = (progress.epochs >= soonest) & (saved * orders > -progress.rate * plan.cost)
        # For a quadratic one build lasts to the end, so it is worth paying for sooner.
        share = 0.6 if plan.rank else 0.1 if objective.is_quadratic else 0.3
        return progress.slow & (foreseen | (progress.epochs >= share * plan.cost))

    @property
    def wants_exact_step(self) -> Array:
        """Whether P has had its chance, so that conjugate gradients should make up for it."""
        _, plan, point, progress = self
        patience = self._patience
        stuck = (progress.slow | (progress.decrease == 0)) & (progress.slow_epochs > 2)
        stuck &= progress.decrease <= xp.minimum(point.noise, _HIDDEN * point.magnitude)
        steady = (progress.rate < -0.1) & (progress.slow_epochs < 80) & (patience == 20)
        due = ((progress.slow_epochs >= patience) & ~steady) | stuck
        due &= progress.epochs >= progress.exact_from
        # Only a proximal step can free a group, so those go on in every other epoch.
        return due & (progress.epochs % 2 == 1) if plan.by_prox else due

    @property
    def effort(self) -> Effort:
        """If a run goes on though nothing is gained, the gap hides behind a tiny gradient."""
        objective, _, point, progress = self
        eps, dtype = objective.eps, point.value.dtype
        hidden = progress.decrease <= min(eps**0.75, _HIDDEN) * point.magnitude
        products = xp.minimum(xp.maximum(4 * progress.slow_epochs, 50), _MOST_PRODUCTS)
        products = xp.where(hidden, _MOST_PRODUCTS, products).astype(dtype)
        # The longer a run crawls, the more of the gap must lie where the gradient is small.
        forcing = _FORCING * 0.2 ** xp.maximum(progress.slow_epochs - self._patience - 4, 0)
        return Effort(xp.where(hidden, eps**1.6, forcing + eps**1.6).astype(dtype), products)

    @property
    def _patience(self) -> int:
        """The slow epochs before the first step with the exact Hessian."""
        plan = self.plan
        return 1 if plan.by_prox else 8 if plan.is_whole and plan.is_factored else 20

    def after(self, move: Move, descended: Array, lower: Array, uses_P: Array) -> Progress:
        """What the line search has shown about the step and the progress."""
        objective, plan, point, old = self
        factor, exact = old.step_factor, self.wants_exact_step
        length = select(descended & lower, move.length, factor * 0 + 0.25)
        if plan.batches:
            factor = select(length < 0.5, factor / 2, xp.minimum(1, 1.5 * factor))
        else:
            factor = factor * xp.minimum(xp.maximum(length, 0.1), 10) ** 0.7
        slow = ~(move.decrease < _SLOW * old.decrease) | (move.length == 0) | ~lower
        futile = exact & ~(move.decrease > objective.eps * point.noise)
        futile |= exact & (plan.step == "prox") & (old.slow_epochs > 16) & (old.rate > -0.1)
        change = xp.fmax(xp.fmin(xp.log(move.decrease / old.decrease), 2), -2)
        memory = xp.minimum(0.6 + 0.01 * old.epochs, 0.9).astype(change.dtype)
        rate = memory * old.rate + (1 - memory) * select(exact, 0 * change, change)
        # If an exact step gains far more than the last did, the steady progress hid a larger gap.
        revealing = exact & (move.decrease > 100 * old.decrease) & (not plan.by_prox)
        return old._replace(
            epochs=old.epochs + 1,
            step_factor=select(exact, old.step_factor, xp.minimum(xp.maximum(factor, 1e-6), 1e6)),
            decrease=select(lower, move.decrease, 0 * move.decrease),
            slow=slow & uses_P,
            slow_epochs=old.slow_epochs + slow,
            age=old.age + 1,
            drift=old.drift + self.drift(move.decrease),
            exact_from=select(futile, old.epochs + 2 + old.epochs // 2, old.exact_from),
            rate=select(revealing, 0 * rate, rate),
            roughly=move.roughly,
        )

    def drift(self, decrease: Array) -> Array:
        """About how far the predictions moved, on a step that lowered f by this much."""
        curvature = self.point.curvature
        changes = (curvature > 0) & (not self.objective.is_quadratic)
        distance = xp.sqrt(2 * decrease / (curvature * len(self.point.w)))
        return select(changes & (decrease > 0), distance, 0 * curvature)
