"""Losses for real numbers and for positive amounts, each of which has a dispersion."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from jaxvr import checks
from jaxvr.problems.losses.base import ESCAPING, FAR, Likelihood, Loss, weighted_mean
from jaxvr.tree import pytree, static


@pytree
class Squared(Likelihood):
    """½(z − y)²."""

    name, quadratic, has_dispersion = "least_squares", True, True

    def value(self, z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    def derivative(self, z: Array, y: Array) -> Array:
        return z - y

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return z

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return weighted_mean(y, weights)

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        return -np.log(2 * np.pi * dispersion / weights) / 2


@pytree
class Gamma(Likelihood):
    """y/μ + log μ, for the mean μ = exp(z)."""

    name, has_dispersion = "gamma", True

    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple[Loss, Any]:
        rule = "be positive (jaxvr.tweedie allows zeros)"
        return self, checks.require_rows("y", y, (y > 0) | ~counts, rule)

    def value(self, z: Array, y: Array) -> Array:
        return y * jnp.exp(-z) + z

    def derivative(self, z: Array, y: Array) -> Array:
        return 1 - y * jnp.exp(-z)

    def information(self, z: Array, y: Array) -> Array:
        return jnp.ones_like(z)

    def least_value(self, y: Array) -> Array:
        return 1 + jnp.log(y)

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(weighted_mean(y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return z

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        shape = weights / dispersion
        return shape * np.log(shape * y) - scipy.special.gammaln(shape) - np.log(y)


@pytree
class Tweedie(Likelihood):
    """y·μ^(1 − p)/(p − 1) + μ^(2 − p)/(2 − p), for the mean μ = exp(z) and a power 1 < p < 2."""

    power: float = static()

    name, has_dispersion = "tweedie", True

    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple[Loss, Any]:
        return self._non_negative(y, counts, intercept, "amounts")

    def value(self, z: Array, y: Array) -> Array:
        falling, rising = self._terms(z, y)
        return falling / (self.power - 1) + rising / (2 - self.power)

    def derivative(self, z: Array, y: Array) -> Array:
        falling, rising = self._terms(z, y)
        return rising - falling

    def information(self, z: Array, y: Array) -> Array:
        return self._terms(z, y)[1]

    def least_value(self, y: Array) -> Array:
        return y ** (2 - self.power) / ((self.power - 1) * (2 - self.power))

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(weighted_mean(y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        rate = 2 - self.power
        return jnp.where((y == 0) & (rate * dz < -ESCAPING), z - FAR / rate, z)

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        """Dunn and Smyth's (2005) series, which is Wright's generalised Bessel function."""
        p, scale, positive = self.power, dispersion / weights, np.where(y > 0, y, 1)
        shape = (2 - p) / (p - 1)
        x = (positive / ((p - 1) * scale)) ** shape / ((2 - p) * scale)
        return np.where(y > 0, scipy.special.log_wright_bessel(shape, 0, x) - np.log(positive), 0)

    def _terms(self, z: Array, y: Array) -> tuple[Array, Array]:
        # Where y is 0, z may go to minus infinity, and 0 × ∞ is NaN.
        exponent = jnp.where(y > 0, (1 - self.power) * z, jnp.minimum((1 - self.power) * z, 50))
        return y * jnp.exp(exponent), jnp.exp((2 - self.power) * z)
