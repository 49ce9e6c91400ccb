"""The minimum of a quadratic model plus any penalty with a proximal step, by ADMM.

FISTA has one step size for all columns, and so crawls if their scales differ. Here each round
solves with the Hessian instead, and only the penalty's own curvature has to be guessed.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxvr import staging
from jaxvr.newton import vectors
from jaxvr.newton.objective import Hessian, Point
from jaxvr.newton.regularisers import Face, Proximal
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_ROUNDS = 24
_FACTORS = (1.0, 1.0, 30.0, 1.0, 1.0, 1000.0)  # A constraint that hardly binds needs a stiffer tie.


class _Round(NamedTuple):
    z: Array
    image: Array  # This is H·(z − w).
    subgradient: Array  # This is the penalty's, at z.
    stiffness: Array
    best: Array
    least_change: Array
    products: Array
    number: Array


def minimise(
    regulariser: Proximal,
    point: Point,
    hessian: Hessian,
    newton_step: Callable[[Face], tuple[Array, Array]],
    most_products: Array,
) -> tuple[Array, Array]:
    """The best point that was met, and the products taken."""
    w, grad, covered = point.w, point.grad, regulariser.covered(point.w)

    def iterate(old: _Round) -> _Round:
        stiffness = _stiffness(old.z, old.subgradient, covered, old.stiffness)
        tie = stiffness * xp.asarray(_FACTORS, w.dtype)[old.number % len(_FACTORS)]
        step, products = newton_step(_tied(grad, old, covered, tie))
        z, subgradient = regulariser.split(*_relaxed(old, step, tie))
        image = hessian.product(move := vectors.add(z, w, -1))
        change = vectors.model_change(move, grad, image).sum() + regulariser.rise(w, z)
        best = select(change < old.least_change, (z, change), (old.best, old.least_change))
        products += old.products + 1
        return _Round(z, image, subgradient, stiffness, *best, products, old.number + 1)

    zero, slope = xp.zeros((), w.dtype), regulariser.tangent(w, grad)[0]
    first = _Round(w, vectors.add(w, w, -1), slope, zero + 1, w, zero, zero, xp.int32(0))
    last = staging.while_loop(
        lambda now: (now.number < _ROUNDS) & (now.products < most_products), iterate, first
    )
    return last.best, last.products


@light
def _stiffness(z: Array, subgradient: Array, covered: Array, old: Array) -> Array:
    """A norm's curvature. Where the penalty is flat, the tie loosens."""
    ratio = xp.sqrt(dot(subgradient, subgradient) / dot(z, covered * z))
    return xp.where((ratio > 0) & xp.isfinite(ratio), ratio, xp.maximum(old / 100, 1e-30))


@light
def _tied(grad: Array, at: _Round, covered: Array, tie: Array) -> Face:
    return Face(grad + at.image + at.subgradient, xp.ones_like(covered), tie * covered)


@light
def _relaxed(at: _Round, step: Array, tie: Array) -> tuple[Array, Array]:
    return at.z + step + at.subgradient / tie, 1 / tie
