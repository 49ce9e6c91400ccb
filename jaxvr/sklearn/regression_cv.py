"""Least squares that chooses its penalty by cross-validation, in one sweep."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv

import jaxvr
from jaxvr import checks, penalties
from jaxvr.hardware import pad
from jaxvr.problems.linear import LinearModel
from jaxvr.sklearn.base import FOLD_TOL, as_number, fitting, penalised
from jaxvr.sklearn.padding import pad_matrix
from jaxvr.sklearn.regression import LinearRegressor, Ridge
from jaxvr.sweeps.grids import NoPath


class CrossValidated(LinearRegressor):
    cv: Any
    positive: bool

    def _problem(self, X: Any, y: np.ndarray, weights: np.ndarray) -> LinearModel:
        checks.require_choice("positive", self.positive, (False, True))
        padded, penalty = pad_matrix(X), penalties.non_negative() if self.positive else None
        y, weights = (pad(rows, padded.shape[:1]) for rows in (y, weights))
        options = {"penalty": penalty, "weights": weights, "intercept": self.fit_intercept}
        return jaxvr.least_squares(padded, y, **options)  # type: ignore[arg-type]

    def _path(self, problem: LinearModel, **axes: Any) -> jaxvr.Sweep:
        options = self._options(problem)
        options["tol"] = max(options["tol"], FOLD_TOL)
        return jaxvr.sweep(problem, keep_state=False, **axes, **options)


class ElasticNetCV(CrossValidated):
    """`ElasticNet` at the alpha and l1_ratio with the least held-out squared error.

    Args:
      l1_ratio: the share of l1 in the penalty, or a list of shares to try.
      eps: the least alpha over the greatest, which makes every coefficient 0.
      alphas: the values of alpha, or how many to spread evenly in the logarithm.
      cv: a number of folds (5 if None), a splitter, or (train, test) pairs.
      positive: whether to keep the coefficients at or above 0.

    Attributes:
      alpha_ (float): the chosen value, with `l1_ratio_`. The rest are as for `Ridge`.
      alphas_ (ndarray): the grid, from strong to weak; a row for each of several l1_ratios.
      mse_path_ (ndarray): of shape (alphas, folds), after any axis of several l1_ratios.
    """

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        cv: Any = None,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        copy_X: bool = True,
        precompute: Any = False,
        selection: str = "cyclic",
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.copy_X = copy_X
        self.precompute = precompute
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Score the grid on each fold, and fit all rows at its best point."""
        ratios = [as_number("l1_ratio", ratio, most=1) for ratio in np.ravel(self.l1_ratio)]
        X, y, weights = self._validate(X, y, sample_weight, y_numeric=True)
        folds = list(check_cv(self.cv).split(X, y))
        with fitting():
            problem = self._problem(X, y, weights)
            grids, errors = self._grids(problem, ratios), []
            for ratio, grid in zip(ratios, grids, strict=True):
                results = self._path(penalised(problem, 1, ratio), scale=grid, folds=folds)
                self._unpack(problem, results)  # It warns if a fit has not converged.
                errors.append(2 * np.asarray(results.validation_loss))
            r, a = np.unravel_index(np.mean(errors, axis=2).argmin(), grids.shape)
            self.alpha_, self.l1_ratio_ = float(grids[r, a]), ratios[r]
            coef, intercept, epochs = self._solve(penalised(problem, self.alpha_, ratios[r]), None)
        self.coef_, self.intercept_ = coef.astype(X.dtype), intercept.astype(X.dtype)[()]
        self.alphas_ = grids if len(ratios) > 1 and np.ndim(self.alphas) == 0 else grids[0]
        self.mse_path_, self.n_iter_ = np.squeeze(errors), int(epochs)
        return self

    def _grids(self, problem: LinearModel, ratios: list[float]) -> np.ndarray:
        if not isinstance(self.alphas, numbers.Integral):
            return np.tile(-np.sort(-_as_alphas(self.alphas)), (len(ratios), 1))
        if not all(ratios):
            raise ValueError("alphas must be a list if l1_ratio is 0, since no alpha gives zeros")
        size = checks.as_count("alphas", self.alphas)
        try:
            grid = jaxvr.penalty_grid(problem, size, self.eps)
        except NoPath:  # Every alpha gives the null model, so take scikit-learn's stand-in.
            return np.full((len(ratios), size), np.finfo(float).resolution)
        return grid / np.array(ratios)[:, None]


class LassoCV(ElasticNetCV):
    """`ElasticNetCV` with l1 alone.

    Examples:
      >>> X = np.random.default_rng(0).standard_normal((40, 3))
      >>> jaxvr.sklearn.LassoCV(alphas=[0.001, 1.0]).fit(X, 2 * X[:, 0]).alpha_
      0.001
    """

    l1_ratio = 1.0

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        cv: Any = None,
        fit_intercept: bool = True,
        positive: bool = False,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        copy_X: bool = True,
        precompute: Any = False,
        selection: str = "cyclic",
    ) -> None:
        self.eps = eps
        self.alphas = alphas
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.copy_X = copy_X
        self.precompute = precompute
        self.selection = selection


class RidgeCV(CrossValidated):
    """`Ridge` at the alpha with the best held-out score.

    Args:
      alphas: the values to try.
      cv: a number of folds, a splitter, or (train, test) pairs. None means 5 folds, where
        scikit-learn leaves out one row at a time.
      scoring: a scorer or its name. If None it is R², or with cv=None the negative squared error.
      alpha_per_target: whether each column of y gets its own alpha.

    Attributes:
      alpha_ (float | ndarray): the chosen value, with `best_score_`. The rest are as for `Ridge`.
    """

    positive = warm_start = False

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        alpha_per_target: bool = False,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.alpha_per_target = alpha_per_target
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Score each alpha on each fold, and fit all rows at the best."""
        checks.require_choice("alpha_per_target", self.alpha_per_target, (False, True))
        data = X, y, weights = self._validate(
            X, y, sample_weight, y_numeric=True, multi_output=True
        )
        alphas, folds = _as_alphas(self.alphas), list(check_cv(self.cv).split(X, y))
        columns = y.reshape(len(y), -1).T
        with fitting():
            problem = self._problem(X, columns[0], weights)
            axes = {
                "l2": alphas / weights.sum(),
                "folds": folds,
                "y": pad(columns.T, (problem.n,)).T,
            }
            coefs, intercepts, _ = self._unpack(
                problem, self._path(problem, summed_loss=True, **axes)
            )

        scorer = get_scorer(self.scoring or ("neg_mean_squared_error" if self.cv is None else "r2"))
        groups = np.arange(len(columns)).reshape((-1, 1) if self.alpha_per_target else (1, -1))
        scores, model = np.empty((len(groups), len(alphas), len(folds))), Ridge()
        for k, (_, test) in enumerate(folds):
            rows, given = X[test], {} if sample_weight is None else {"sample_weight": weights[test]}
            for g, a in np.ndindex(scores.shape[:2]):
                model.coef_, model.intercept_ = (p[a, k, groups[g]] for p in (coefs, intercepts))
                scores[g, a, k] = scorer(model, rows, columns[groups[g]][:, test].T, **given)
        means = np.nan_to_num(scores.mean(axis=2), nan=-np.inf)
        self.alpha_, self.best_score_ = (
            alphas[means.argmax(axis=1)].squeeze()[()],
            means.max(axis=1).squeeze()[()],
        )
        return self._fit_columns(jaxvr.least_squares, data, self.alpha_ / weights.sum(), 0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _as_alphas(alphas: Any) -> np.ndarray:
    if (alphas := np.atleast_1d(checks.as_strength("alphas", alphas))).ndim > 1 or not alphas.size:
        raise ValueError(f"alphas must be a list of one or more numbers, not shape {alphas.shape}")
    return alphas
