"""A linear model's loss and its slopes, from the rows' predictions alone. Nothing here reads X."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import hardware
from jaxvr.newton.linear_hessian import Predictions
from jaxvr.problems.base import WeightedRows
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.losses import Loss
from jaxvr.staging import OnDevice, stage
from jaxvr.tree import pytree

_MOST_STACKED = 2**14  # Of more rows, only about so many are read to set a scale.


@pytree
class Targets(WeightedRows, OnDevice):
    """A model without its X, so that what reads only the rows is compiled once for all widths."""

    loss: Loss
    y: Array
    weights: Array | None

    usable = None

    @staticmethod
    def of(model: LinearModel) -> "Targets":
        return Targets(model.row_loss, model.y, model.weights)

    @property
    def n(self) -> int:
        return len(self.y)

    def every(self, stride: int, *rows: Array) -> tuple:
        """Every so many of the targets, and the same of these arrays."""
        y, weights, *rows = jax.tree.map(lambda a: a[::stride], (self.y, self.weights, *rows))  # type: ignore[assignment]
        return Targets(self.loss, y, weights), *rows

    def means(self, *terms: Array) -> Array:
        """The weighted mean of each term. One sum over a stack is one kernel, and not dozens."""
        if self.n > _MOST_STACKED:
            return jnp.stack([self.mean(term) for term in terms])
        stacked = jnp.stack([self.weigh(term).reshape(self.n, -1) for term in terms])
        return stacked.reshape(len(terms), -1).sum(axis=1) / self.n


@functools.partial(stage, static_argnums=(4, 5))
def along(
    targets: Targets, near: Predictions, far: Array, t: Array, stride: int, with_loss: bool
) -> Array:
    """The change in the loss's slope at t, and the loss there if it is wanted."""
    targets, z, derivative, far = targets.every(stride, near.z, near.derivative, far)
    loss, y, dz = targets.loss, targets.y, far - z
    z += t * dz
    change = (loss.derivative(z, y) - derivative) * dz
    if not with_loss:
        return targets.mean(change)[None]
    return targets.means(_by_row(change), loss.value(z, y))


@stage
def evaluate(targets: Targets, near: Array, far: Array, t: Array) -> tuple:
    """The mean loss; the means of its magnitude, ℓ″ and ℓ′², which set scales; and the rows."""
    loss, z = targets.loss, _interpolate(near, far, t)
    values, derivative = hardware.in_even_shares(
        lambda z, y: (loss.value(z, y), loss.derivative(z, y)), z, targets.y
    )
    stride = stride_for(z)
    some, *parts = targets.every(stride, z, derivative, values)
    curvature = jnp.abs(loss.curvature(parts[0], some.y))
    terms = (
        _by_row(jnp.abs(parts[2])) + _by_row(jnp.abs(parts[1] * parts[0])),
        _by_row(curvature),
        _by_row(parts[1] ** 2),
    )
    if loss.separate_outputs:
        losses = targets.weigh(values).mean(axis=0)
        return losses.sum(), some.means(*terms), Predictions(z, derivative, None, losses)
    if stride > 1:
        return targets.mean(values), some.means(*terms), Predictions(z, derivative, None)
    means = some.means(*terms, values)
    return means[3], means, Predictions(z, derivative, None)


def stride_for(z: Array) -> int:
    """It is odd, since an even one would more often alias with folds."""
    return -(-min(z.size, 8 * len(z)) // _MOST_STACKED) | 1


@stage
def dual_point(targets: Targets, z: Array, dz: Array, inflation: Array | None) -> tuple:
    inflated = dz if inflation is None else (inflation * dz.T).T
    costs = _by_row(inflated * targets.loss.hessian_product(z, targets.y, dz))
    saturated = targets.loss.saturate(z, targets.y, inflated)
    # What has arrived at infinity lends no curvature, however much further the step would push it.
    saturated = jnp.where(targets.loss.curvature(z, targets.y) == 0, z, saturated)
    return targets.means(costs, _by_row(jnp.abs(saturated - z))), Predictions(saturated, None, None)


def _interpolate(near: Array, far: Array, t: Array) -> Array:
    return jnp.where(t == 1, far, near + t * (far - near))


def _by_row(terms: Array) -> Array:
    return terms if terms.ndim == 1 else terms.sum(axis=1)
