"""A costly preconditioner that stays a diagonal until progress proves slow."""

from typing import Any

from jax import Array

from jaxvr import staging, tree
from jaxvr.newton.objective import Hessian
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.staging import select, xp
from jaxvr.tree import pytree


@pytree
class Deferred(Preconditioner, in_stages=True):
    costly: Preconditioner
    cheap: Preconditioner
    built: Array

    @staticmethod
    def around(costly: Preconditioner, cheap: Preconditioner) -> "Deferred":
        return Deferred(costly, cheap, xp.zeros((), bool))

    @classmethod
    def blank(cls, *_: Any) -> "Deferred":
        raise TypeError("Deferred is made around another preconditioner")

    @property
    def diagonal(self) -> Array:  # type: ignore[override]
        return select(self.built, self.costly.diagonal, self.cheap.diagonal)

    @property
    def is_built(self) -> Array:
        return self.built

    @property
    def is_exact(self) -> Array:
        return self.built & self.costly.is_exact

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple["Deferred", Any]:
        built, none = self.built | slow, xp.zeros((), self.cheap.diagonal.dtype)

        def refreshed(part: Preconditioner) -> tuple:
            new, passes = part.refresh(hessian, key, slow)
            return new, none + passes

        costly, some = staging.cond(built, lambda: refreshed(self.costly), (self.costly, none))
        cheap, more = staging.cond(~built, lambda: refreshed(self.cheap), (self.cheap, none))
        return Deferred(costly, cheap, built), some + more

    def solve(self, hessian: Hessian, v: Array) -> Array:
        return self.precondition(hessian, v, None)

    def restrict(self, free: Array, added: Array | None) -> "Deferred":
        costly = staging.cond(self.built, lambda: self.costly.restrict(free, added), self.costly)
        return tree.replace(self, costly=costly, cheap=self.cheap.restrict(free, added))

    def precondition(self, hessian: Hessian, v: Array, free: Array | None) -> Array:
        step = staging.cond(self.built, lambda: self.costly.precondition(hessian, v, free), v)
        return staging.cond(~self.built, lambda: self.cheap.precondition(hessian, v, free), step)
