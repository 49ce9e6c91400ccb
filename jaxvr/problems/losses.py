"""Losses of a linear model's predictions z, with their derivatives, for all rows at once."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from jaxvr.tree import pytree, static

_FAR = 1e4  # A prediction this far out has no loss or curvature left, in any precision.
ESCAPING = 0.9  # At 1, the linearised derivative changes sign.


class Loss:
    """ℓ(z, y), for all rows at once: z has shape (n, *outputs). It must be a pytree.

    A subclass needs only `value`, and may declare more of what is known about it.
    """

    name: ClassVar[str] = "linear_model"
    convex: ClassVar[bool] = False  # If so, a line search needs only slopes.
    finite_everywhere: ClassVar[bool] = False  # If not, the start shows where its domain is.
    quadratic: ClassVar[bool] = False  # If so, the Hessian is measured only once.
    classifies: ClassVar[bool] = False  # If so, it has `separates`.
    shift_invariant: ClassVar[bool] = False  # Adding one number to all outputs changes nothing.

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of one row's prediction. Several need `hessian_product` and `coupling`."""
        return ()

    def value(self, z: Array, y: Array) -> Array:
        raise NotImplementedError

    def derivative(self, z: Array, y: Array) -> Array:
        return jax.grad(lambda z: self.value(z, y).sum())(z)

    def curvature(self, z: Array, y: Array) -> Array:
        """∂²ℓ/∂z², or its diagonal when a row has several predictions."""
        return jax.jvp(lambda z: self.derivative(z, y), (z,), (jnp.ones_like(z),))[1]

    def hessian_product(self, z: Array, y: Array, dz: Array) -> Array:
        return self.curvature(z, y) * dz

    def coupling(self, z: Array, y: Array) -> Array:
        """p, where the Hessian of a row is −pₖpₗ between two different outputs."""
        return jnp.zeros_like(z)

    def least_value(self, y: Array) -> Any:
        """The loss of a perfect fit: a number, or one for each row."""
        return -jnp.inf

    def best_constant(self, y: Array, weights: Array | None) -> Array | None:
        """The one prediction that fits all rows best, if it has a closed form."""
        return None

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        """Send to infinity the predictions that a Newton step dz pushes down an endless tail.

        Their curvature vanishes on the way, so it must not count as holding the solution back.
        The result may only lower the loss.
        """
        slope, far = self.derivative(z, y), z + _FAR * jnp.sign(dz)
        turns = (slope * dz < 0) & (self.curvature(z, y) * jnp.abs(dz) > ESCAPING * jnp.abs(slope))
        return jnp.where(turns & (self.derivative(far, y) == 0), far, z)

    def separates(self, z: Array, y: Array) -> Array:
        """Whether each row is classified correctly."""
        return jnp.zeros(len(z), bool)


@pytree
class Custom(Loss):
    """A function of one row's prediction and target, and of any traced values that it captured."""

    function: Callable[..., Array]
    captured: tuple = ()

    def value(self, z: Array, y: Array) -> Array:
        losses = jax.vmap(lambda z, y: self.function(z, y, *self.captured))(z, y)
        return losses.reshape(z.shape).astype(z.dtype)


class _Likelihood(Loss):
    """A convex loss that is 0 for a perfect fit."""

    convex = finite_everywhere = True

    def least_value(self, y: Array) -> Any:
        return 0.0


@pytree
class Squared(_Likelihood):
    """½(z − y)²."""

    name, quadratic = "least_squares", True

    def value(self, z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    def derivative(self, z: Array, y: Array) -> Array:
        return z - y

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return z

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return _mean(y, weights)


@pytree
class Logistic(_Likelihood):
    """log(1 + exp(−yz)), for y = ±1."""

    name, classifies = "logistic", True

    def value(self, z: Array, y: Array) -> Array:
        return _softplus(-y * z)

    def derivative(self, z: Array, y: Array) -> Array:
        return -y * jax.nn.sigmoid(-y * z)

    def curvature(self, z: Array, y: Array) -> Array:
        tail = jnp.exp(-jnp.abs(z))
        return tail / (1 + tail) ** 2

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(_mean(1 + y, weights) / _mean(1 - y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.where(jax.nn.sigmoid(y * z) * y * dz > ESCAPING, z + y * _FAR, z)

    def separates(self, z: Array, y: Array) -> Array:
        return y * z > 0


@pytree
class Multinomial(_Likelihood):
    """log Σₖ exp(zₖ) − z_y."""

    classes: int = static()

    name, classifies, shift_invariant = "multinomial", True, True

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.classes,)

    def coupling(self, z: Array, y: Array) -> Array:
        return jax.nn.softmax(z)

    def _is_label(self, y: Array) -> Array:
        return y[:, None] == jnp.arange(self.classes, dtype=y.dtype)[None]

    def _versus_label(self, z: Array, y: Array) -> Array:
        return z - jnp.where(self._is_label(y), z, 0).sum(axis=1, keepdims=True)

    def value(self, z: Array, y: Array) -> Array:
        # Leaving the label out of the sum keeps the digits of a tiny loss. A NaN label must show.
        odds = jax.nn.logsumexp(self._versus_label(z, y), axis=1, where=~self._is_label(y))
        return _softplus(odds) + 0 * y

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
        return jnp.where(falling & ~self._is_label(y), z - _FAR, z)

    def separates(self, z: Array, y: Array) -> Array:
        return (self._is_label(y) | (self._versus_label(z, y) < 0)).all(axis=1)


@pytree
class Poisson(_Likelihood):
    """exp(z) − yz."""

    name = "poisson"

    def least_value(self, y: Array) -> Array:
        return y - xlogy(y, y)

    def value(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z

    def derivative(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        return jnp.log(_mean(y, weights))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.where((y == 0) & (dz < -ESCAPING), z - _FAR, z)


@pytree
class SoftplusPoisson(_Likelihood):
    """μ − y·log μ, for the rate μ = log(1 + exp(z))."""

    name = "poisson"

    def least_value(self, y: Array) -> Array:
        return y - xlogy(y, y)

    def value(self, z: Array, y: Array) -> Array:
        # Far to the left μ underflows, and log μ = z − exp(z)/2 to the last digit.
        left, right = jnp.minimum(z, -18), jnp.where(z < -18, 0, z)
        log_rate = jnp.where(z < -18, z - jnp.exp(left) / 2, jnp.log(jax.nn.softplus(right)))
        return jax.nn.softplus(z) - y * log_rate

    def curvature(self, z: Array, y: Array) -> Array:
        return jnp.maximum(super().curvature(z, y), 0)  # convex, but the two terms cancel

    def best_constant(self, y: Array, weights: Array | None) -> Array:
        rate = _mean(y, weights)
        return rate + jnp.log(-jnp.expm1(-rate))

    def saturate(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.where((y == 0) & (jax.nn.sigmoid(-z) * dz < -ESCAPING), z - _FAR, z)


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """log(1 + eˣ). `jax.nn.softplus` tests for NaN, which keeps XLA from its fastest kernels."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda dx, _, x: jax.nn.sigmoid(x) * dx)


def _mean(x: Array, weights: Array | None) -> Array:
    return jnp.average(x, weights=weights)
