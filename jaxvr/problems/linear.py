"""Linear models: problems whose examples see the parameters only through z = Xw + b + offset."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxvr import checks, frames, lanes, tree
from jaxvr.hardware import in_even_shares
from jaxvr.matrices import Dense, Matrix
from jaxvr.penalties import GroupLasso
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.line_search import Line, Move, search
from jaxvr.problems.linear_hessian import LinearHessian
from jaxvr.problems.linear_params import LinearParams, linear_params, pack_intercepts
from jaxvr.problems.losses import Loss, Squared
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch, take
from jaxvr.tree import PyTree, Scalar, pytree, static


class _Memory(NamedTuple):
    z: Array
    derivative: Array
    error: Array  # the rounding in z, as a multiple of that in predicting afresh


@pytree
class LinearModel(Problem):
    """An example's gradient is ℓ′(zᵢ, yᵢ)·xᵢ, so a snapshot keeps just z and ℓ′ for each row."""

    X: Matrix
    y: Array
    weights: Array | None
    offset: Array | None
    regulariser: Regulariser
    row_loss: Loss = static()
    outputs: tuple[int, ...] = static()  # the shape of one row's prediction
    fit_intercept: bool = static()
    narrowed: bool = static()
    usable: Array | None = None

    difference_cost = 1

    @property
    def n(self) -> int:
        return self.X.shape[0]

    @property
    def name(self) -> str:
        return self.row_loss.name

    @property
    def exact(self) -> bool:
        return self.regulariser.is_separable or isinstance(self.regulariser.penalty, GroupLasso)

    @property
    def is_quadratic(self) -> bool:
        return isinstance(self.row_loss, Squared)

    @property
    def shift_invariant(self) -> bool:
        """Whether the solution's coefficients add up to 0 over the classes."""
        return (
            bool(self.outputs)
            and self.is_smooth
            and jnp.shape(self.regulariser.l2)[1:] != self.outputs
        )

    @property
    def has_uniform_l2(self) -> bool:
        return super().has_uniform_l2 and not self.fit_intercept

    @property
    def least_batch(self) -> int:
        return max(1, self.X.least_batch)

    def _summary(self) -> list[str]:
        n, *rest = super()._summary()
        kind = "dense" if isinstance(self.X, Dense) else "sparse"
        classes = [f"{count} classes" for count in self.outputs]
        return [n, f"d={self.X.shape[1]:,}", *classes, f"{kind} {self.X.dtype}", *rest] + [
            "intercept"
        ] * self.fit_intercept

    def as_params(self, params: Any, name: str) -> LinearParams:
        if isinstance(params, LinearParams):
            params = params.in_order_of("the problem", frames.columns_of(self))
        coef, intercept = params if isinstance(params, LinearParams) else (params, 0.0)
        coef, intercept = checks.as_array(name, coef), checks.as_array(name, intercept)
        if coef.shape != (shape := (self.X.shape[1], *self.outputs)):
            raise ValueError(f"{name} must have coefficients of shape {shape}, not {coef.shape}")
        xp, dtype = checks.namespace(intercept), self.X.dtype
        intercept = xp.broadcast_to(intercept if self.fit_intercept else 0, self.outputs)
        return linear_params(jnp.asarray(coef, dtype), jnp.asarray(intercept, dtype), self.outputs)

    def fitted(self, params: LinearParams) -> PyTree:
        return params if self.fit_intercept else params.coef

    def packing(self, carry: PyTree) -> tuple[Callable, Callable]:
        return pack_intercepts(carry, self.fit_intercept)

    def null_snapshot(self) -> Evaluation:
        zeros = jnp.zeros((self.X.shape[1], *self.outputs), self.X.dtype)
        params = self.feasible(linear_params(zeros, zeros.sum(axis=0), self.outputs))
        # A constraint may rule out zero coefficients. The nearest that it allows act as an offset.
        model = (
            self
            if self.regulariser.penalty is None
            else tree.replace(self, offset=self._predict(params))
        )
        if self.fit_intercept:
            params = params._replace(
                intercept=jnp.nan_to_num(model._best_intercept(), posinf=0, neginf=0)
            )
        return self._evaluate(params, model._constant(params.intercept))

    def mean_loss(self, params: LinearParams) -> Array:
        return self._mean(self.row_losses(params))

    def row_losses(self, params: LinearParams) -> Array:
        return self.row_loss.value(self._predict(params), self.y)

    def loss_grad(self, params: LinearParams, batch: Batch | None) -> LinearParams:
        model = self if batch is None else self._subset(batch)
        return model.pull_back(model.row_loss.derivative(model._predict(params), model.y))

    def grad_difference(
        self, snapshot: Evaluation, params: LinearParams, batch: Batch
    ) -> LinearParams:
        model = self._subset(batch)
        derivative = self.row_loss.derivative(model._predict(params), model.y)
        old = batch.recalled
        old = take(snapshot.memory.derivative, batch.rows) if old is None else old
        return model.pull_back(derivative - old)

    def recall(self, snapshot: Evaluation, batches: Batch) -> Batch:
        # Under `vmap`, looking these up in each step would miss the cache once for every lane.
        return batches._replace(recalled=take(snapshot.memory.derivative, batches.rows))

    def snapshot(self, params: LinearParams) -> Evaluation:
        return self._evaluate(params, self._predict(params))

    def table(self, snapshot: Evaluation) -> tuple[Array, Scalar]:
        return snapshot.memory.derivative, 0

    def table_entries(self, params: LinearParams, rows: Array) -> Array:
        model = self._subset(Batch(rows))
        return self.row_loss.derivative(model._predict(params), model.y)

    def table_gradient(self, entries: Array, batch: Batch) -> LinearParams:
        return self._subset(batch).pull_back(entries)

    def line_search(self, snapshot: Evaluation, line: Line) -> Move:
        z, derivative, error = snapshot.memory
        # Predicting afresh, rather than adding X·direction to z, stops rounding from piling up.
        dz = self._predict(line.at(jnp.ones_like(error))) - z
        l2_curvature = tree.dot(line.direction, self.regulariser.l2_product(line.direction))

        def along(t: Array) -> tuple[Array | None, Array, None]:
            rise = None
            if not (self.row_loss.convex and self.is_smooth):
                rise = self._mean(self._to_sum(self.row_loss.value, z + t * dz)) - snapshot.value
                rise += self.regulariser.value(line.at(t))
            change = self._to_sum(self.row_loss.derivative, z + t * dz) - derivative
            return rise, line.slope + self._mean(change * dz) + t * l2_curvature, None

        t, best, _, _ = line.search(along, snapshot.margin, accuracy=0.02)
        params, error = line.at(t), jnp.abs(1 - t) * error + t
        z, error = lanes.cond(
            ~((error <= 8) & (t > 0)),
            lambda: (self._predict(params), 0 * t + 1),
            lambda: (z + t * dz, error),
        )
        return Move(self._evaluate(params, z, error), best, -t * line.slope / 2, 1)

    def hessian(self, snapshot: Evaluation) -> LinearHessian:
        return LinearHessian(self, snapshot.memory.z)

    def example_smoothness(self, snapshot: Evaluation, key: Array) -> tuple[Array, Scalar]:
        curvature = jnp.abs(self.row_loss.curvature(snapshot.memory.z, self.y))
        if self.outputs:  # Gershgorin: a row of diag(p) − ppᵀ adds up to twice its diagonal
            curvature = 2 * curvature.max(axis=1)
        squares = self.drop_unweighted(self.X.row_squares()) + self.fit_intercept
        return self.weigh(curvature * squares), 0

    def loss_floor(self) -> Scalar:
        return self.row_loss.floor if self.exact else -jnp.inf

    @property
    def saturates(self) -> bool:
        return type(self.row_loss).saturate is not Loss.saturate

    def saturate(self, snapshot: Evaluation, step: LinearParams) -> tuple[Evaluation, Array]:
        z = self.row_loss.saturate(snapshot.memory.z, self.y, self.push_forward(step))
        return self._evaluate(snapshot.params, z), (z != snapshot.memory.z).any()

    def separates(self, snapshot: Evaluation) -> Array:
        wrong = self.drop_unweighted(~self.row_loss.separates(snapshot.memory.z, self.y))
        unpenalised = self.is_smooth & (self.regulariser.l2_value(snapshot.params) == 0)
        return ~wrong.any() & unpenalised & (self.offset is None)

    def resolution(self, snapshot: Evaluation) -> Array:
        """The most that rounding the predictions costs."""
        z = snapshot.memory.z
        error = 4 * jnp.finfo(z.dtype).eps * (jnp.abs(z) + jnp.abs(snapshot.params.intercept).max())
        return self._mean(jnp.abs(self.row_loss.curvature(z, self.y)) * error**2)

    def push_forward(self, v: LinearParams) -> Array:
        """The change in predictions for a change v in the parameters."""
        z = self.X.matvec(v.coef)
        return self.drop_unweighted(z + v.intercept[None] if self.fit_intercept else z)

    def pull_back(self, derivative: Array) -> LinearParams:
        """The weighted mean of derivativeᵢ·xᵢ."""
        a = self.weigh(derivative)
        intercept = a.sum(axis=0) if self.fit_intercept else jnp.zeros(self.outputs, a.dtype)
        return linear_params(self.X.rmatvec(a) / self.n, intercept / self.n, self.outputs)

    def weigh(self, rows: Array) -> Array:
        if self.weights is None:
            return rows
        return _along_rows(self.weights, rows) * self.drop_unweighted(rows)

    def drop_unweighted(self, rows: Array) -> Array:
        if (usable := self.usable_rows()) is None:
            return rows
        return jnp.where(_along_rows(usable, rows), rows, jnp.zeros_like(rows))

    def _mean(self, rows: Array) -> Array:
        return self.weigh(rows).sum() / self.n

    def _to_sum(self, function: Callable[[Array, Array], Array], z: Array) -> Array:
        """`function(z, y)`. Without weights XLA fuses it into a sum that is fast at any length."""
        return function(z, self.y) if self.weights is None else in_even_shares(function, z, self.y)

    def _predict(self, params: LinearParams) -> Array:
        z = self.push_forward(params)
        return z if self.offset is None else z + self.offset

    def _constant(self, intercept: Array) -> Array:
        z = jnp.broadcast_to(intercept, (self.n, *self.outputs))
        return z if self.offset is None else z + self.offset

    def _evaluate(self, params: LinearParams, z: Array, error: Scalar = 1.0) -> Evaluation:
        losses = self._to_sum(self.row_loss.value, z)
        derivative = in_even_shares(self.row_loss.derivative, z, self.y)
        penalty = self.regulariser.value(params)
        grad = tree.add(self.pull_back(derivative), self.regulariser.l2_product(params))
        magnitude = value = self._mean(losses) + penalty
        if self.row_loss.floor < 0:
            magnitude = self._mean(jnp.abs(losses)) + jnp.abs(penalty)
        magnitude += self._mean(jnp.abs(derivative * z))
        memory = _Memory(z, derivative, jnp.asarray(error, z.dtype))
        return Evaluation(params, value, grad, magnitude, memory)

    def _subset(self, batch: Batch) -> "LinearModel":
        """The model of the batch's rows, weighted to stand for all rows."""
        plain = self.weights is None and batch.scale is None
        return tree.replace(
            self,
            X=self.X.rows(batch.rows),
            y=take(self.y, batch.rows),
            usable=None,
            weights=None if plain else len(batch.rows) * self.batch_weights(batch, self.X.dtype),
            offset=None if self.offset is None else take(self.offset, batch.rows),
        )

    def _best_intercept(self) -> Array:
        """The closed form if there is one, else Newton's method on the intercept alone."""
        loss, y = self.row_loss, self.y
        guess = loss.best_constant(y, self.weights)
        if guess is not None and self.offset is None:
            return guess
        guess = jnp.zeros(self.outputs, self.X.dtype) if guess is None else guess
        if self.offset is not None:
            guess -= self.weigh(self.offset).mean(axis=0)

        def at(b: Array) -> tuple[Array, Array]:
            z = self._constant(b)
            return self._mean(loss.value(z, y)), self.weigh(loss.derivative(z, y)).mean(axis=0)

        def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            b, steps, _ = carry
            value, grad = at(b)
            curvature = self.weigh(loss.curvature(self._constant(b), y)).mean(axis=0)
            step = -grad / jnp.where(curvature > 0, curvature, 1)

            def along(t: Array) -> tuple[Array, Array, Array]:
                trial, grad = at(b + t * step)
                return trial - value, jnp.sum(grad * step), trial

            t, _, lower, _ = search(along, jnp.sum(grad * step), 0 * value, 0.02, at_zero=value)
            return b + t * step, steps + 1, lower < value

        start = (guess, jnp.int32(0), jnp.array(True))
        return lax.while_loop(lambda c: c[2] & (c[1] < 100), improve, start)[0]


def _along_rows(per_row: Array, like: Array) -> Array:
    """One number for each row, shaped to broadcast against `like`."""
    return per_row.reshape(-1, *[1] * (like.ndim - 1))
