"""Ridge, elastic-net and Poisson regression."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_tweedie_score

from jaxvr import checks, penalties
from jaxvr.newton.padding import pad
from jaxvr.problems import models
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.linear_params import LinearParams
from jaxvr.sklearn.base import LinearEstimator, as_number, elastic_net, fitting
from jaxvr.sklearn.padding import pad_matrix


class LinearRegressor(RegressorMixin, LinearEstimator):
    """One model for each column of y."""

    def predict(self, X: Any) -> np.ndarray:
        """The expected target of each row."""
        return self._linear_predictions(X)

    def _fit_columns(
        self,
        model: Callable[..., LinearModel],
        data: tuple,
        strength: Any,
        l1_ratio: float,
        positive: bool = False,
    ) -> Self:
        X, y, weights = data
        checks.require_choice("positive", positive, (False, True))
        y = y.toarray() if scipy.sparse.issparse(y) else y
        columns = y.reshape(len(y), -1).T
        if np.size(strength) not in (1, len(columns)):
            raise ValueError(
                f"alpha must be one number or one for each of the {len(columns)} targets, "
                f"not {np.size(strength)}"
            )
        strengths = np.broadcast_to(np.ravel(strength), len(columns))
        starts, fits = self._last_fit(len(columns)), []
        with fitting():
            padded = pad_matrix(X)
            for k, column in enumerate(columns):
                problem = model(
                    padded,
                    pad(column, padded.shape[:1]),
                    **elastic_net(strengths[k], l1_ratio),
                    penalty=penalties.non_negative() if positive else None,
                    weights=pad(weights, padded.shape[:1]),
                    intercept=self.fit_intercept,
                )
                start = starts and LinearParams(starts.coef[k], starts.intercept[k])
                fits.append(self._solve(problem, start))
        coef, intercept, epochs = map(np.stack, zip(*fits, strict=True))
        coef, intercept = coef.astype(X.dtype), intercept.astype(X.dtype)
        self.coef_ = coef[0] if len(columns) == 1 else coef
        self.intercept_ = intercept[0] if y.ndim == 1 else intercept
        self.n_iter_ = int(epochs[0]) if len(columns) == 1 else epochs
        return self


class Ridge(MultiOutputMixin, LinearRegressor):
    """Minimises Σᵢ sᵢ·(zᵢ − yᵢ)² + alpha·‖w‖², for row weights s.

    Args:
      alpha: the penalty's strength: a number, or one for each column of y.
      positive: whether to keep the coefficients at or above 0.

    Attributes:
      coef_ (ndarray): of shape (d,), or (targets, d) if y has several columns.
      intercept_ (float | ndarray): one for each target.
      n_iter_ (int | ndarray): the epochs that were run for each target.

    Examples:
      >>> jaxvr.sklearn.Ridge(alpha=2.0).fit([[0], [1], [2]], [1, 3, 5]).coef_.round(6)
      array([1.])
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        copy_X: bool = True,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.copy_X = copy_X

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, which may be an array, a data frame or a sparse matrix."""
        alpha = checks.as_strength("alpha", self.alpha)
        data = self._validate(X, y, sample_weight, y_numeric=True, multi_output=True)
        return self._fit_columns(
            models.least_squares, data, alpha / data[2].sum(), 0, self.positive
        )


class ElasticNet(MultiOutputMixin, LinearRegressor):
    """Minimises the weighted mean of ½(z − y)² + alpha·((1 − l1_ratio)·‖w‖²/2 + l1_ratio·‖w‖₁).

    The fitted attributes are those of `Ridge`.

    Args:
      alpha: the penalty's strength.
      l1_ratio: the share of l1 in the penalty; 1 is the lasso.
      positive: whether to keep the coefficients at or above 0.

    Examples:
      >>> model = jaxvr.sklearn.ElasticNet(alpha=0.5, l1_ratio=1.0)
      >>> model.fit([[1, 0], [-1, 0], [0, 1], [0, -1]], [3, -3, 0.5, -0.5]).coef_.round(6)
      array([2., 0.])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        copy_X: bool = True,
        precompute: Any = False,
        selection: str = "cyclic",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.copy_X = copy_X
        self.precompute = precompute
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, which may be an array, a data frame or a sparse matrix."""
        penalty = as_number("alpha", self.alpha), as_number("l1_ratio", self.l1_ratio, most=1)
        data = self._validate(X, y, sample_weight, y_numeric=True, multi_output=True)
        return self._fit_columns(models.least_squares, data, *penalty, self.positive)


class PoissonRegressor(LinearRegressor):
    """Minimises the weighted mean of exp(z) − y·z, plus the penalty of `ElasticNet`.

    The fitted attributes are those of `Ridge`.

    Args:
      alpha: the penalty's strength.
      l1_ratio: the share of l1 in the penalty.

    Examples:
      >>> model = jaxvr.sklearn.PoissonRegressor(alpha=0).fit([[0], [1], [2]], [1, 2, 4])
      >>> model.predict([[3]]).round(6)
      array([8.])
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X and the non-negative counts or rates y."""
        penalty = as_number("alpha", self.alpha), as_number("l1_ratio", self.l1_ratio, most=1)
        data = self._validate(X, y, sample_weight, y_numeric=True)
        return self._fit_columns(models.poisson, data, *penalty)

    def predict(self, X: Any) -> np.ndarray:
        """The expected count of each row."""
        return np.exp(self._linear_predictions(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D², the share of the Poisson deviance that the model explains."""
        return d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags
