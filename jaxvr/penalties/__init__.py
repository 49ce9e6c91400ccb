"""Penalties and constraints, for a problem's `penalty=`.

A penalty of your own is any pytree with `value(w)` and `prox(w, step)`, the minimiser of
value(u) + ‖u − w‖²/(2·step). For a linear model w is `coef`; for `finite_sum`, all parameters.
It may also declare its structure, with `pieces()` or `partition(w)`.
"""

from jaxvr.penalties.groups import GroupLasso as GroupLasso
from jaxvr.penalties.groups import group_lasso
from jaxvr.penalties.sets import Box as Box
from jaxvr.penalties.sets import Pieces, box, constraint, non_negative

__all__ = ["Pieces", "box", "constraint", "group_lasso", "non_negative"]
