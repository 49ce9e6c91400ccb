"""Approximations P of the Hessian, with a file for each kind."""

from typing import Any

import jax
import numpy as np

from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.preconditioners.cholesky import Cholesky
from jaxvr.newton.preconditioners.deferred import Deferred
from jaxvr.newton.preconditioners.diagonal import Diagonal
from jaxvr.newton.preconditioners.nystrom import Nystrom
from jaxvr.newton.preconditioners.rescaled import Rescaled
from jaxvr.newton.preconditioners.sampled import Sampled
from jaxvr.newton.preconditioners.woodbury import Woodbury

__all__ = ["Preconditioner", "blank"]

_KINDS: dict[Any, Any] = {
    "cholesky": Cholesky,
    "sampled": Sampled,
    "woodbury": Woodbury,
    "nystrom": Nystrom,
    "diagonal": Diagonal,
}


def blank(plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> Preconditioner:
    """The plan's preconditioner for n rows and vectors of this shape, with nothing measured yet."""
    kind = _KINDS.get(plan.preconditioner, plan.preconditioner)
    chosen = kind.blank(plan, n, shape, dtype)
    if plan.preconditioner is kind:
        _require_sound(chosen, shape[1])
    if plan.blocks == "rescaled":
        chosen = Rescaled.around(chosen, shape[0])
    if plan.deferred:
        return Deferred.around(chosen, Diagonal.blank(plan, n, shape, dtype))
    return chosen


def _require_sound(blank: Preconditioner, dim: int) -> None:
    name = type(blank).__name__
    if jax.tree_util.all_leaves([blank]):
        raise TypeError(
            f"{name} must be a pytree: decorate it with jax.tree_util.register_dataclass"
        )
    if np.ndim(blank.diagonal) != 2 or blank.diagonal.shape[1] != dim:
        raise ValueError(
            f"{name}.diagonal must have shape {1, dim}, not {np.shape(blank.diagonal)}"
        )
