"""Any finite sum in flat coordinates, whose Hessian is known through its products with vectors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvr import sampling, staging, tree
from jaxvr.newton import blurring, line_search, regularisers
from jaxvr.newton.coordinates import PytreeCoordinates
from jaxvr.newton.line_search import FLATTENED, Line
from jaxvr.newton.objective import Hessian, Move, Objective, Point, Rules
from jaxvr.newton.plan import Shape
from jaxvr.newton.vectors import dot, squared_norm
from jaxvr.problems.finite_sum import FiniteSum
from jaxvr.problems.losses import ESCAPING
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch, take
from jaxvr.staging import OnDevice, light, select, stage, xp
from jaxvr.tree import PyTree, pytree

_COLUMNS_AT_ONCE = 128
_PROBES, _EQUILIBRATIONS = 4, 4
_FAR = 30  # So many Newton steps down an exponential tail leave next to nothing of a loss.


@pytree
class Counted(OnDevice):
    """What a point remembers of the rows: 1 for each, or 0 for one that is left out."""

    factors: Array


@pytree
class FlatSum(OnDevice):
    """The losses as functions of a flat vector."""

    problem: FiniteSum
    coordinates: PytreeCoordinates

    def losses(self, w: Array, rows: Array) -> Array:
        return self.problem.losses(self.coordinates.unstack(w), rows)

    def total(self, w: Array, rows: Array, weights: Array) -> tuple[Array, Array]:
        return self.problem.total(self.coordinates.unstack(w), rows, weights)

    def grad(self, w: Array, rows: Array, weights: Array) -> Array:
        return jax.grad(self.total, has_aux=True)(w, rows, weights)[0]


@pytree
class GeneralHessian(Hessian):
    terms: FlatSum
    w: Array
    rows: Counted
    l2: Array

    pass_cost = 1.0

    @property
    def weights(self) -> Array | None:
        return self.terms.problem.weights

    @stage
    def product(self, v: Array) -> Array:
        return self.times(self.rows.factors, v) + self.l2 * v

    def secant(self, moved: Array, batch: Batch) -> Array:
        weights = self.terms.problem.batch_weights(batch, moved.dtype)
        new, old = (self.terms.grad(w, batch.rows, weights) for w in (self.w + moved, self.w))
        return new - old + self.l2 * moved

    def curvatures(self) -> Array:
        return self.terms.problem.row_weights(self.w.dtype)[None] / self.terms.problem.n

    @stage
    def diagonal(self, guess: Array, key: Array) -> tuple[Array, Array]:
        # Scale until the rows have equal norms, which probes estimate without the cancellation
        # that swamps a direct estimate of the diagonal.
        signs = sampling.signs(key, (_PROBES, guess.shape[1]), guess.dtype)

        def equilibrate(_: int, guess: Array) -> Array:
            unit = lax.rsqrt(guess)
            squares = self.times(self.rows.factors, unit * signs) ** 2
            return _filled(jnp.sqrt(squares.mean(axis=0, keepdims=True)) / unit)[0]

        diagonal = lax.fori_loop(0, _EQUILIBRATIONS, equilibrate, _filled(guess)[0])
        return diagonal, jnp.asarray(_EQUILIBRATIONS * _PROBES, guess.dtype)

    def gram(self, curvatures: Array, batch: Batch | None, dtype: Any) -> Array:
        dim = self.w.shape[1]
        groups = -(-dim // _COLUMNS_AT_ONCE)

        def columns(basis: Array) -> Array:
            if batch is None:
                return self.times(curvatures, basis)
            weights = self.terms.problem.batch_weights(batch, basis.dtype)
            return self._times(basis, batch.rows, weights)

        bases = jnp.eye(groups * -(-dim // groups), dim, dtype=self.w.dtype).reshape(
            groups, -1, dim
        )
        return staging.each(columns, bases).reshape(-1, dim)[:dim]

    def times(self, curvatures: Array, vectors: Array) -> Array:
        def add(rows: Array, weights: Array) -> Array:
            return self._times(vectors, rows, weights * take(self.rows.factors, rows))

        return self._over_chunks(add, None, len(vectors))[0]

    def row_forms(self, vectors: Array) -> Array:
        unstack = self.terms.coordinates.unstack
        return self.terms.problem.row_forms(unstack(self.w), jax.vmap(unstack)(vectors[:, None]))

    def filled(self, diagonal: Array, complete: bool) -> tuple[Array, Array]:
        return _filled(diagonal)

    def _times(self, vectors: Array, rows: Array, weights: Array) -> Array:
        def product(v: Array) -> Array:
            return jax.jvp(lambda w: self.terms.grad(w, rows, weights), (self.w,), (v[None],))[1][0]

        return product(vectors[0])[None] if len(vectors) == 1 else jax.vmap(product)(vectors)

    def _over_chunks(self, add: Callable | None, each: Callable | None, width: int) -> tuple:
        return self.terms.problem.over_chunks(add, self.w, each, width)


@pytree
class GeneralObjective(Objective):
    coordinates: PytreeCoordinates
    terms: FlatSum
    everything: Counted

    difference_cost = 2

    @staticmethod
    def of(problem: FiniteSum, params: PyTree) -> "GeneralObjective":
        params = problem.null_params() if params is None else params
        coordinates, n = PytreeCoordinates.of(params), problem.n
        dim, dtype = coordinates.shape[1], coordinates.dtype
        bare = tree.replace(problem, regulariser=Regulariser(None), narrowed=False)
        dtypes = (jnp.promote_types(leaf.dtype, "f4") for leaf in coordinates.leaves)
        return GeneralObjective(
            coordinates,
            regularisers.flatten(staging.fetch(problem.regulariser), coordinates),
            baseline=None,
            shape=Shape(
                n, dim, 1, problem.entries + dim, "general", streamed=bool(problem.streams)
            ),
            sizes=(n, dim),
            eps=max(float(np.finfo(dtype).eps) for dtype in dtypes),
            terms=FlatSum(bare, coordinates),
            everything=Counted(staging.place(xp.ones(n, dtype))),
        )

    @property
    def n(self) -> int:
        return self.terms.problem.n

    def evaluate(self, w: Array, rows: Counted | None = None) -> Point:
        w = self.coordinates.from_params(self.coordinates.to_params(w))  # Some may be narrower.
        loss, grad, magnitude = _evaluate(self.terms, w, rows)
        point = Point(w, loss, grad, magnitude, 2 * magnitude, 0 * loss, rows or self.everything)
        return point.penalised(self.regulariser)

    def search(self, point: Point, line: Line, rules: Rules) -> Move:
        limit, margin, roughly = rules

        def along(t: Array) -> tuple[Array, Array, Point]:
            trial = self.evaluate(line.at(t))
            return trial.value - point.value, dot(trial.grad, line.direction) + line.chord, trial

        accuracy = 0.3 if limit is None else 0.6
        t, best, found, trials = line_search.search(
            along, line.slope, margin, accuracy, limit, at_zero=point
        )
        # A slope that promised far more than it gave has long since flattened.
        gain = point.value - found.value
        shorter = FLATTENED * gain / -line.slope
        is_beyond = (gain > margin) & (t > 100 * shorter)
        found, t, best, trials = staging.cond(
            is_beyond,
            lambda: (along(shorter)[2], shorter, shorter, trials + 1),
            (found, t, best, trials),
        )
        return Move(found, best, -t * line.slope / 2, trials, roughly)

    def margin(self, point: Point, diagonal: Array) -> Array:
        # Rounding the predictions moves f by up to eps times this, by Cauchy and Schwarz.
        terms = xp.sqrt(squared_norm(point.w, diagonal) * point.dispersion)
        return xp.fmax(point.margin, self.eps * terms)

    def hessian(self, point: Point) -> GeneralHessian:
        return GeneralHessian(self.terms, point.w, point.rows, self.regulariser.l2)

    def sample(self, point: Point, batch: Batch) -> GeneralHessian:
        return tree.replace(_sample(self.hessian(point), batch), l2=self.regulariser.l2)

    def current_diagonal(self, hessian: GeneralHessian, diagonal: Array) -> tuple[Array, Array]:
        # As classes separate, the whole Hessian fades. One product shows by how much.
        def faded() -> Array:
            probe = _probe(diagonal, hessian.l2, self.eps)
            return _faded(diagonal, hessian.l2, probe, hessian.product(probe))

        matters = self.has_weak_l2(diagonal)
        return staging.cond(matters, faded, diagonal), matters

    def dual_point(self, hessian: GeneralHessian, step: Array, inflation: Any) -> tuple:
        return _dual_point(hessian, step, inflation)

    def scores(self, point: Point, rows: Array) -> Array:
        weights = take(self.terms.problem.row_weights(point.w.dtype), rows) / self.n
        return jax.vmap(self.terms.grad, (None, 0, 0))(point.w, rows[:, None], weights[:, None])[
            :, 0
        ]

    def is_blurred(self, point: Point, diagonal: Array) -> Array:
        return blurring.in_data(self.terms.problem, point.w)


@stage
def _evaluate(terms: FlatSum, w: Array, counted: Counted | None) -> tuple[Array, Array, Array]:
    def add(rows: Array, weights: Array) -> tuple:
        weights = weights if counted is None else weights * take(counted.factors, rows)
        return jax.value_and_grad(terms.total, has_aux=True)(w, rows, weights)

    (loss, magnitude), grad = terms.problem.over_chunks(add, w)[0]
    return loss, grad, magnitude


@stage
def _sample(hessian: GeneralHessian, batch: Batch) -> GeneralHessian:
    problem, dtype = hessian.terms.problem, hessian.w.dtype
    data = problem.examples(batch.rows)
    weights = len(batch.rows) * problem.batch_weights(batch, dtype)
    terms = tree.replace(hessian.terms, problem=tree.replace(problem, data=data, weights=weights))
    return tree.replace(hessian, terms=terms, rows=Counted(jnp.ones_like(weights)))


@stage
def _dual_point(hessian: GeneralHessian, step: Array, inflation: Array | None) -> tuple:
    terms, w, factors = hessian.terms, hessian.w, hessian.rows.factors

    def each(rows: Array) -> Array:
        near = terms.problem.derivatives(
            terms.coordinates.unstack(w), rows, terms.coordinates.unstack(step)
        )
        return jnp.stack([*near, terms.losses(w + _FAR * step, rows)], 1)

    loss, slope, curvature, far = hessian._over_chunks(None, each, 1)[1].T
    curvature *= 1 if inflation is None else inflation
    shares = factors * hessian.curvatures()[0]
    # Such an example's slope would change sign, yet its loss only fades away.
    escapes = (slope < 0) & (curvature > -ESCAPING * slope) & (jnp.abs(far) <= 1e-3 * loss)
    cost, counted = dot(shares, jnp.abs(curvature)), Counted(jnp.where(escapes, 0, factors))
    return cost, counted, (escapes & (shares > 0)).any(), jnp.ones_like(cost) + 1


@light
def _probe(diagonal: Array, l2: Array, eps: float) -> Array:
    """Random amounts of the coordinates that have no l2 to speak of."""
    amounts = sampling.noise(xp.zeros(2, xp.uint32), diagonal.shape, 5) - 0.5
    return xp.where(l2 < eps * diagonal, amounts / xp.sqrt(diagonal), 0)


@light
def _faded(diagonal: Array, l2: Array, probe: Array, image: Array) -> Array:
    """The diagonal, with the loss's part shrunk until it is no stiffer than the probe found H."""
    squares = squared_norm(xp.where(probe == 0, 0, image), 1 / diagonal)
    share = xp.sqrt(squares / squared_norm(probe, diagonal))
    return select((share > 0) & (share < 1), l2 + share * xp.abs(diagonal - l2), diagonal)


@light
def _filled(diagonal: Array) -> tuple[Array, Array]:
    # Too small a value gives the rows that were missed a high leverage, so they are drawn next.
    seen = diagonal > np.finfo(diagonal.dtype).tiny ** 0.8
    least = xp.where(seen, diagonal, xp.inf).min()
    return xp.where(seen, diagonal, xp.where(seen.any(), least / 100, 1)), ~seen.all()
