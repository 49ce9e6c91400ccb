"""What every preconditioner offers."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvr import checks, sampling, staging
from jaxvr.newton.objective import Hessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.vectors import masked
from jaxvr.sampling import Batch
from jaxvr.staging import OnDevice, light, stage

PROBES = 8  # Leverage is measured in so many random directions.


class Preconditioner(OnDevice, abc.ABC):
    """A pytree that approximates the Hessian. Vectors have the shape (outputs, dim).

    A subclass gives `blank`, `refresh` and `solve`, and has a field `diagonal`. It may give
    `restrict`. The other members serve the built-in kinds, and may change.
    """

    diagonal: Array  # This is the Hessian's own, with l2, in one row or one for each output.

    def __init_subclass__(cls, in_stages: bool = False) -> None:
        """A subclass's methods run compiled, unless it divides their work into stages itself."""
        if not in_stages:
            cls.refresh = stage(_checked(cls.refresh))  # type: ignore[method-assign]
            cls.restrict = stage(cls.restrict)  # type: ignore[method-assign]

    @classmethod
    @abc.abstractmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> Self:
        """The arrays, with nothing measured yet."""

    @abc.abstractmethod
    def refresh(self, hessian: Any, key: Array, slow: Array) -> tuple[Self, Any]:
        """P for this Hessian, and the passes taken. If progress is `slow`, more may pay."""

    @abc.abstractmethod
    def solve(self, hessian: Any, v: Array) -> Array:
        """P⁻¹v. It runs compiled, unless P `is_light`."""

    def restrict(self, free: Array, added: Array | None) -> Self:
        """P plus a diagonal, on the free coordinates alone. P itself will do, only more slowly."""
        return self

    def colour(self, noise: Array, block: Array) -> Array:
        """From rows of white noise, rows whose covariance is about one block of P⁻¹."""
        return noise * lax.rsqrt(jnp.asarray(self.diagonal)[block])[None]

    @property
    def sample(self) -> Batch | None:
        """The rows from which P was built, if it is the Hessian of one sample."""
        return None

    @property
    def is_exact(self) -> Any:
        """Whether P's blocks estimate the Hessian's, with nothing left out or added."""
        return False

    @property
    def is_built(self) -> Any:
        """Whether P is the plan's, and not a diagonal that stands in for it."""
        return np.True_

    @property
    def is_light(self) -> bool:
        """Whether `solve` is written in `xp`, and need not be compiled for short vectors."""
        return False

    def precondition(self, hessian: Hessian, v: Array, free: Array | None) -> Array:
        """P⁻¹v, in the free coordinates."""
        return (_lightly if self.is_light else _compiled)(self, hessian, v, free)

    @stage
    def unit_leverages(self, hessian: Hessian, key: Array) -> Array:
        """trace(P⁻¹Aᵢ) for each block and row. Times the row's curvature, that is its leverage."""
        signs = sampling.signs(key, (PROBES, self.diagonal.shape[1]), self.diagonal.dtype)
        blocks = jnp.arange(len(self.diagonal))
        return staging.each(lambda block: hessian.row_forms(self.colour(signs, block)), blocks)


def _checked(refresh: Callable[..., tuple]) -> Callable[..., tuple]:
    def typed(P: Preconditioner, *arguments: Any) -> tuple:
        name = f"{type(P).__name__}.refresh"
        new, passes = checks.returned_pair(name, refresh(P, *arguments), "P, passes")
        checks.returned(name, jax.tree.leaves(new), jax.tree.leaves(P))
        return new, jnp.asarray(passes, P.diagonal.dtype)

    return typed


def _precondition(P: Preconditioner, hessian: Hessian, v: Array, free: Array | None) -> Array:
    def solve(v: Array) -> Array:
        return checks.returned(f"{type(P).__name__}.solve", P.solve(hessian, v), v)

    return masked(free, hessian.around(solve, masked(free, v), P.diagonal))


_compiled, _lightly = stage(_precondition), light(_precondition)
