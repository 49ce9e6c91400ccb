"""Linear models: problems whose examples see the parameters only through z = Xw + b + offset."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, frames, tree
from jaxvr.matrices import Matrix, streamed
from jaxvr.matrices.shifted import Shifted
from jaxvr.problems.base import Problem, Table
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.linear_params import LinearParams, linear_params
from jaxvr.problems.losses import Loss
from jaxvr.problems.null_model import null_model
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch, take
from jaxvr.staging import OnDevice
from jaxvr.streams.reader import Piece
from jaxvr.tree import PyTree, Scalar, pytree, static


@pytree
class _Memory(OnDevice):
    z: Array
    derivative: Array


@pytree
class LinearModel(Problem):
    """An example's gradient is ℓ′(zᵢ, yᵢ)·xᵢ, so a snapshot keeps just z and ℓ′ for each row."""

    X: Matrix
    y: Array
    weights: Array | None
    offset: Array | None
    regulariser: Regulariser
    row_loss: Loss
    fit_intercept: bool = static()
    narrowed: bool = static()
    usable: Array | None = None
    total_weight: Array | None = None  # This is the sum of the weights as they were given.

    difference_cost, has_null_model = 1, True

    @property
    def n(self) -> int:
        return self.X.shape[0]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.row_loss.name

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of one row's prediction."""
        return self.row_loss.outputs

    @property
    def layout(self) -> str:
        return "dense" if self.X.is_dense else "streamed" if self.streams else "sparse"

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.regulariser.structure != "prox"

    @property
    def least_batch(self) -> int:  # type: ignore[override]
        return max(1, self.n * self.X.shape[1] // max(1, 2 * self.X.entries))

    def _summary(self) -> list[str]:
        n, *rest = super()._summary()
        classes = [f"{count} classes" for count in self.outputs]
        rest += ["intercept"] * self.fit_intercept
        return [n, f"d={self.X.shape[1]:,}", *classes, f"{self.layout} {self.X.dtype}", *rest]

    def as_params(self, params: Any, name: str) -> LinearParams:
        if isinstance(params, LinearParams):
            params = params.in_order_of("the problem", frames.columns_of(self))
        coef, intercept = params if isinstance(params, LinearParams) else (params, 0.0)
        coef, intercept = checks.as_array(name, coef), checks.as_array(name, intercept)
        if coef.shape != (shape := (self.X.shape[1], *self.outputs)):
            raise ValueError(f"{name} must have coefficients of shape {shape}, not {coef.shape}")
        xp, dtype = checks.namespace(intercept), self.X.dtype
        intercept = xp.broadcast_to(intercept if self.fit_intercept else 0, self.outputs)
        coef, intercept = checks.on_device(coef, dtype), checks.on_device(intercept, dtype)
        return linear_params(coef, intercept, self.outputs)

    def fitted(self, params: LinearParams) -> PyTree:
        return params if self.fit_intercept else params.coef

    def null_params(self) -> LinearParams:
        return null_model(self, None).params

    def snapshot(self, params: LinearParams) -> Evaluation:
        z, penalty = self.predictions(params), self.regulariser.value(params)
        loss, magnitude, derivative = self.evaluate_rows(z)
        grad = tree.add(self.pull_back(derivative), self.regulariser.l2_product(params))
        memory = _Memory(z, derivative)
        return Evaluation(params, loss + penalty, grad, magnitude + jnp.abs(penalty), memory)

    def recall(self, snapshot: Evaluation, batches: Batch) -> Batch:
        # Under `vmap`, looking these up in each step would miss the cache once for every lane.
        return batches._replace(recalled=take(snapshot.memory.derivative, batches.rows))

    @property
    def table(self) -> Table:
        return Table(
            first=lambda snapshot: (snapshot.memory.derivative, 0),
            entries=lambda params, rows: self.subset(Batch(rows))._derivative(params),
            gradient=lambda entries, batch: self.subset(batch).pull_back(entries),
        )

    def hessian_product(self, snapshot: Evaluation, v: LinearParams) -> LinearParams:
        change = self.row_loss.hessian_product(snapshot.memory.z, self.y, self.push_forward(v))
        return tree.add(self.pull_back(change), self.regulariser.l2_product(v))

    def example_smoothness(self, snapshot: Evaluation, key: Array) -> tuple[Array, Scalar]:
        curvature = jnp.abs(self.row_loss.curvature(snapshot.memory.z, self.y))
        if self.outputs:  # By Gershgorin, as a row of diag(p) − ppᵀ adds up to twice its diagonal.
            curvature = 2 * curvature.max(axis=1)
        squares = self.drop_unweighted(self.X.row_squares()) + self.fit_intercept
        return self.weigh(curvature * squares), 0

    def row_losses(self, params: LinearParams) -> Array:
        return self.row_loss.value(self.predictions(params), self.y)

    def evaluate_rows(self, z: Array) -> tuple[Array, Array, Array]:
        """The mean loss, the magnitude of its terms, and each row's derivative."""
        losses, derivative = self.row_loss.value(z, self.y), self.row_loss.derivative(z, self.y)
        loss, least = self.mean(losses), self.row_loss.least_value(self.y)
        size = loss if jnp.ndim(least) == 0 and least >= 0 else self.mean(jnp.abs(losses))
        return loss, size + self.mean(jnp.abs(derivative * z)), derivative

    def predictions(self, params: LinearParams) -> Array:
        return self.with_offset(self.push_forward(params))

    def with_offset(self, z: Array) -> Array:
        return z if self.offset is None else z + self.offset

    def push_forward(self, v: LinearParams) -> Array:
        """The change in predictions for a change v in the parameters."""
        z = self.X.matvec(v.coef)
        return self.drop_unweighted(z + v.intercept[None] if self.fit_intercept else z)

    def pull_back(self, derivative: Array) -> LinearParams:
        """The weighted mean of derivativeᵢ·xᵢ."""
        a = self.weigh(derivative)
        intercept = a.sum(axis=0) if self.fit_intercept else jnp.zeros(self.outputs, a.dtype)
        return linear_params(self.X.rmatvec(a) / self.n, intercept / self.n, self.outputs)

    def subset(self, batch: Batch) -> "LinearModel":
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

    def part(self, piece: Piece, weights: Any) -> "LinearModel":
        X = streamed.as_matrix(piece)
        X = X if self.X.origin is None else Shifted(X, self.X.origin)
        y, offset = jax.tree.map(lambda a: np.asarray(a)[piece.rows], (self.y, self.offset))
        return tree.replace(self, X=X, y=y, offset=offset, weights=weights, usable=None)

    def _derivative(self, params: LinearParams) -> Array:
        return self.row_loss.derivative(self.predictions(params), self.y)

    def _mean_loss(self, params: LinearParams) -> Array:
        return self.mean(self.row_losses(params))

    def _loss_grad(self, params: LinearParams, batch: Batch | None) -> LinearParams:
        model = self if batch is None else self.subset(batch)
        return model.pull_back(model._derivative(params))

    def _grad_difference(
        self, snapshot: Evaluation, params: LinearParams, batch: Batch
    ) -> LinearParams:
        model, old = self.subset(batch), batch.recalled
        old = take(snapshot.memory.derivative, batch.rows) if old is None else old
        return model.pull_back(model._derivative(params) - old)
