"""`LogisticRegressionCV`, against the installed scikit-learn's."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model as theirs
from sklearn.metrics import f1_score, make_scorer, recall_score

from jaxvr import sklearn as ours

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:The least populated class"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning"),
]
RNG = np.random.default_rng(0)
X = RNG.standard_normal((90, 4))
Y = (X[:, 0] + RNG.logistic(size=90) > 0.8).astype(int)
WORDS = np.array(["ham", "spam"])[Y]
CS = [0.01, 0.3, 10.0]


def both(y, weights=None, mine=None, **options):
    options = {"Cs": CS, "cv": 3, "scoring": "neg_log_loss", **options}
    given = {name: value for name, value in options.items() if value is not None}
    solver = "saga" if "l1_ratios" in given else "newton-cg"
    exact = {"solver": solver, "tol": 1e-11, "max_iter": 9999, "use_legacy_attributes": False}
    other = theirs.LogisticRegressionCV(**exact, **given).fit(X, y, weights)
    found = ours.LogisticRegressionCV(**given | (mine or {})).fit(X, y, weights)
    assert_allclose(found.scores_, other.scores_, atol=1e-5)
    assert_allclose([found.C_, 1 / found.alpha_], other.C_)
    assert_allclose(found.coef_, other.coef_, atol=1e-5)
    return found, other


@pytest.mark.parametrize("y", [Y + 1, WORDS], ids=["numbers", "words"])
@pytest.mark.parametrize("scoring", ["recall", "f1", "neg_brier_score", "roc_auc", "jaccard"])
def test_the_last_class_is_the_positive_one(y, scoring):
    found, other = both(y, scoring=scoring)
    if y is not WORDS:
        assert_allclose(found.score(X, y), other.score(X, y), atol=1e-6)
    elif scoring == "f1":
        assert found.score(X, y) == f1_score(y, found.predict(X), pos_label="spam")


@pytest.mark.parametrize("y", [Y + 1, WORDS], ids=["numbers", "words"])
def test_average_precision_does_not_depend_on_the_labels(y):
    # Before 1.10 scikit-learn's did, so it is given 0 and 1.
    found = ours.LogisticRegressionCV(Cs=CS, cv=3, scoring="average_precision").fit(X, y)
    assert_allclose(found.scores_, both(Y, scoring="average_precision")[1].scores_)


def test_a_scorer_may_name_its_own_class():
    scorer = make_scorer(recall_score, pos_label="ham")
    found = ours.LogisticRegressionCV(Cs=CS, cv=3, scoring=scorer).fit(X, WORDS)
    flipped, _ = both(1 - Y, scoring="recall")
    assert_allclose(found.scores_, flipped.scores_)


@pytest.mark.parametrize("weights", [None, RNG.uniform(0.5, 2, 90)], ids=["plain", "weighted"])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 5}], ids=str)
@pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss"])
def test_class_weights_in_the_scores(scoring, class_weight, weights):
    both(Y, weights, class_weight=class_weight, scoring=scoring)


@pytest.mark.parametrize("scoring", ["neg_brier_score", "d2_log_loss_score", "f1_macro"])
def test_a_class_missing_from_a_fold(scoring):
    both(np.r_[["rare"] * 2, WORDS[2:]], scoring=scoring)


def test_penalty_stands_for_a_ratio():
    # Where every coefficient is 0, their saga stops before the intercept is right.
    found, _ = both(Y, Cs=CS[1:], l1_ratios=(1.0,), mine={"penalty": "l1", "l1_ratios": (0.0,)})
    assert found.l1_ratio_ == 1


@pytest.mark.parametrize("grid", [{"Cs": None}, {"Cs": 10}, {"Cs": None, "alphas": [9, 3, 0.1]}])
def test_the_strength_without_a_refit(grid):
    if (
        "alphas" in grid
        and "alphas" not in inspect.signature(theirs.LogisticRegressionCV).parameters
    ):
        pytest.skip("this scikit-learn has no alphas")
    found, _ = both(Y, refit=False, cv=5, **grid)
    assert found.C_ not in found.Cs_
