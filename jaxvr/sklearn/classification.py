"""Logistic regression for any labels."""

from typing import Any, Self

import numpy as np
import scipy.special
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxvr import checks
from jaxvr.newton.padding import pad
from jaxvr.problems import models
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.linear_params import LinearParams
from jaxvr.sklearn.base import LinearEstimator, as_number, elastic_net, fitting
from jaxvr.sklearn.padding import pad_matrix


class LinearClassifier(ClassifierMixin, LinearEstimator):
    """One logistic model for two classes, and a softmax for more."""

    class_weight: Any

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of `classes_[1]`, or with more classes a score for each."""
        z = self._linear_predictions(X)
        return z[:, 0] if z.shape[1] == 1 else z

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return scipy.special.softmax(self._logits(X), axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to 0."""
        return scipy.special.log_softmax(self._logits(X), axis=1)

    def _logits(self, X: Any) -> np.ndarray:
        z = self._linear_predictions(X)
        return np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z

    def _encode(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place in `classes_`, and its weight times that of its class."""
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if self.class_weight is not None:
            with np.errstate(divide="ignore"):  # "balanced", for a class with no weight at all
                by_class = compute_class_weight(
                    self.class_weight, classes=self.classes_, y=y, sample_weight=weights
                )
            by_row = np.where(weights > 0, by_class[labels], 0)
            weights = weights * checks.as_strength("class_weight", by_row)
        self._require_two_classes(labels, weights, "y")
        return labels, weights

    def _require_two_classes(self, labels: np.ndarray, weights: np.ndarray, where: str) -> None:
        present = self.classes_[np.bincount(labels, weights, len(self.classes_)) > 0]
        if len(present) < 2:
            raise ValueError(
                f"{where} needs more than one class of non-zero weight, but has {present.tolist()}"
            )

    def _problem(
        self, X: Any, labels: np.ndarray, weights: np.ndarray, **l2_l1: Any
    ) -> LinearModel:
        X, classes = pad_matrix(X), len(self.classes_)
        labels, weights = pad(labels, X.shape[:1]), pad(weights, X.shape[:1])
        options = {"weights": weights, "intercept": self.fit_intercept, **l2_l1}
        if classes == 2:
            return models.logistic(X, labels, **options)
        return models.multinomial(X, labels, classes=classes, **options)

    def _keep(self, coef: np.ndarray, intercept: np.ndarray, dtype: Any) -> None:
        self.coef_ = np.array(coef, dtype, ndmin=2, order="C")
        self.intercept_ = np.array(intercept, dtype, ndmin=1)


class LogisticRegression(LinearClassifier):
    """Minimises C·Σᵢ sᵢ·lossᵢ + (1 − l1_ratio)·‖w‖²/2 + l1_ratio·‖w‖₁, for row weights s.

    Args:
      penalty: "l2", "l1" or None, in place of `l1_ratio` or an infinite `C`.
      C: the inverse of the penalty's strength; `np.inf` for none.
      alpha: 1/C, as scikit-learn has it from 1.10. Give one or the other.
      l1_ratio: the share of l1 in the penalty.
      class_weight: a dict from class to weight, or "balanced".

    Attributes:
      classes_ (ndarray): the sorted labels.
      coef_ (ndarray): of shape (1, d) for two classes, and (classes, d) for more.
      intercept_ (ndarray): one for each row of `coef_`.
      n_iter_ (ndarray): the epochs that were run, of shape (1,).

    Examples:
      >>> model = jaxvr.sklearn.LogisticRegression().fit([[0], [1], [3], [4]], list("aabb"))
      >>> model.predict([[0.5], [5.0]]).tolist()
      ['a', 'b']
    """

    def __init__(
        self,
        penalty: str | None = "elasticnet",
        *,
        C: float = 1.0,
        alpha: float | None = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X, which may be an array, a data frame or a sparse matrix."""
        alpha, l1_ratio = self._penalty()
        X, y, weights = self._validate(X, y, sample_weight)
        labels, weights = self._encode(y, weights)
        binary = len(self.classes_) == 2
        start = self._last_fit(1 if binary else len(self.classes_))
        if start is not None and binary:
            start = LinearParams(start.coef[0], start.intercept[0])
        with fitting():
            strengths = elastic_net(alpha / weights.sum(), l1_ratio)
            problem = self._problem(X, labels, weights, **strengths)
            coef, intercept, epochs = self._solve(problem, start)
        self._keep(coef, intercept, X.dtype)
        self.n_iter_ = epochs.reshape(1)
        return self

    def _penalty(self) -> tuple[float, float]:
        checks.require_choice("penalty", self.penalty, ("elasticnet", "l2", "l1", None))
        l1_ratio = as_number("l1_ratio", 0 if self.l1_ratio is None else self.l1_ratio, most=1)
        if self.alpha is not None and self.C != 1:
            raise ValueError(f"give C or alpha = 1/C, not both: got {self.C} and {self.alpha}")
        alpha = as_number("alpha", inverse("C", self.C) if self.alpha is None else self.alpha)
        if self.penalty is None:
            return 0.0, 0.0
        return alpha, {"l2": 0.0, "l1": 1.0}.get(self.penalty, l1_ratio)


def inverse(name: str, C: Any) -> np.ndarray:
    """The strength 1/C."""
    array = np.asarray(checks.as_array(name, C), float)
    if not (array > 0).all():
        raise ValueError(f"{name} must be above 0, not {C!r}; np.inf means no penalty")
    return 1 / array
