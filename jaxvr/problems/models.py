"""The linear models that users build, and the checks on their input.

Each minimises the weighted mean of a loss of z = Xw + intercept + offset,
plus (l2/2)‖w‖² + l1‖w‖₁ + penalty(w).
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvr import checks, constants, frames, matrices, narrowing, staging
from jaxvr.checks import Array
from jaxvr.penalties import Box, box
from jaxvr.problems import closures, losses
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.regulariser import Regulariser, as_regulariser

# From the targets and which rows count (None for all), the loss and the targets in its coding.
_Encode = Callable[[Array, Array], tuple[losses.Loss, Array]]


def least_squares(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> LinearModel:
    """Linear regression, with the loss ½(z − y)².

    Args:
      X: the features, of shape (n, d): an array, a data frame, any scipy sparse matrix, or
        JAX's BCOO or BCSR. They are never modified.
      y: the targets, of shape (n,).
      l2: the strength of the penalty (l2/2)‖w‖²: a number, or one for each feature.
      l1: the strength of the penalty l1‖w‖₁, likewise.
      penalty: any further penalty or constraint on w; see `jaxvr.penalties`.
      weights: one non-negative number for each row. Only their ratios matter, and rows of
        weight 0 may hold anything, even NaN.
      offset: a known part of each prediction.
      intercept: whether to fit a constant term, which is never penalised.

    Examples:
      >>> problem = jaxvr.least_squares([[0], [1], [2]], [1, 3, 5], intercept=True)
      >>> coef, intercept = jaxvr.solve(problem).params
      >>> print(f"{coef[0]:.2f} {intercept:.2f}")
      2.00 1.00
    """
    return _build(
        lambda y, _: (losses.Squared(), y),
        X,
        y,
        as_regulariser(l2, l1, penalty),
        weights,
        offset,
        intercept,
    )


def logistic(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> LinearModel:
    """Logistic regression, with the loss log(1 + exp(−yz)) for y = ±1.

    The labels may be {0, 1}, {−1, 1} or booleans. The other arguments are as in `least_squares`.
    """

    def encode(y: Array, counts: Array) -> tuple[losses.Loss, Array]:
        xp = checks.namespace(y, counts)
        valid = ((y == 1) | (y == 0) | ~counts).all() | ((abs(y) == 1) | ~counts).all()
        if not staging.is_traced(valid) and not valid:
            raise ValueError(
                f"y must hold the labels {{0, 1}}, {{-1, 1}} or booleans, but it holds "
                f"{_labels(y[counts])}. For more than two classes, use jaxvr.multinomial."
            )
        _require_two_classes(y, counts, intercept)
        return losses.Logistic(), xp.where(valid, xp.where(y > 0, 1.0, -1.0), np.nan)

    return _build(encode, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def multinomial(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
    classes: int | None = None,
) -> LinearModel:
    """Softmax regression, with the loss log Σₖ exp(zₖ) − z_y and `coef` of shape (d, classes).

    The labels are 0, 1, …, `classes` − 1; by default the largest sets `classes`. An `offset` has
    shape (n, classes). A strength or a bound of shape (d,) is one for each feature, and one of
    shape (d, classes) one for each coefficient. The other arguments are as in `least_squares`.
    """

    def encode(y: Array, counts: Array) -> tuple[losses.Loss, Array]:
        count = checks.as_count("classes", classes, least=2)
        if count is None and staging.is_traced(y):
            raise TypeError("classes must be given when y is traced, since it sets the shapes")
        count = count or max(2, int((y if staging.is_traced(counts) else y[counts]).max()) + 1)
        checks.require_memory(
            f"y with {len(y):,} rows and {count:,} classes",
            40 * len(y) * count,
            ". Number the classes from 0, as np.unique(y, return_inverse=True)[1] does.",
        )
        labels = y if staging.is_traced(y) else y.astype(float)  # float32 would round `count`
        valid = ((labels >= 0) & (labels < count) & (labels % 1 == 0)) | ~counts
        y = checks.require_rows("y", y, valid, f"hold whole numbers from 0 to {count - 1}")
        _require_two_classes(y, counts, intercept)
        return losses.Multinomial(count), y

    return _build(encode, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def poisson(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
    link: str = "log",
) -> LinearModel:
    """Poisson regression, with the loss μ − y·log μ.

    The rate μ is exp(z) for `link="log"`, and log(1 + exp(z)) for `link="softplus"`. The counts y
    need not be whole. The other arguments are as in `least_squares`.
    """
    links = {"log": losses.Poisson(), "softplus": losses.SoftplusPoisson()}
    checks.require_choice("link", link, links)

    def encode(y: Array, counts: Array) -> tuple[losses.Loss, Array]:
        y = checks.require_rows("y", y, (y >= 0) | ~counts, "hold non-negative counts")
        if intercept and not staging.is_traced((y, counts)) and not y[counts].any():
            raise ValueError("y is 0 in every row, so the best intercept is minus infinity")
        return links[link], y

    return _build(encode, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def linear_model(
    loss: Callable[[jax.Array, jax.Array], jax.Array] | losses.Loss,
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> LinearModel:
    """A linear model with any smooth `loss(z, y)` of one row's prediction and target.

    `loss` may also be a `jaxvr.Loss`, which can declare what is known of it. A row of `y` may hold
    several numbers, such as successes and trials. The promise of `converged` needs a loss that is
    convex in z. The other arguments are as in `least_squares`.

    Examples:
      >>> problem = jaxvr.linear_model(optax.huber_loss, [[1], [2], [3], [1]], [2, 4, 6, 100])
      >>> print(f"{jaxvr.solve(problem).params.coef[0]:.2f}")
      2.07
    """
    if isinstance(loss, type):
        raise TypeError(f"loss must be a function or an instance, such as {loss.__name__}(...)")
    if not (callable(loss) or isinstance(loss, losses.Loss)):
        raise TypeError(f"loss must be a function of (z, y), not {type(loss).__name__}")

    def encode(y: Array, counts: Array) -> tuple[losses.Loss, Array]:
        if isinstance(loss, losses.Loss):
            return constants.as_pytree(loss), y
        z, row = (jax.ShapeDtypeStruct(shape, y.dtype) for shape in ((), y.shape[1:]))
        if (shape := jax.eval_shape(lambda z, y: loss(z, y), z, row).shape) != ():
            raise ValueError(
                f"loss must return one number for a row, not an array of shape {shape}"
            )
        function, captured = closures.hoist(constants.as_pytree(loss), z, row)
        return losses.Custom(function, (captured,) if captured else ()), y

    return _build(
        encode, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept, wide_targets=True
    )


def _build(
    encode: _Encode,
    X: Any,
    y: Any,
    regulariser: Regulariser,
    weights: Any,
    offset: Any,
    intercept: bool,
    wide_targets: bool = False,
) -> LinearModel:
    given, X = X, matrices.as_input(X)
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have shape (n, d), not {X.shape}; one feature is X.reshape(-1, 1)"
        )
    checks.require_choice("intercept", intercept, (False, True))
    (n, d), dtype = X.shape, checks.float_dtype(X.dtype)
    if n == 0 or d + intercept == 0:
        raise ValueError(f"X has no {'columns' if n else 'rows'}: its shape is {X.shape}")

    weights = checks.as_weights(weights, n, dtype)
    counts = np.ones(n, bool) if weights is None else weights != 0
    y = checks.as_array("y", y)
    if not (wide_targets and y.ndim > 1 and len(y) == n and y.shape[1:] != (1,)):
        y = checks.as_column("y", y, n)
    loss, y = encode(_clean("y", y, weights, dtype), counts)
    outputs = loss.outputs
    if offset is not None:
        offset = _clean("offset", _as_offset(offset, (n, *outputs)), weights, dtype)
    regulariser = _fitted_to(regulariser, (d, *outputs), dtype)

    frames.require_preserved("X", given, X, dtype, weights, narrowing.FEATURE_SHARE)
    matrix, finite = matrices.as_matrix(X, weights)
    sound = checks.require_finite_rows("X", finite, weights)
    y = checks.namespace(y, sound).where(sound, y, np.nan).astype(dtype)
    y, weights, offset, regulariser = jax.device_put((y, weights, offset, regulariser))
    narrowed = X.dtype == np.float64 and dtype == np.float32
    problem = LinearModel(matrix, y, weights, offset, regulariser, loss, bool(intercept), narrowed)
    return frames.with_columns(problem, frames.labels(given))


def _clean(name: str, rows: Array, weights: Array | None, dtype: np.dtype) -> Array:
    """The array in `dtype`, with 0 for whatever is not finite in a row of weight 0."""
    narrowing.require_preserved(name, rows, dtype, weights)
    xp = checks.namespace(rows, weights)
    with np.errstate(over="ignore"):
        rows = xp.asarray(rows).astype(dtype)
    sound = checks.require_finite_rows(name, checks.finite_rows(rows), weights)
    if weights is not None:
        rows = xp.where(xp.abs(rows) < np.finfo(dtype).max, rows, 0)
    return xp.where(sound, rows, np.nan) if staging.is_traced(sound) else rows


def _as_offset(offset: Any, shape: tuple[int, ...]) -> Array:
    offset = checks.as_array("offset", offset)
    if offset.ndim == 0:
        return checks.namespace(offset).broadcast_to(offset, shape)
    if len(shape) == 1:
        return checks.as_column("offset", offset, shape[0])
    if offset.shape != shape:
        raise ValueError(f"offset must have shape {shape}, not {offset.shape}")
    return offset


def per_coefficient(name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """A strength or a bound, shaped to broadcast against coefficients of this shape.

    A vector is always one for each feature, even if there are as many classes.
    """
    array = checks.as_array(name, getattr(x, "coef", x))
    if array.shape == shape[:1]:
        return array.reshape(shape[:1] + (1,) * len(shape[1:]))
    if array.shape not in ((), shape) and not (
        array.ndim == len(shape) == 2 and array.shape in ((shape[0], 1), (1, shape[1]))
    ):
        each = f", or {shape}, one for each coefficient" * (len(shape) > 1)
        raise ValueError(
            f"{name} must be a number or have shape {shape[:1]}, one for each feature{each}; "
            f"but {name} has shape {array.shape}"
        )
    return array


def _fitted_to(regulariser: Regulariser, shape: tuple[int, ...], dtype: np.dtype) -> Regulariser:
    def fitted(name: str, strength: Any) -> Array:
        return per_coefficient(name, strength, shape).astype(dtype)

    if isinstance(penalty := regulariser.penalty, Box):
        penalty = box(*(per_coefficient(b, getattr(penalty, b), shape) for b in ("lower", "upper")))
    elif penalty is not None:  # so that a misfit is found here
        jax.eval_shape(
            lambda w: penalty.value(penalty.prox(w, 1.0)), jax.ShapeDtypeStruct(shape, dtype)
        )
    l1 = None if regulariser.l1 is None else fitted("l1", regulariser.l1)
    return Regulariser(fitted("l2", regulariser.l2), l1, penalty)


def _require_two_classes(y: Array, counts: Array, intercept: bool) -> None:
    if intercept and not staging.is_traced((y, counts)) and np.ptp(y[counts]) == 0:
        raise ValueError(
            f"y has only one class, {_labels(y[counts])}, so the best intercept is infinite"
        )


def _labels(y: Array) -> str:
    labels = [f"{label:g}" for label in np.unique(y)[:6]]
    return "{" + ", ".join(labels[:5] + ["…"] * (len(labels) > 5)) + "}"
