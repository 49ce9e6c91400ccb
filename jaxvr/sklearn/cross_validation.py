"""Logistic regression that chooses its penalty by cross-validation, in one sweep."""

import numbers
from typing import Any, Self

import numpy as np
import sklearn
from sklearn.model_selection import check_cv

import jaxvr
from jaxvr import checks
from jaxvr.problems.linear import LinearModel
from jaxvr.sklearn.base import FOLD_TOL, as_number, fitting, penalised
from jaxvr.sklearn.classification import LinearClassifier, LogisticRegression, inverse
from jaxvr.sklearn.scoring import as_scorer, names_classes, with_defaults

# From 1.10 scikit-learn counts `class_weight` in the scores, and its default grid is of alphas.
_AS_IN_1_10 = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10)


class LogisticRegressionCV(LinearClassifier):
    """`LogisticRegression` at the best C and l1_ratio of a grid. The folds share one copy of X.

    Args:
      Cs: the values of C, or how many to spread evenly in the logarithm from 1e-4 to 1e4; 10
        if None.
      alphas: the values of 1/C, as scikit-learn has them from 1.10. Give one or the other.
      l1_ratios: the shares of l1 to try.
      penalty: "l2" or "l1", in place of `l1_ratios`.
      cv: a number of stratified folds (5 if None), a splitter, or (train, test) pairs.
      scoring: a scorer or its name, such as "neg_log_loss"; accuracy if None. Of two classes
        the last is the positive one.
      refit: whether to fit all rows at the best point, or else average each fold's best fit.
      class_weight: a dict from class to weight, or "balanced".
      use_legacy_attributes: must be False: the attributes have scikit-learn's newer shapes.

    Attributes:
      C_ (float): the chosen value. `alpha_` and `l1_ratio_` are the others.
      Cs_ (ndarray): the grid, with `alphas_` and `l1_ratios_`.
      scores_ (ndarray): of shape (folds, l1_ratios, Cs), as is `n_iter_`.
      coefs_paths_ (ndarray): the `coef_` of each such fit, with any intercept as a last column.

    Examples:
      >>> X, y = np.arange(12.0)[:, None], [0, 0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 1]
      >>> model = jaxvr.sklearn.LogisticRegressionCV(Cs=[1e-4, 0.1], cv=3, scoring="neg_log_loss")
      >>> model.fit(X, y).C_
      0.1
    """

    def __init__(
        self,
        *,
        Cs: Any = None,
        alphas: Any = None,
        l1_ratios: Any = (0.0,),
        penalty: str = "elasticnet",
        cv: Any = None,
        scoring: Any = None,
        refit: bool = True,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float = 1e-11,
        max_iter: int | None = None,
        solver: Any = "auto",
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        use_legacy_attributes: bool = False,
    ) -> None:
        self.Cs = Cs
        self.alphas = alphas
        self.l1_ratios = l1_ratios
        self.penalty = penalty
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.solver = solver
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.use_legacy_attributes = use_legacy_attributes

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Score the grid on each fold, and keep the best model. Weights count in the scores too."""
        checks.require_choice("use_legacy_attributes", self.use_legacy_attributes, (False,))
        checks.require_choice("refit", self.refit, (False, True))
        self._lay_out_grid()
        X, y, row_weights = self._validate(X, y, sample_weight)
        labels, weights = self._encode(y, row_weights)
        scorer, classes = self._fold_scorer()
        by_class = _AS_IN_1_10 and self.class_weight is not None
        score_weights = weights if by_class else None if sample_weight is None else row_weights
        folds = list(check_cv(self.cv, y, classifier=True).split(X, y))
        for k, (train, _) in enumerate(folds):
            self._require_two_classes(
                labels[train], weights[train], f"the training part of fold {k}"
            )

        with fitting():
            problem = self._problem(X, labels, weights)
            paths = [self._path(problem, folds, 1 / weights.sum(), r) for r in self.l1_ratios_]
            coefs, intercepts, self.n_iter_ = (np.stack(a, 1) for a in zip(*paths, strict=True))
            self.scores_ = np.empty(self.n_iter_.shape)
            for k, (_, test) in enumerate(folds):
                given = {} if score_weights is None else {"sample_weight": score_weights[test]}
                self.scores_[k] = self._scores(
                    scorer, classes, coefs[k], intercepts[k], X[test], classes[labels[test]], given
                )

            # Ties go to the earlier C, and then to the earlier l1_ratio.
            scores = np.asarray(np.nan_to_num(self.scores_, nan=-np.inf)).swapaxes(1, 2)
            scores = scores.sum(axis=0, keepdims=True) if self.refit else scores
            c, r = np.unravel_index(
                scores.reshape(len(scores), -1).argmax(axis=1), scores.shape[1:]
            )
            self.C_, self.alpha_ = self._mean_strength(c)
            self.l1_ratio_ = float(self.l1_ratios_[r].mean())
            if self.refit:
                best = penalised(problem, self.alpha_ / weights.sum(), self.l1_ratio_)
                coef, intercept, _ = self._solve(best, None)
            else:
                coef, intercept = (a[range(len(folds)), r, c].mean(0) for a in (coefs, intercepts))
        self._keep(coef, intercept, X.dtype)
        coefs = coefs.reshape(*self.n_iter_.shape, *self.coef_.shape)
        columns = [coefs] + [intercepts.reshape(*coefs.shape[:-1], 1)] * self.fit_intercept
        self.coefs_paths_ = np.concatenate(columns, axis=-1)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The score that `scoring` names."""
        given = {} if sample_weight is None else {"sample_weight": sample_weight}
        scorer = as_scorer(self.scoring)
        if len(self.classes_) == 2 and 1 not in self.classes_.tolist():  # the metrics' default
            scorer = with_defaults(scorer, pos_label=self.classes_[1])
        if getattr(scorer, "_response_method", "predict") != "predict":
            scorer = with_defaults(scorer, labels=self.classes_)
        return scorer(self, X, y, **given)

    def _lay_out_grid(self) -> None:
        checks.require_choice("penalty", self.penalty, ("elasticnet", "l2", "l1"))
        Cs: Any = 10 if self.Cs is None else self.Cs
        if self.alphas is not None and not np.array_equal(Cs, 10):
            raise ValueError(f"give Cs or alphas = 1/Cs, not both: got {self.Cs} and {self.alphas}")
        name, grid = ("Cs", Cs) if self.alphas is None else ("alphas", self.alphas)
        if isinstance(grid, numbers.Integral):
            name, grid = "Cs", np.logspace(-4, 4, checks.as_count(name, grid))
        ratios = (0.0,) if self.l1_ratios is None else self.l1_ratios
        ratios = {"l2": (0.0,), "l1": (1.0,)}.get(self.penalty, ratios)
        for what, values in ((name, grid), ("l1_ratios", ratios)):
            if np.ndim(values) != 1 or not np.size(values):
                raise ValueError(f"{what} must be a list of one or more numbers, not {values!r}")
        self.alphas_ = inverse(name, grid) if name == "Cs" else checks.as_strength(name, grid)
        with np.errstate(divide="ignore"):
            self.Cs_ = np.array(grid, float) if name == "Cs" else 1 / self.alphas_
        self.l1_ratios_ = np.array([as_number("each of l1_ratios", r, most=1) for r in ratios])

    def _fold_scorer(self) -> tuple[Any, np.ndarray]:
        """The scorer, and the labels by which it knows the classes: as in scikit-learn, 0, 1, …."""
        scorer = as_scorer(self.scoring)
        classes = self.classes_ if names_classes(scorer) else np.arange(len(self.classes_))
        positive = {"pos_label": classes[1]} if len(classes) == 2 else {}
        return with_defaults(scorer, labels=classes, **positive), classes

    def _mean_strength(self, places: np.ndarray) -> tuple[float, float]:
        """C and alpha = 1/C, averaged over these places in whichever the grid was given in."""
        in_alphas = self.alphas is not None or (self.Cs is None and _AS_IN_1_10)
        mean = (self.alphas_ if in_alphas else self.Cs_)[places].mean()
        if len(set(places)) == 1:  # exactly the grid's values
            return float(self.Cs_[places[0]]), float(self.alphas_[places[0]])
        with np.errstate(divide="ignore"):
            return (float(1 / mean), float(mean)) if in_alphas else (float(mean), float(1 / mean))

    def _path(self, problem: LinearModel, folds: list, unit: float, l1_ratio: float) -> tuple:
        """What `_solve` returns, for each fold and each C."""
        options = self._options(problem)
        options["tol"] = max(options["tol"], FOLD_TOL * self.refit)
        results = jaxvr.sweep(
            penalised(problem, unit, l1_ratio),
            folds=folds,
            scale=self.alphas_,
            summed_loss=True,
            keep_state=False,
            **options,
        )
        return self._unpack(problem, results)

    def _scores(
        self,
        scorer: Any,
        classes: np.ndarray,
        coefs: np.ndarray,
        intercepts: np.ndarray,
        X: Any,
        y: Any,
        given: dict,
    ) -> np.ndarray:
        """One fold's score at each point of the grid."""
        scores = np.empty((len(self.l1_ratios_), len(self.Cs_)))
        for r, c in np.ndindex(scores.shape):
            model = LogisticRegression(C=float(self.Cs_[c]), l1_ratio=float(self.l1_ratios_[r]))
            model.classes_, model.n_features_in_ = classes, self.n_features_in_
            model._keep(coefs[r, c], intercepts[r, c], X.dtype)
            with sklearn.config_context(assume_finite=True):
                scores[r, c] = scorer(model, X, y, **given)
        return scores
