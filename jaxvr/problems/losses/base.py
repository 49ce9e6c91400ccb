"""What a loss of a linear model's predictions z offers, for all rows at once."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks
from jaxvr.staging import is_traced
from jaxvr.tree import pytree

FAR = 1e4  # A prediction this far out has no loss or curvature left, in any precision.
ESCAPING = 0.9  # At 1, the linearised derivative changes sign.


class Loss:
    """ℓ(z, y), for all rows at once: z has shape (n, *outputs).

    A subclass needs only `value`, and may declare more of what is known about it. The members that
    the manual's "Your own loss" does not list serve the built-in losses, and may change.
    """

    name: ClassVar[str] = "linear_model"
    convex: ClassVar[bool] = False  # If so, a line search needs only slopes.
    finite_everywhere: ClassVar[bool] = False  # If not, the start shows where its domain is.
    quadratic: ClassVar[bool] = False  # If so, the Hessian is measured only once.
    classifies: ClassVar[bool] = False  # If so, it has `separates`.
    shift_invariant: ClassVar[bool] = False  # Adding one number to all outputs changes nothing.
    elementwise: ClassVar[bool] = False  # z and y may have any one shape, so lanes can be stacked.
    separate_outputs: ClassVar[bool] = False  # `value` has a column for each output.

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of one row's prediction. Several need `hessian_product` and `coupling`."""
        return ()

    def for_targets(self, y: Any, counts: Any, intercept: bool) -> tuple["Loss", Any]:
        """The loss and its coding of y, checked in the rows that count.

        y is traced under `jit`, and if it is a JAX array. Bad rows must then become NaN.
        """
        return self, y

    def value(self, z: Array, y: Array) -> Array:
        raise TypeError(f"{type(self).__name__} must define value(z, y)")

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
        slope, far = self.derivative(z, y), z + FAR * jnp.sign(dz)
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


class Likelihood(Loss):
    """A convex negative log-likelihood, up to a constant and a dispersion."""

    convex = finite_everywhere = elementwise = True
    has_dispersion: ClassVar[bool] = False  # If so, it is estimated, and otherwise it is 1.

    def _non_negative(self, y: Any, counts: Any, intercept: bool, kind: str) -> tuple[Loss, Any]:
        y = checks.require_rows("y", y, (y >= 0) | ~counts, f"hold non-negative {kind}")
        if intercept and not is_traced((y, counts)) and not y[counts].any():
            raise ValueError("y is 0 in every row, so the best intercept is minus infinity")
        return self, y

    def information(self, z: Array, y: Array) -> Array:
        """The curvature that is expected at z, whatever y turned out to be."""
        return self.curvature(z, y)

    def normaliser(self, y: np.ndarray, weights: np.ndarray, dispersion: float) -> Any:
        """Each row's log-likelihood is this, minus weight·loss/dispersion."""
        return 0.0

    def least_value(self, y: Array) -> Any:
        return 0.0


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + eˣ). `jax.nn.softplus` tests for NaN, which keeps XLA from its fastest kernels."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda dx, _, x: jax.nn.sigmoid(x) * dx)


def weighted_mean(x: Array, weights: Array | None) -> Array:
    return jnp.average(x, weights=weights)
