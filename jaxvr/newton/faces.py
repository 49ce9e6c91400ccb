"""Where l1 and bounds are linear. On such a face a problem is smooth in its free coordinates."""

from typing import Any, NamedTuple

from jax import Array

from jaxvr.penalties import Pieces
from jaxvr.staging import xp


class Orthant(NamedTuple):
    """A box in which the penalty's gradient is `slope`. Coordinates outside `free` are pinned."""

    free: Array
    lower: Array
    upper: Array
    slope: Array

    def clip(self, w: Array) -> Array:
        return xp.minimum(xp.maximum(w, self.lower), self.upper)


def subgradients(w: Array, pieces: Pieces) -> tuple[Array, Array]:
    """The ends of the interval of the penalty's subgradients at w."""
    l1, lower, upper = pieces
    # numpy is slow to choose by an irregular mask, and quick to multiply.
    least = xp.where(w <= lower, -xp.inf, l1 - 2 * l1 * (w <= 0).astype(w.dtype))
    most = xp.where(w >= upper, xp.inf, l1 - 2 * l1 * (w < 0).astype(w.dtype))
    return least, most


def least_subgradient(grad: Array, w: Array, pieces: Pieces) -> Array:
    """The objective's smallest subgradient, which is 0 just at the minimum."""
    least, most = subgradients(w, pieces)
    return grad + xp.minimum(xp.maximum(-grad, least), most)


def orthant(w: Array, pieces: Pieces, opening: Any = 0) -> Orthant:
    """The face of w, opened wherever the least subgradient `opening` leads off a breakpoint."""
    least, most = subgradients(w, pieces)
    free = (least == most) | (opening != 0)
    sign = xp.sign(xp.where(w != 0, w, -opening)) * (pieces.l1 > 0)
    lower = xp.where(sign > 0, xp.maximum(pieces.lower, 0), pieces.lower)
    upper = xp.where(sign < 0, xp.minimum(pieces.upper, 0), pieces.upper)
    return Orthant(free, xp.where(free, lower, w), xp.where(free, upper, w), sign * pieces.l1)
