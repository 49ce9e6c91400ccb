"""Many linear models on one X, as one model with an output for each. They share every product."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr.problems.losses import Loss
from jaxvr.tree import pytree, static


@pytree
class Stacked(Loss):
    """The weighted sum of one loss over the outputs. `value` keeps the outputs apart.

    y has shape (n, 2, m), for m pairs of targets and weights, which the outputs take in turn.
    """

    loss: Loss
    count: int = static()

    convex = finite_everywhere = separate_outputs = True

    @property
    def quadratic(self) -> bool:  # type: ignore[override]
        return self.loss.quadratic

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.count,)

    def value(self, z: Array, y: Array) -> Array:
        return self._weighted(self.loss.value, z, y)

    def derivative(self, z: Array, y: Array) -> Array:
        return self._weighted(self.loss.derivative, z, y)

    def curvature(self, z: Array, y: Array) -> Array:
        return self._weighted(self.loss.curvature, z, y)

    def least_value(self, y: Array) -> Any:
        zeros = jnp.zeros((len(y), self.count), y.dtype)
        return self._weighted(lambda z, y: z + self.loss.least_value(y), zeros, y)

    def best_constant(self, y: Array, weights: Array | None) -> Array | None:
        both = y[:, 1] if weights is None else y[:, 1] * weights[:, None]
        constants = jax.vmap(self.loss.best_constant, 1)(y[:, 0], both)
        return None if constants is None else jnp.tile(constants, self.count // y.shape[2])

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return self.loss.saturate(z, self._spread(y)[0], dz)

    def _spread(self, y: Array) -> tuple[Array, Array]:
        repeats = 1, self.count // y.shape[2]
        return jnp.tile(y[:, 0], repeats), jnp.tile(y[:, 1], repeats)

    def _weighted(self, function: Callable[[Array, Array], Array], z: Array, y: Array) -> Array:
        targets, weights = self._spread(y)
        return jnp.where(weights > 0, weights * function(z, targets), 0)
