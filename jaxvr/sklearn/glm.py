"""Poisson, gamma and Tweedie regression."""

import functools
from typing import Any, Self

import numpy as np
from sklearn.metrics import d2_tweedie_score

from jaxvr import checks
from jaxvr.problems import models
from jaxvr.sklearn.base import as_number
from jaxvr.sklearn.regression import LinearRegressor


class GeneralizedRegressor(LinearRegressor):
    """A model of the Tweedie family. An `offset` is added to z, as log(exposure) is."""

    alpha: float
    l1_ratio: float
    power: float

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit to the rows of X, which may be an array, a data frame or a sparse matrix."""
        penalty = as_number("alpha", self.alpha), as_number("l1_ratio", self.l1_ratio, most=1)
        model = self._model()
        data = self._validate(X, y, sample_weight, y_numeric=True)
        return self._fit_columns(model, data, *penalty, offset=_as_offset(offset, len(data[1])))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The expected target of each row."""
        z = self._linear_predictions(X)
        z = z if offset is None else z + _as_offset(offset, len(z))
        return np.exp(z) if self.power else z

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """D², the share of the deviance that the model explains."""
        means = self.predict(X, offset)
        return d2_tweedie_score(y, means, sample_weight=sample_weight, power=self.power)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.power != 0
        return tags

    def _model(self) -> Any:
        return functools.partial(models.tweedie, power=self.power)


class PoissonRegressor(GeneralizedRegressor):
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

    power = 1


class GammaRegressor(GeneralizedRegressor):
    """`PoissonRegressor` with the loss y·exp(−z) + z, for positive amounts."""

    power = 2


class TweedieRegressor(GeneralizedRegressor):
    """`PoissonRegressor` for a variance in proportion to the mean to a `power`.

    Args:
      power: 0 for least squares, or from 1 to 2, which have the log link.
      link: "auto", or the link that the power has: "identity" or "log".
    """

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        link: str = "auto",
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.power = power
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.link = link
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

    def _model(self) -> Any:
        checks.require_choice("link", self.link, ("auto", "log" if self.power else "identity"))
        return super()._model() if self.power else models.least_squares


def _as_offset(offset: Any, n: int) -> Any:
    if offset is None:
        return None
    offset = np.full(n, offset) if np.isscalar(offset) else checks.as_column("offset", offset, n)
    return checks.require_rows("offset", offset, np.isfinite(offset), "be finite")
