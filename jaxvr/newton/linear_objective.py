"""A linear model in flat coordinates. Its points remember each row's prediction."""

import functools
import math
from typing import Any

import numpy as np
from jax import Array

from jaxvr import devices, hardware, staging, tree
from jaxvr.matrices import Dense
from jaxvr.newton import blurring, line_search, padding, regularisers, row_losses, vectors
from jaxvr.newton.coordinates import LinearCoordinates
from jaxvr.newton.line_search import FLATTENED, Line
from jaxvr.newton.linear_hessian import Design, LinearHessian, Predictions
from jaxvr.newton.objective import Baseline, Move, Objective, Point, Rules
from jaxvr.newton.plan import Shape
from jaxvr.newton.preconditioners.cholesky import gram_diagonal
from jaxvr.newton.row_losses import Targets
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.linear_params import LinearParams
from jaxvr.problems.null_model import null_model
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch, take
from jaxvr.staging import light, stage, xp
from jaxvr.tree import pytree, static


@pytree
class LinearObjective(Objective):
    coordinates: LinearCoordinates
    design: Design
    unpenalised_classifier: Array
    centres_outputs: bool = static()

    difference_cost = 1

    @classmethod
    def of(cls, problem: LinearModel, start: LinearParams | None) -> "LinearObjective":
        """The objective. `start` helps to find the null model, if the loss has a domain."""
        (n, d), regulariser = problem.X.shape, staging.fetch(problem.regulariser)
        model, origin = bare(problem)
        shape = padding.rounded_shape(problem)

        width, first, dtype = model.X.shape[1], int(problem.fit_intercept), model.X.dtype
        unused: Any = (np.arange(first + width) >= first + d).astype(dtype)
        design = Design(model, None, unused if shape == model.X.shape else None)
        centre = _column_means(design) if first else None
        design = tree.replace(design, centre=centre)
        coordinates = LinearCoordinates(
            *staging.fetch((centre, origin)),
            d=d,
            width=width,
            outputs=problem.outputs,
            dtype=dtype,
            constrained=regulariser.penalty is not None,
        )
        flat = regularisers.flatten(regulariser, coordinates)

        # Without a penalty the null model's coefficients are 0, whatever the padding.
        start = None if problem.row_loss.finite_everywhere else start
        is_zero = regulariser.penalty is None and start is None
        null = null_model(model if is_zero else problem, start)
        rows = Predictions(null.predictions.z, null.predictions.z, dtype.type(1))
        w = coordinates.from_params(null.params)
        classifies = problem.row_loss.classifies and regulariser.is_smooth and model.offset is None
        entries = math.prod(shape) if model.X.is_dense else model.X.entries
        return cls(
            coordinates,
            flat,
            Baseline(
                w,
                null.value,
                null.floor,
                null.resolution,
                xp.all(null.bounded),
                rows if is_zero and not problem.streams else None,
            ),
            Shape(
                shape[0],
                first + shape[1],
                len(w),
                entries + shape[0],
                problem.layout,
                problem.row_loss.separate_outputs,
                bool(problem.streams),
                problem.row_loss.quadratic,
            ),
            sizes=(n, first + d),
            eps=float(np.finfo(dtype).eps),
            design=design,
            unpenalised_classifier=xp.all(regulariser.l2 == 0) & classifies,
            centres_outputs=problem.row_loss.shift_invariant and regulariser.is_smooth,
        )

    @property
    def n(self) -> int:
        return self.design.model.n

    @property
    def is_quadratic(self) -> bool:
        return self.design.model.row_loss.quadratic

    @property
    def is_convex(self) -> bool:
        return self.design.model.row_loss.convex

    def evaluate(self, w: Array, rows: Predictions | None = None) -> Point:
        rows = self._predict(w) if rows is None else rows
        return self._between(w, rows, rows, xp.ones_like(rows.error))

    def search(self, point: Point, line: Line, rules: Rules) -> Move:
        # Predicting afresh, rather than adding X·direction to z, stops rounding from piling up.
        return self._search_towards(self._predict(line.end), point, line, rules)

    def _search_towards(self, far: Predictions, point: Point, line: Line, rules: Rules) -> Move:
        (limit, margin, roughly), near, loss = rules, point.rows, self.design.model.row_loss
        by_slope, strided = loss.convex, loss.convex and row_losses.stride_for(far.z) > 4

        def along(t: Array) -> tuple[Array | None, Array, None]:
            of_rows = functools.partial(row_losses.along, self._targets, near, far.z, t)
            means = xp.zeros(1, t.dtype)
            if strided:
                means = staging.cond(
                    roughly, lambda: of_rows(row_losses.stride_for(far.z), False), means
                )
                means = staging.cond(~roughly, lambda: of_rows(1, False), means)
            else:
                means = of_rows(1, not by_slope)
            rise = None if by_slope else means[1] + self.regulariser.total(line.at(t)) - point.value
            return rise, line.slope + means[0] + t * line.l2_curvature, None

        accuracy = 0.6 if limit else 0.12 if by_slope else 0.03
        t, best, _, _ = line_search.search(along, line.slope, margin, accuracy, limit)

        # A slope that would take f far below its floor has long since flattened, and all that lies
        # beyond is huge coefficients.
        longest = FLATTENED * (self.room(point.value) + margin) / xp.abs(line.slope)
        t, best = staging.select(t > longest, (longest, longest), (t, best))

        def go(carry: tuple) -> tuple:
            _, length, _ = carry
            w, error = line.at(length), xp.abs(1 - length) * near.error + length
            inexact = ~((error <= 8) & (length > 0))
            end = staging.cond(inexact, lambda: (self._predict(w), xp.ones_like(t)), (far, length))
            new = self._between(w, near, *end)
            # Slopes alone can be fooled by a loss that falls steeply and then rises slowly.
            again = by_slope & ~(new.value <= point.value + margin) & (length > 1e-6 * t)
            return new, staging.select(length > t, t, length / 4), again

        # Near the minimum a secant finds it without another trial, unless f turns up sharply.
        guess = staging.select(xp.abs(best - t) < 0.15 * t * (by_slope and not limit), best, t)
        new = staging.while_loop(lambda carry: carry[2], go, (point, guess, xp.ones((), bool)))[0]
        if strided:  # Some of the rows will do until the gradient shows that they have misled.
            left = vectors.dot(new.grad, line.direction) + line.chord
            roughly &= (xp.abs(left) <= -(0.7 if limit else 0.2) * line.slope) | (
                t == (limit or -1)
            )
        return Move(new, best, -t * line.slope / 2, 1, roughly)

    def hessian(self, point: Point) -> LinearHessian:
        return LinearHessian(self.design, point.rows, self.regulariser.l2, self._has_free_shift)

    def sample(self, point: Point, batch: Batch) -> LinearHessian:
        return tree.replace(_sample(self.hessian(point), batch), l2=self.regulariser.l2)

    def dual_point(self, hessian: LinearHessian, step: Array, inflation: Any) -> tuple:
        targets, dz = Targets.of(hessian.design.model), hessian.design.forward(step)
        (cost, moved), rows = row_losses.dual_point(targets, hessian.rows.z, dz, inflation)
        return cost, tree.replace(hessian.rows, z=rows.z), moved > 0, 0 * cost

    def current_diagonal(self, hessian: LinearHessian, diagonal: Array) -> tuple[Array, int]:
        # Reading the data is worth it only if some coefficient has no l2 to speak of.
        matters = self.has_weak_l2(diagonal)
        # A small problem has compiled its Gram matrix already, so l2 = 0 needs no new program.
        by_gram = self.shape.has_small_gram and self.shape.outputs == 1 and not self.shape.streamed
        measure = gram_diagonal if by_gram else LinearHessian.own_diagonal
        diagonal = staging.cond(matters, lambda: _like(diagonal, measure(hessian)), diagonal)
        if self.shape.separate and self.coordinates.first:
            diagonal = _with_intercepts(diagonal, hessian.curvatures())
        return diagonal, 0

    def uncentred(self, diagonal: Array, point: Point) -> Array:
        return _uncentred(diagonal, point.curvature, self.coordinates.centre)

    def is_blurred(self, point: Point, diagonal: Array) -> Array:
        X, centre = self.design.model.X, self.coordinates.centre
        suspect = xp.asarray(X.origin is not None)
        if centre is not None:
            suspect = _has_huge_mean(diagonal, self.regulariser.l2, self.uncentred(diagonal, point))
        check = functools.partial(blurring.in_matrix, self.design.model)
        return staging.cond(suspect, check, suspect)

    def scores(self, point: Point, rows: Array) -> Array:
        design = self.design.subset(Batch(rows))
        slopes = design.model.weigh(take(point.rows.derivative, rows)).reshape(len(rows), -1, 1)
        return (slopes * design.to_dense()[:, None]).reshape(len(rows), -1) / self.n

    def identified(self, v: LinearParams) -> LinearParams:
        if not self.design.model.row_loss.shift_invariant:
            return v
        return v._replace(intercept=v.intercept - v.intercept.mean())

    def without_shift(self, w: Array, step: Array) -> Array:
        # Beside a huge column, l2 is too faint to bring back a shift that all classes share.
        return _centring(w, step) if self._has_free_shift else step

    @property
    def _has_free_shift(self) -> bool:
        """Whether the classes' coefficients add up to 0 at the minimum."""
        return self.centres_outputs and len(self.regulariser.l2) == 1

    @property
    def may_separate(self) -> Array:
        return self.unpenalised_classifier

    def separates(self, w: Array) -> Array:
        return _separates(self.design, self._predict(w))

    def _predict(self, w: Array) -> Predictions:
        z, offset = self.design.forward(w), self.design.model.offset
        z = z if offset is None else _with_offset(z, offset)
        return Predictions(z, None, xp.ones((), w.dtype))

    def _between(self, w: Array, near: Predictions, far: Predictions, t: Array) -> Point:
        """The point w, whose predictions lie the share t of the way from `near` to `far`."""
        loss, means, rows = row_losses.evaluate(self._targets, near.z, far.z, t)
        error = staging.select(t == 1, far.error, xp.abs(1 - t) * near.error + t)
        grad = self.design.backward(rows.derivative)
        return self._point(w, loss, means, grad, tree.replace(rows, error=error))

    def _point(self, w: Array, loss: Array, means: Array, grad: Array, rows: Predictions) -> Point:
        """The point, from the loss's gradient and what `row_losses.evaluate` gives."""
        magnitude, curvature = xp.maximum(means[0], xp.abs(loss)), means[1]
        dispersion = means[2] / xp.maximum(curvature, np.finfo(w.dtype).tiny)
        point = Point(w, loss, grad, magnitude, dispersion, curvature / len(w), rows)
        return point.penalised(self.regulariser)

    @property
    def _targets(self) -> Targets:
        return Targets.of(self.design.model)


def bare(problem: LinearModel) -> tuple[LinearModel, Array | None]:
    """The model as the stages see it, and the origin that its intercept makes up for."""
    # What stages never read is dropped, so that it does not tell their programs apart.
    model = tree.replace(problem, regulariser=Regulariser(None), narrowed=False, total_weight=None)
    origin, shape = None, padding.rounded_shape(problem)
    if problem.fit_intercept:
        model, origin = tree.replace(model, X=model.X.unshifted), model.X.origin
    is_plain = model.X.origin is None and staging.is_eager() and not devices.is_spread(problem)
    if is_plain and shape != problem.X.shape:
        model = padding.padded(model, shape)
        origin = None if origin is None else hardware.pad(origin, shape[1:])
    return model, origin


def _column_means(design: Design) -> Array:
    """They are the gradient for derivatives of 1, whose program is needed anyway."""
    model, dtype = design.model, design.model.X.dtype
    # Several outputs' gradients are made to add up to 0, so a second one balances the first.
    row = [1, -1, *[0] * (model.outputs[0] - 2)] if model.outputs else 1
    ones = xp.full((model.n, *model.outputs), xp.asarray(row, dtype))
    means = tree.replace(design, centre=xp.zeros(model.X.shape[1], dtype)).backward(ones)
    return _finite_coefficients(means)


@light
def _centring(w: Array, step: Array) -> Array:
    return step - (w + step).mean(axis=0, keepdims=True)


@light
def _finite_coefficients(grad: Array) -> Array:
    # Bad traced input gives NaN, which must not reach the parameters of a run that diverges.
    return xp.where(xp.isfinite(grad[0, 1:]), grad[0, 1:], 0)


@stage
def _with_offset(z: Array, offset: Array) -> Array:
    return z + offset


@stage
def _sample(hessian: LinearHessian, batch: Batch) -> LinearHessian:
    model = hessian.design.model.subset(batch)
    design = tree.replace(hessian.design, model=tree.replace(model, X=Dense(model.X.to_dense())))
    rows = Predictions(take(hessian.rows.z, batch.rows), None, None)
    return LinearHessian(design, rows, hessian.l2, hessian.centres_outputs)


@stage
def _separates(design: Design, rows: Predictions) -> Array:
    model = design.model
    return ~model.drop_unweighted(~model.row_loss.separates(rows.z, model.y)).any()


@light
def _with_intercepts(diagonal: Array, curvatures: Array) -> Array:
    """A row for each output, with the exact entry of its intercept."""
    exact = curvatures.sum(axis=1, keepdims=True)
    return xp.where((xp.arange(diagonal.shape[1]) == 0)[None] & (exact > 0), exact, diagonal)


@light
def _has_huge_mean(diagonal: Array, l2: Array, uncentred: Array) -> Array:
    return (diagonal - l2 < 1e-4 * (uncentred - diagonal)).any()


@light
def _like(old: Array, diagonal: Array) -> Array:
    return xp.broadcast_to(diagonal, old.shape)


@light
def _uncentred(diagonal: Array, curvature: Array, centre: Array | None) -> Array:
    return diagonal + vectors.of_means(curvature, centre)
