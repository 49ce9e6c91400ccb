"""What the Newton machinery needs from a problem: its value, a line through it, and its Hessian."""

import abc
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxvr.newton.coordinates import Coordinates
from jaxvr.newton.line_search import Line
from jaxvr.newton.plan import Shape
from jaxvr.newton.regularisers import Smooth
from jaxvr.newton.vectors import add
from jaxvr.problems.evaluation import Evaluation, Rounded
from jaxvr.sampling import Batch
from jaxvr.staging import OnDevice, xp
from jaxvr.tree import PyTree, pytree, static


@pytree
class Point(Rounded):
    """All that one pass over the data finds out about a point."""

    w: Array
    value: Array
    grad: Array  # This is the gradient of the loss and the l2 term.
    magnitude: Array
    dispersion: Array  # An example's squared gradient is about this times its curvature.
    curvature: Array  # This is the mean of ℓ″ for a linear model, and otherwise 0.
    rows: Any  # Only the objective reads this memory of the examples.

    def penalised(self, regulariser: Smooth) -> "Point":
        """The point of f, from that of the loss alone."""
        penalty, grad = regulariser.total(self.w), add(self.grad, self.w, regulariser.l2)
        value, magnitude = self.value + penalty, self.magnitude + xp.abs(penalty)
        return Point(self.w, value, grad, magnitude, self.dispersion, self.curvature, self.rows)


class Rules(NamedTuple):
    """What a line search may do."""

    limit: float | None  # It goes no further than this.
    margin: Array  # It may put such a rise in f down to rounding.
    roughly: Any  # It may judge by a sample of the rows.


class Move(NamedTuple):
    """The outcome of a line search."""

    point: Point
    length: Array  # The minimum lies here, where 1 is the step that was proposed.
    decrease: Array  # This is as the slope predicts it.
    passes: Any
    roughly: Any  # The next search may judge by a sample of the rows.


class Baseline(NamedTuple):
    """The null model, from which progress is measured."""

    w: Array
    value: Array  # It is not finite if the loss is not, at every constant that was tried.
    floor: Array  # This is the loss of a perfect fit, or −∞ if that is not known.
    resolution: Array  # A smaller decrease than this is lost in rounding the predictions.
    bounded: Array  # The best intercept is finite.
    rows: Any


class Hessian(OnDevice, abc.ABC):
    """The second derivatives of the loss and the l2 term, Σᵢ curvatureᵢ·Aᵢ + diag(l2).

    For a linear model Aᵢ = xᵢxᵢᵀ, and each output has its own curvatures. Otherwise Aᵢ is an
    example's Hessian, and its curvature is just its weight. Vectors have shape (outputs, dim).
    """

    l2: Array
    rows: Any  # This is the point's memory of the examples.
    pass_cost: ClassVar[float]  # Reading all rows to build a P counts as this many passes.

    @property
    @abc.abstractmethod
    def weights(self) -> Array | None:
        """The examples' weights, whose mean is 1."""

    @abc.abstractmethod
    def product(self, v: Array) -> Array:
        """The exact Hessian times v."""

    @abc.abstractmethod
    def curvatures(self) -> Array:
        """Shape (outputs, n)."""

    @abc.abstractmethod
    def diagonal(self, guess: Array, key: Array) -> tuple[Array, Any]:
        """The loss's positive diagonal, of shape (1, dim), and the passes that it took.

        Where it cannot be computed, it is estimated by improving `guess`.
        """

    @abc.abstractmethod
    def gram(self, curvatures: Array, batch: Batch | None, dtype: Any) -> Array:
        """Σᵢ curvatureᵢ·Aᵢ, or its unbiased estimate from a batch, multiplied out in `dtype`."""

    def is_large(self, batch: Batch | None) -> bool:
        """Whether `gram` is best divided into stages of its own."""
        return False

    @abc.abstractmethod
    def times(self, curvatures: Array, vectors: Array) -> Array:
        """Σᵢ curvatureᵢ·Aᵢ times each row of `vectors`."""

    @abc.abstractmethod
    def row_forms(self, vectors: Array) -> Array:
        """|vᵀAᵢv| for each example, averaged over the rows v of `vectors`."""

    @abc.abstractmethod
    def filled(self, diagonal: Array, complete: bool) -> tuple[Array, Array]:
        """The diagonal with a plausible value wherever it shows no curvature, and if it has any.

        It is `complete` if it comes from all the rows.
        """

    @abc.abstractmethod
    def secant(self, moved: Array, batch: Batch) -> Array:
        """The change in a batch's gradient, when the point moves: SVRG's correction."""

    def whole(self, observed: bool) -> Array:
        """The loss's Hessian for one output. Unless `observed`, y is as the model expects."""
        return self.gram(self.curvatures()[0], None, self.l2.dtype)

    def around(self, solve: Any, v: Array, diagonal: Array) -> Array:
        """`solve(v)`, corrected for what is known of the Hessian beyond its diagonal blocks."""
        return solve(v)


@pytree
class Objective(abc.ABC):
    """A problem in flat coordinates."""

    coordinates: Coordinates
    regulariser: Smooth
    baseline: Baseline | None
    shape: Shape = static()  # A small one is rounded up, so that many problems share a plan.
    sizes: tuple[int, int] = static()  # These are n and dim, without any padding.
    eps: float = static()

    difference_cost: ClassVar[int]

    @property
    @abc.abstractmethod
    def n(self) -> int:
        """The number of rows, with any padding."""

    @property
    def is_single(self) -> bool:
        """Whether any parameter is in float32."""
        return bool(self.eps > np.finfo(np.float64).eps)

    @property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is known to be the same everywhere."""
        return False

    @abc.abstractmethod
    def evaluate(self, w: Array, rows: Any = None) -> Point:
        """One pass over the data. `rows` is the point's memory, if that is known."""

    @abc.abstractmethod
    def search(self, point: Point, line: Line, rules: Rules) -> Move:
        """Go to the minimum along the line."""

    def margin(self, point: Point, diagonal: Array) -> Array:
        """The point's margin, widened to cover any cancellation in the examples' predictions."""
        return point.margin

    @abc.abstractmethod
    def hessian(self, point: Point) -> Hessian: ...

    @abc.abstractmethod
    def sample(self, point: Point, batch: Batch) -> Hessian:
        """The unbiased estimate of the Hessian from a batch."""

    @abc.abstractmethod
    def dual_point(
        self, hessian: Any, step: Array, inflation: Any
    ) -> tuple[Array, Any, Array, Any]:
        """What it costs to move each example's gradient as `step` does, `inflation` times over.

        Returns:
          Σᵢ inflationᵢ·stepᵀHᵢ·step; the memory of a point without the examples that this would
          drive to infinity; whether there are any; and the passes taken.
        """

    @abc.abstractmethod
    def scores(self, point: Point, rows: Array) -> Array:
        """Each of these rows' part in the loss's gradient, flattened."""

    def has_weak_l2(self, diagonal: Array) -> Array:
        """Whether anything but a linear model's intercept has no l2 to speak of."""
        return self.regulariser.is_weak(diagonal, self.eps, self.coordinates.first)

    @abc.abstractmethod
    def current_diagonal(self, hessian: Any, diagonal: Array) -> tuple[Array, Any]:
        """The Hessian's diagonal where a bound rests on it, from an earlier one; and the passes."""

    def uncentred(self, diagonal: Array, point: Point) -> Array:
        """The Hessian's diagonal as the stored data gives it, to which rounding is proportional."""
        return diagonal

    @abc.abstractmethod
    def is_blurred(self, point: Point, diagonal: Array) -> Array:
        """Whether float32 data has variation that is too faint for any bound; see `blurring`."""

    def identified(self, v: PyTree) -> PyTree:
        """A change in the parameters, without any part that can never change f."""
        return v

    def without_shift(self, w: Array, step: Array) -> Array:
        """The step, corrected so that it leaves nothing in w that only l2 can see."""
        return step

    @property
    def is_convex(self) -> bool:
        """Whether that is known."""
        return False

    @property
    def may_separate(self) -> Any:
        """Whether f has no minimiser if some w puts every example in its class."""
        return xp.zeros((), bool)

    def separates(self, w: Array) -> Array:
        """Whether w puts every example in its class."""
        return xp.zeros((), bool)

    def snapshot(self, point: Point) -> Evaluation:
        """The point in the user's terms."""
        params, grad = self.coordinates.to_params(point.w), self.coordinates.to_gradient(point.grad)
        return Evaluation(params, point.value, grad, point.magnitude, None)

    def room(self, value: Array) -> Array:
        """f minus a lower bound on it."""
        return value + np.inf if self.baseline is None else value - self.baseline.floor
