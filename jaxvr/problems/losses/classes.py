"""Losses for classes and proportions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.scipy.special import xlogy

from jaxvr import checks
from jaxvr.problems.losses.base import ESCAPING, FAR, Likelihood, Loss, softplus, weighted_mean
from jaxvr.staging import is_traced
from jaxvr.tree import pytree, static


@pytree
class Logistic(Likelihood):
    """log(1 + exp(z)) − yz, for y = 0 or 1."""

    name, classifies = "logistic", True

    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple[Loss, Any]:
        xp = checks.namespace(y, counts)
        y = xp.where(((abs(y) == 1) | ~counts).all(), y > 0, y)
        wrong = ~((y >= 0) & (y <= 1)) & counts
        if is_traced(wrong):
            return Binomial(), xp.where(wrong.any(), np.nan, y)
        if wrong.any():
            raise ValueError(
                f"y must hold the labels {{0, 1}}, {{-1, 1}}, booleans or proportions, but it "
                f"holds {_labels(y[counts])}; see row {wrong.argmax()}. For more than two classes, "
                "use jaxvr.multinomial."
            )
        if ((y > 0) & (y < 1) & counts).any():
            return Binomial(), y
        _require_two_classes(y, counts, intercept)
        return Logistic(), y

    def value(self, z: Array, y: Array) -> Array:
        return softplus((1 - 2 * y) * z)

    def derivative(self, z: Array, y: Array) -> Array:
        return (1 - 2 * y) * jax.nn.sigmoid((1 - 2 * y) * z)

    def curvature(self, z: Array, y: Array) -> Array:
        tail = jnp.exp(-jnp.abs(z))
        return tail / (1 + tail) ** 2

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(weighted_mean(y, weights) / weighted_mean(1 - y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        sign = jnp.trunc(2 * y - 1)  # A proportion between 0 and 1 has a finite best fit.
        return jnp.where(jax.nn.sigmoid(sign * z) * sign * dz > ESCAPING, z + sign * FAR, z)

    def separates(self, z: Array, y: Array) -> Array:
        return jnp.trunc(2 * y - 1) * z > 0

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        return -np.log1p(weights) - scipy.special.betaln(1 + weights * y, 1 + weights * (1 - y))


@pytree
class Binomial(Logistic):
    """The same for proportions: y times the loss of a 1, plus 1 − y times that of a 0."""

    def value(self, z: Array, y: Array) -> Array:
        label = (y > 0.5).astype(z.dtype)  # From the nearer label nothing cancels.
        return super().value(z, label) + (label - y) * z

    def derivative(self, z: Array, y: Array) -> Array:
        label = (y > 0.5).astype(z.dtype)
        return super().derivative(z, label) + (label - y)

    def least_value(self, y: Array) -> Array:
        return -xlogy(y, y) - xlogy(1 - y, 1 - y)


@pytree
class Multinomial(Likelihood):
    """log Σₖ exp(zₖ) − z_y."""

    classes: int = static()  # 0 stands for as many as the labels show.

    name, classifies, shift_invariant, elementwise = "multinomial", True, True, False

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.classes,)

    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple[Loss, Any]:
        if not self.classes and is_traced(y):
            raise TypeError("classes must be given when y is traced, since it sets the shapes")
        count = self.classes or max(2, int((y if is_traced(counts) else y[counts]).max()) + 1)
        checks.require_memory(
            f"y with {len(y):,} rows and {count:,} classes",
            40 * len(y) * count,
            ". Number the classes from 0, as np.unique(y, return_inverse=True)[1] does.",
        )
        labels = y if is_traced(y) else y.astype(float)  # float32 would round `count`.
        valid = ((labels >= 0) & (labels < count) & (labels % 1 == 0)) | ~counts
        y = checks.require_rows("y", y, valid, f"hold whole numbers from 0 to {count - 1}")
        _require_two_classes(y, counts, intercept)
        return Multinomial(count), y

    def coupling(self, z: Array, y: Array) -> Array:
        return jax.nn.softmax(z)

    def _is_label(self, y: Array) -> Array:
        return y[:, None] == jnp.arange(self.classes, dtype=y.dtype)[None]

    def _versus_label(self, z: Array, y: Array) -> Array:
        return z - jnp.where(self._is_label(y), z, 0).sum(axis=1, keepdims=True)

    def value(self, z: Array, y: Array) -> Array:
        # Leaving the label out of the sum keeps the digits of a tiny loss. A NaN label must show.
        odds = jax.nn.logsumexp(self._versus_label(z, y), axis=1, where=~self._is_label(y))
        return softplus(odds) + 0 * y

    def derivative(self, z: Array, y: Array) -> Array:
        # p − 1 for the label, as minus the other probabilities: that does not cancel near p = 1.
        others = jnp.where(self._is_label(y), 0, jax.nn.softmax(z))
        return jnp.where(self._is_label(y), -others.sum(axis=1, keepdims=True), others)

    def curvature(self, z: Array, y: Array) -> Array:
        p = jax.nn.softmax(z)
        return p * jnp.where(self._is_label(y), -self.derivative(z, y), 1 - p)

    def _relative_change(self, p: Array, y: Array, dz: Array) -> Array:
        dz = self._versus_label(dz, y)
        return dz - (p * dz).sum(axis=1, keepdims=True)

    def hessian_product(self, z: Array, y: Array, dz: Array) -> Array:
        p = jax.nn.softmax(z)
        return p * self._relative_change(p, y, dz)

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        shares = jnp.average(self._is_label(y).astype(y.dtype), axis=0, weights=weights)
        logits = jnp.log(jnp.maximum(shares, jnp.finfo(y.dtype).eps ** 2))  # a class may be empty
        return logits - logits.mean()

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        falling = self._relative_change(jax.nn.softmax(z), y, dz) < -ESCAPING
        return jnp.where(falling & ~self._is_label(y), z - FAR, z)

    def separates(self, z: Array, y: Array) -> Array:
        return (self._is_label(y) | (self._versus_label(z, y) < 0)).all(axis=1)


def _require_two_classes(y: Any, counts: Any, intercept: bool) -> None:
    if intercept and not is_traced((y, counts)) and np.ptp(y[counts]) == 0:
        raise ValueError(
            f"y has only one class, {_labels(y[counts])}, so the best intercept is infinite"
        )


def _labels(y: Any) -> str:
    labels = [f"{label:g}" for label in np.unique(y)[:6]]
    return "{" + ", ".join(labels[:5] + ["…"] * (len(labels) > 5)) + "}"
