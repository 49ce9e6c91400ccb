"""Losses for counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.scipy.special import xlog1py, xlogy

from jaxvr.problems.losses.base import ESCAPING, FAR, Likelihood, Loss, softplus, weighted_mean
from jaxvr.tree import pytree


class _Counts(Likelihood):
    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple[Loss, Any]:
        return self._non_negative(y, counts, intercept, "counts")


@pytree
class Poisson(_Counts):
    """exp(z) − yz."""

    name = "poisson"

    def least_value(self, y: Array) -> Array:
        return y - xlogy(y, y)

    def value(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z

    def derivative(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(weighted_mean(y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.where((y == 0) & (dz < -ESCAPING), z - FAR, z)

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        return -weights * scipy.special.gammaln(y + 1)


@pytree
class SoftplusPoisson(_Counts):
    """μ − y·log μ, for the rate μ = log(1 + exp(z))."""

    name = "poisson"

    def least_value(self, y: Array) -> Array:
        return y - xlogy(y, y)

    def value(self, z: Array, y: Array) -> Array:
        # Far to the left μ underflows, and log μ = z − exp(z)/2 to the last digit.
        left, right = jnp.minimum(z, -18), jnp.where(z < -18, 0, z)
        log_rate = jnp.where(z < -18, z - jnp.exp(left) / 2, jnp.log(jax.nn.softplus(right)))
        return jax.nn.softplus(z) - y * log_rate

    normaliser = Poisson.normaliser

    def information(self, z: Array, y: Array) -> Array:
        return self.curvature(z, jax.nn.softplus(z))

    def curvature(self, z: Array, y: Array) -> Array:
        return jnp.maximum(super().curvature(z, y), 0)  # convex, but the two terms cancel

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        rate = weighted_mean(y, weights)
        return rate + jnp.log(-jnp.expm1(-rate))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.where((y == 0) & (jax.nn.sigmoid(-z) * dz < -ESCAPING), z - FAR, z)


@pytree
class NegativeBinomial(_Counts):
    """log(1 + αμ)/α + y·log(1 + 1/(αμ)), for the mean μ = exp(z) and the variance μ + αμ²."""

    alpha: Any

    name = "negative_binomial"

    def value(self, z: Array, y: Array) -> Array:
        odds = self._log_odds(z)
        return softplus(odds) / self.alpha + y * softplus(-odds)

    def derivative(self, z: Array, y: Array) -> Array:
        odds = self._log_odds(z)
        return jax.nn.sigmoid(odds) / self.alpha - y * jax.nn.sigmoid(-odds)

    def curvature(self, z: Array, y: Array) -> Array:
        tail = jnp.exp(-jnp.abs(self._log_odds(z)))
        return (1 / self.alpha + y) * tail / (1 + tail) ** 2

    def information(self, z: Array, y: Array) -> Array:
        return jax.nn.sigmoid(self._log_odds(z)) / self.alpha

    def least_value(self, y: Array) -> Array:
        return jnp.log1p(self.alpha * y) / self.alpha + xlog1py(y, 1 / (self.alpha * y))

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(weighted_mean(y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        falls = jax.nn.sigmoid(-self._log_odds(z)) * dz < -ESCAPING
        return jnp.where((y == 0) & falls, z - FAR, z)

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        size = 1 / float(self.alpha)
        return -weights * (np.log(y + size) + scipy.special.betaln(size, y + 1))

    def _log_odds(self, z: Array) -> Array:
        return z + jnp.log(self.alpha)
