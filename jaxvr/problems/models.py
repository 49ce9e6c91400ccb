"""The linear models that users build.

Each minimises the weighted mean of a loss of z = Xw + intercept + offset,
plus (l2/2)‖w‖² + l1‖w‖₁ + penalty(w).
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxvr import checks, constants, matrices, staging
from jaxvr.problems import closures, losses
from jaxvr.problems.building import build
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.losses.vetting import require_sound
from jaxvr.problems.regulariser import as_regulariser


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
      X: the features, of shape (n, d): an array, a data frame, any scipy sparse matrix,
        JAX's BCOO or BCSR, or a `stream`. They are never modified.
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
    return build(
        losses.Squared(),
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
    """Logistic regression, with the loss log(1 + exp(z)) − yz for y from 0 to 1.

    y may hold the labels {0, 1}, {−1, 1} or booleans. It may also hold proportions, with their
    numbers of trials as `weights`. The other arguments are as in `least_squares`.
    """
    loss = losses.Logistic()
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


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
    loss = losses.Multinomial(checks.as_count("classes", classes, least=2) or 0)
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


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
    loss = links[link]
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def negative_binomial(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
    dispersion: Any = 1.0,
) -> LinearModel:
    """Regression for counts whose variance is μ + dispersion·μ², with the mean μ = exp(z).

    `dispersion` is given, not fitted. The other arguments are as in `least_squares`.
    """
    loss = losses.NegativeBinomial(checks.as_positive("dispersion", dispersion))
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def gamma(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
) -> LinearModel:
    """Regression for positive amounts, with the loss y/μ + log μ and the mean μ = exp(z).

    The variance is in proportion to μ². The arguments are as in `least_squares`.

    Examples:
      >>> coef, _ = jaxvr.solve(jaxvr.gamma([[1.0], [2.0]], [2.0, 4.0])).params
      >>> print(f"{jax.numpy.exp(coef[0]):.2f}")
      2.00
    """
    loss = losses.Gamma()
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


def tweedie(
    X: Any,
    y: Any,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = False,
    power: float = 1.5,
) -> LinearModel:
    """Regression for amounts that may be 0, with the mean μ = exp(z) and a variance ∝ μ^power.

    `power` is from 1, which is `poisson`, to 2, which is `gamma`. The other arguments are as in
    `least_squares`.
    """
    if staging.is_traced(power):
        raise TypeError("power chooses the loss, so it cannot be traced")
    if not 1 <= (power := checks.as_positive("power", power, zero=True)) <= 2:
        raise ValueError(f"power must be from 1 to 2, not {power:g}")
    if power in (1, 2):
        return (poisson if power == 1 else gamma)(X, y, l2, l1, penalty, weights, offset, intercept)
    loss = losses.Tweedie(power)
    return build(loss, X, y, as_regulariser(l2, l1, penalty), weights, offset, intercept)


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
    regulariser = as_regulariser(l2, l1, penalty)
    problem = build(
        _as_loss(loss, X, y), X, y, regulariser, weights, offset, intercept, wide_targets=True
    )
    if isinstance(loss, losses.Loss):
        require_sound(problem.row_loss, problem.y)
    return problem


def _as_loss(loss: Any, X: Any, y: Any) -> losses.Loss:
    if isinstance(loss, losses.Loss):
        return constants.as_pytree(loss)
    dtype, shape = checks.float_dtype(matrices.as_input(X).dtype), checks.as_array("y", y).shape[1:]
    z, row = (jax.ShapeDtypeStruct(s, dtype) for s in ((), () if shape == (1,) else shape))
    if (shape := jax.eval_shape(lambda z, y: loss(z, y), z, row).shape) != ():
        raise ValueError(f"loss must return one number for a row, not an array of shape {shape}")
    function, captured = closures.hoist(constants.as_pytree(loss), z, row)
    return losses.Custom(function, (captured,) if captured else ())
