"""The Hessian of a linear model, Xᵀ·diag(ℓ″)·X + l2, for the centred columns."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvr import staging, tree
from jaxvr.newton import lapack
from jaxvr.newton.objective import Hessian
from jaxvr.newton.vectors import add, of_means, with_l2
from jaxvr.problems.linear import LinearModel
from jaxvr.products import column_products
from jaxvr.sampling import Batch, take
from jaxvr.staging import OnDevice, light, stage, xp
from jaxvr.tree import pytree, static

_IN_CACHE = 2**19  # A Gram matrix is multiplied out in parts of about so many entries,
_GRAM_ROWS = 2048  # and of at least so many rows.
_LARGE_GRAM = 2**27  # So many multiplications are worth a few programs of their own.
_LEAST_CURVATURE = 1e-12  # In a diagonal, a row counts for at least this share of the mean.
_KERNEL_BLOCK = 2048  # So many columns are scaled at a time, so that X is not copied.


@pytree
class Predictions(OnDevice):
    """What a point remembers of the rows."""

    z: Array
    derivative: Any
    error: Any  # This is the rounding in z, as a multiple of that in predicting afresh.
    losses: Any = None  # This is each output's mean loss, if they are separate.


@pytree
class Design(OnDevice):
    """The matrix [1, X − centre], or X alone if there is no intercept. It is never formed."""

    model: LinearModel
    centre: Array | None
    padding: Array | None  # This is 1 for each column that is only there to round the shape up.

    def matvec(self, vectors: Array) -> Array:
        """Shape (n, k), from k vectors."""
        X, coef = self.model.X, vectors[:, self.centre is not None :]
        z = X.matvec(coef[0])[:, None] if len(coef) == 1 else X.matvec(coef.T)
        if self.centre is not None:
            z += (vectors[:, 0] - (coef * self.centre[None]).sum(axis=1))[None]
        return self.model.drop_unweighted(z)

    def rmatvec(self, rows: Array) -> Array:
        """k vectors, from shape (n, k)."""
        X = self.model.X
        coef = X.rmatvec(rows[:, 0])[None] if rows.shape[1] == 1 else X.rmatvec(rows).T
        if self.centre is None:
            return coef
        sums = rows.sum(axis=0)[:, None]
        return jnp.concatenate([sums, coef - sums * self.centre[None]], axis=1)

    @stage
    def forward(self, v: Array) -> Array:
        """The change in the predictions for a step v."""
        return self.matvec(v).reshape(-1, *self.model.outputs)

    @stage
    def backward(self, derivative: Array) -> Array:
        """The gradient, from each row's derivative."""
        model = self.model
        return self.balanced(self.rmatvec(model.weigh(derivative).reshape(model.n, -1)) / model.n)

    def balanced(self, grad: Any) -> Array:
        """Only rounding keeps softmax gradients from adding up to 0, and no step can cure it."""
        if not self.model.row_loss.shift_invariant:
            return grad
        sizes = xp.abs(grad).sum(axis=0, keepdims=True)
        return grad - xp.abs(grad) * xp.where(sizes > 0, grad.sum(0, keepdims=True) / sizes, 0)

    def to_dense(self) -> Array:
        X = self.model.X.to_dense()
        if self.centre is not None:
            X = jnp.concatenate([jnp.ones((len(X), 1), X.dtype), X - self.centre[None]], axis=1)
        return self.model.drop_unweighted(X)

    @stage
    def column_squares(self, weights: Array) -> Array:
        """Shape (1, dim), for the mean of the rows of `weights`."""
        weights = weights.mean(axis=0)
        # Otherwise a column whose rows are all far from the boundary would take endless steps.
        weights += _LEAST_CURVATURE * weights.mean() * self.model.row_weights(weights.dtype)
        squares = self.model.X.column_squares(weights, self.centre)
        return (squares if self.centre is None else jnp.append(weights.sum(), squares))[None]

    def subset(self, batch: Batch) -> "Design":
        return tree.replace(self, model=self.model.subset(batch))


@pytree
class LinearHessian(Hessian):
    design: Design
    rows: Predictions
    l2: Array
    centres_outputs: bool = static()  # Only l2 curves along a shift of all outputs at once.

    pass_cost = 0.0  # Products with the stored curvatures evaluate no gradient.

    @property
    def weights(self) -> Array | None:
        return self.design.model.weights

    def product(self, v: Array) -> Array:
        model = self.design.model
        change = _curved(model.row_loss, self.rows.z, model.y, self.design.forward(v))
        return add(self.design.backward(change), v, self.l2)

    def secant(self, moved: Array, batch: Batch) -> Array:
        design = self.design.subset(batch)
        z = take(self.rows.z, batch.rows) + design.forward(moved)
        derivative = design.model.row_loss.derivative(z, design.model.y)
        return (
            design.backward(derivative - take(self.rows.derivative, batch.rows)) + self.l2 * moved
        )

    @stage
    def curvatures(self) -> Array:
        model = self.design.model
        curvature = jnp.abs(model.row_loss.curvature(self.rows.z, model.y))
        if model.outputs:  # Otherwise rounding sends a class that no row can be in to infinity.
            least = jnp.finfo(curvature.dtype).eps ** 0.8
            curvature = jnp.maximum(curvature, least * curvature.max(axis=1, keepdims=True))
        return model.weigh(curvature).reshape(model.n, -1).T / model.n

    def diagonal(self, guess: Any, key: Any) -> tuple[Array, int]:
        return self.filled(self.design.column_squares(self.curvatures()), complete=True)[0], 0

    def own_diagonal(self) -> Array:
        """The diagonal of the whole Hessian, averaged over the outputs."""
        return with_l2(self.diagonal(None, None)[0], self.l2)

    def gram(self, curvatures: Array, batch: Batch | None, dtype: Any) -> Array:
        design, n = self.design, len(curvatures)
        if design.model.streams and batch is not None and len(batch.rows) < n:
            # The sample stays in memory.
            curvatures = take(curvatures, batch.rows) * batch.shares(n)
            design, batch = design.subset(Batch(batch.rows)), None
        size, dim = len(curvatures if batch is None else batch.rows), self.l2.shape[1]
        count = max(1, size // max(_GRAM_ROWS, _IN_CACHE // dim))
        rows, roots, total = _in_parts(curvatures, batch, count, dtype != curvatures.dtype)
        part = functools.partial(_scaled_rows, design, rows, roots, dtype=dtype)
        products = lapack.sum_of_products(part, count)
        return products if total is None else _scaled_up(products, total)

    def is_large(self, batch: Batch | None) -> bool:
        model, dim = self.design.model, self.l2.shape[1]
        size = model.n if batch is None else batch.rows.shape[-1]
        return dim >= 100 and size * dim**2 >= _LARGE_GRAM and not model.streams

    def whole(self, observed: bool) -> Array:
        model, loss = self.design.model, self.design.model.row_loss
        curvature = loss.curvature if observed else loss.information  # type: ignore[attr-defined]
        weights, rows = (
            model.weigh(curvature(self.rows.z, model.y)) / model.n,
            Batch(jnp.arange(model.n)),
        )
        positive = self.gram(jnp.maximum(weights, 0), rows, weights.dtype)
        if loss.convex:
            return positive
        return positive - self.gram(jnp.maximum(-weights, 0), rows, weights.dtype)

    def times(self, curvatures: Array, vectors: Array) -> Array:
        return self.design.rmatvec(curvatures[:, None] * self.design.matvec(vectors))

    def row_forms(self, vectors: Array) -> Array:
        return (self.design.matvec(vectors) ** 2).mean(axis=1)

    def filled(self, diagonal: Array, complete: bool) -> tuple[Array, Array]:
        design = self.design
        centre, padding = staging.fetch((design.centre, design.padding))
        known = centre, padding, self.l2, design.model.n
        diagonal, missing, is_needed = _missing(diagonal, *known, complete)

        def typical() -> Array:
            evenly = _mean_curvature(design.model, self.curvatures())
            squares = design.column_squares(evenly)
            return _fill(diagonal, missing, _missing(squares, *known, True)[0], evenly)

        return staging.cond(is_needed, typical, diagonal), is_needed

    def around(self, solve: Callable[[Array], Array], v: Array, diagonal: Array) -> Array:
        if not self.centres_outputs:
            return solve(v)
        shift, l2 = v.mean(axis=0, keepdims=True), self.l2
        steps, floor = solve(v - shift), 100 * np.finfo(v.dtype).eps * diagonal.mean(axis=0)
        shift = xp.where(l2 > 0, shift / (l2 + floor[None]), 0)
        return steps - steps.mean(axis=0, keepdims=True) + shift

    def submatrix(self, chosen: Array) -> Array:
        """The loss's exact Hessian in the chosen coordinates of all the outputs, end to end."""
        design, model = self.design, self.design.model
        X, first = model.X.to_dense(), int(design.centre is not None)
        output, column = jnp.divmod(chosen, first + X.shape[1])
        rows = jnp.take(X, column - first, axis=1, mode="clip")
        if design.centre is not None:
            centre = jnp.take(design.centre, column - 1, mode="clip")
            rows = jnp.where(column[None] > 0, rows - centre[None], 1)
        rows = model.drop_unweighted(rows)
        if not model.outputs:
            return _sum_of_squares(rows, self.curvatures()[0])
        within = column_products(rows * jnp.sqrt(self.curvatures()).T[:, output])
        coupled = rows * model.row_loss.coupling(self.rows.z, model.y)[:, output]
        across = _sum_of_squares(coupled, model.row_weights(X.dtype) / model.n)
        return jnp.where(output[:, None] == output[None], within, -across)

    def kernel(self, ridge: Array) -> Array:
        """The n × n products of the rows, with each column's terms divided by its `ridge`."""
        count = -(-self.design.model.X.shape[1] // _KERNEL_BLOCK)
        part = functools.partial(_scaled_columns, self.design, ridge, count=count)
        products = lapack.sum_of_products(part, count, of_rows=True)
        return products if self.design.centre is None else products + 1 / ridge[0, 0]


@functools.partial(light, static_argnums=(2, 3))
def _in_parts(curvatures: Array, batch: Batch | None, count: int, narrowed: bool) -> tuple:
    """The rows in equal parts, the roots of their weights, and any factor that those leave out."""
    rows = xp.arange(len(curvatures), dtype=xp.int32) if batch is None else batch.rows
    weights = curvatures if batch is None else curvatures[rows] * batch.shares(len(curvatures))
    # float32 has little range.
    total = xp.maximum(weights.sum(), np.finfo(weights.dtype).tiny) if narrowed else None
    roots = xp.sqrt(weights if total is None else weights / total)
    roots = xp.pad(roots, (0, -len(rows) % count)).reshape(count, -1)
    if batch is None and count == 1:
        return None, roots, total
    return xp.pad(rows, (0, -len(rows) % count), "edge").reshape(count, -1), roots, total


@functools.partial(stage, static_argnames="dtype")
def _scaled_rows(design: Design, rows: Any, roots: Array, k: Any, dtype: Any) -> Array:
    part = design if rows is None else design.subset(Batch(take(rows, k)))
    return (take(roots, k)[:, None] * part.to_dense()).astype(dtype)


@light
def _scaled_up(products: Array, total: Array) -> Array:
    return products.astype(total.dtype) * total


@functools.partial(stage, static_argnames="count")
def _scaled_columns(design: Design, ridge: Array, k: Any, count: int) -> Array:
    X = design.model.X.to_dense()
    d = X.shape[1]
    width = -(-d // count)
    first = jnp.minimum(k * width, d - width)  # The last block overlaps the one before.
    centre = jnp.zeros(d, X.dtype) if design.centre is None else design.centre
    block, mean, factor = (
        lax.dynamic_slice_in_dim(a, first, width, -1) for a in (X, centre, 1 / ridge[0, -d:])
    )
    factor = jnp.where(first + jnp.arange(width) >= k * width, factor, 0)
    return design.model.drop_unweighted((block - mean[None]) * jnp.sqrt(factor)[None])


@stage
def _curved(loss: Any, z: Array, y: Array, dz: Array) -> Array:
    return loss.hessian_product(z, y, dz)


@light
def _missing(
    diagonal: Array, centre: Any, padding: Any, l2: Array, n: int, complete: bool
) -> tuple:
    """The diagonal, at least what rounding leaves; where neither it nor l2 curves; if anywhere."""
    limits = np.finfo(diagonal.dtype)
    diagonal = diagonal if padding is None else diagonal + padding[None]
    # A constant column keeps the error in its mean, to which every row adds in the same direction.
    of_mean, eps = of_means(diagonal[:, :1], centre), float(limits.eps)
    error = xp.clip((n * eps / 4) ** 2, eps**1.5, 100 * eps).astype(diagonal.dtype)
    missing = diagonal < xp.maximum(error * of_mean, float(limits.tiny) ** 0.8)
    is_covered = (l2 > 0).all(axis=0, keepdims=True) & complete
    diagonal = xp.where(missing, 100 * limits.eps * of_mean + 0 * diagonal, diagonal)
    return diagonal, missing & ~is_covered, (missing & ~is_covered).any()


@stage
def _mean_curvature(model: LinearModel, curvatures: Array) -> Array:
    """Curvatures of the same total, shared out by weight alone."""
    total = jnp.where(curvatures.any(), curvatures.sum() / len(curvatures), 1)
    return jnp.broadcast_to(total / model.n * model.row_weights(total.dtype), curvatures.shape)


@light
def _fill(diagonal: Array, missing: Array, typical: Array, evenly: Array) -> Array:
    """As if all rows had the mean curvature."""
    return xp.where(missing, xp.where(typical > 0, typical, evenly[0].sum()), diagonal)


def _sum_of_squares(rows: Array, weights: Array) -> Array:
    """Σᵢ weightᵢ·xᵢxᵢᵀ."""
    return column_products(jnp.sqrt(weights)[:, None] * rows)
