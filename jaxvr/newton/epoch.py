"""What an epoch of the default method finds its direction from, and what it proposes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxvr import staging
from jaxvr.newton import (
    conjugate_gradients,
    model,
    vectors,
)
from jaxvr.newton.active_set import Subproblem
from jaxvr.newton.line_search import Line, ray, segment
from jaxvr.newton.objective import Hessian, Objective, Point
from jaxvr.newton.plan import Plan
from jaxvr.newton.regularisers import Face
from jaxvr.newton.secants import Secants


class Effort(NamedTuple):
    """How hard conjugate gradients try."""

    accuracy: Array  # They may leave this share of the squared gradient,
    products: Array  # and take at most so many products.

    @property
    def budget(self) -> Array:
        """A step that runs them several times may take so many products in all."""
        return 4 * self.products


class Epoch(NamedTuple):
    """What a direction is found from."""

    objective: Objective
    plan: Plan
    point: Point
    hessian: Hessian
    preconditioner: Any
    secants: Secants
    # From P, the free coordinates, the full gradient and a first move: the last move, and records.
    inner_steps: Callable[[Any, Array | None, Array, Array | None], tuple[Array, Any]]
    rounds: Array  # An active-set method takes so many costly ones, and the next epoch goes on.
    automatic: bool  # The user has not set the steps' size.

    @property
    def regulariser(self) -> Any:
        return self.objective.regulariser

    @property
    def diagonal(self) -> Array:
        return staging.fetch(self.preconditioner.diagonal)

    @property
    def subproblem(self) -> Subproblem:
        return Subproblem(self.point.w, self.point.grad, self.regulariser.pieces, self.diagonal)

    def along(self, direction: Array) -> Line:
        direction = self.objective.without_shift(self.point.w, direction)
        return ray(self.regulariser, self.point.w, self.point.grad, direction)

    def towards(self, end: Array) -> Line:
        return segment(self.regulariser, self.point.w, self.point.grad, end)

    def newton_step(self, face: Face, effort: Effort) -> tuple[Array, Array]:
        """The exact Hessian's step on a face by conjugate gradients, and the products taken."""
        on_face = model.on_face(
            self.objective, self.point, self.hessian, self.preconditioner, face, self.diagonal
        )
        confined = model.confined(on_face, face.free)
        gradient = vectors.masked(face.free, face.gradient)
        solution, _ = conjugate_gradients.solve(confined, gradient, *effort)
        return solution.kept.step, solution.products


class Proposal(NamedTuple):
    line: Line
    fallback: Callable[[], Line]  # This one surely descends.
    records: Any = None
    passes: Any = 0
    uses_preconditioner: Any = True  # If so, a new one may cure slow progress.
