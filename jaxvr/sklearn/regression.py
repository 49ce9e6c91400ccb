"""Least squares, with l2, l1, both or neither."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from sklearn.base import MultiOutputMixin, RegressorMixin

from jaxvr import checks, penalties
from jaxvr.hardware import pad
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
        offset: Any = None,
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
                    offset=None if offset is None else pad(offset, padded.shape[:1]),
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


class Lasso(ElasticNet):
    """`ElasticNet` with l1 alone."""

    l1_ratio = 1.0

    def __init__(
        self,
        alpha: float = 1.0,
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
        precompute: Any = False,
        selection: str = "cyclic",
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
        self.precompute = precompute
        self.selection = selection


class LinearRegression(MultiOutputMixin, LinearRegressor):
    """Least squares with no penalty. The fitted attributes are those of `Ridge`.

    With no more rows than columns it gives the coefficients of least norm. Otherwise, if columns
    are collinear, it gives one of the equally good fits.

    Args:
      positive: whether to keep the coefficients at or above 0.
    """

    def __init__(
        self,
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
        n_jobs: int | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, which may be an array, a data frame or a sparse matrix."""
        data = self._validate(X, y, sample_weight, y_numeric=True, multi_output=True)
        self._fit_columns(models.least_squares, data, 0, 0, self.positive)
        if np.count_nonzero(data[2]) <= self.n_features_in_ and not self.positive:
            self._keep_least_norm(data[0][data[2] > 0])
        return self

    def _keep_least_norm(self, X: Any) -> None:
        """Drop the part of the coefficients that these rows cannot see."""
        centre = np.ravel(X.mean(axis=0)) * self.fit_intercept
        operator = scipy.sparse.linalg.LinearOperator(
            X.shape, lambda v: X @ v - centre @ v, lambda u: X.T @ u - centre * u.sum(), dtype=float
        )
        options = {"atol": 1e-13, "btol": 1e-13, "conlim": 1e12, "iter_lim": 20 * X.shape[0] + 100}
        rows = np.atleast_2d(self.coef_)
        least = [scipy.sparse.linalg.lsqr(operator, operator @ row, **options)[0] for row in rows]
        coef = np.reshape(least, self.coef_.shape).astype(self.coef_.dtype)
        self.intercept_ += ((self.coef_ - coef) @ centre).astype(coef.dtype)
        self.coef_ = coef
