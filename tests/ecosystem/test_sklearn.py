"""The estimators, against scikit-learn's own checks and its own solvers."""

import inspect
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model as theirs
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxvr import sklearn as ours
from jaxvr.sklearn import padding
from tests.data import model

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
HAS_ALPHA = "alpha" in inspect.signature(theirs.LogisticRegression).parameters
CS = [0.01, 3.0]


def data(kind, **options):
    found = model(kind, **options)
    return found.X, found.y, found.weights


def their_logistic(C, **options):
    strength = {"alpha": 1 / C} if HAS_ALPHA else {"C": C}
    solver = "saga" if options.get("l1_ratio") else "newton-cg"
    return theirs.LogisticRegression(**strength, solver=solver, tol=1e-12, max_iter=9999, **options)


def assert_same_fit(mine, other, atol=1e-7):
    for name in ("coef_", "intercept_"):
        assert isinstance(getattr(mine, name), np.ndarray | np.floating)
        assert np.shape(getattr(mine, name)) == np.shape(getattr(other, name))
        assert_allclose(getattr(mine, name), getattr(other, name), atol=atol)


@pytest.mark.parametrize(
    "estimator",
    [
        ours.LogisticRegression(),
        ours.Ridge(),
        ours.ElasticNet(),
        ours.PoissonRegressor(),
        ours.Lasso(),
        ours.LinearRegression(),
        ours.GammaRegressor(),
        ours.TweedieRegressor(power=1.5),
        pytest.param(ours.ElasticNetCV(alphas=2, eps=0.01, cv=2), marks=pytest.mark.exhaustive),
        pytest.param(ours.LassoCV(alphas=2, eps=0.01, cv=2), marks=pytest.mark.exhaustive),
        pytest.param(ours.RidgeCV(alphas=CS, cv=2), marks=pytest.mark.exhaustive),
        pytest.param(ours.LogisticRegressionCV(Cs=CS, cv=3), marks=pytest.mark.exhaustive),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator, on_skip=None)


@given(
    kind=st.sampled_from(["logistic", "multinomial"]),
    seed=st.integers(0, 999),
    C=st.sampled_from([0.01, 1.0, 100.0]),
    class_weight=st.sampled_from([None, "balanced", {"b": 3.0}]),
)
def test_logistic_regression_has_their_coefficients(kind, seed, C, class_weight):
    X, y, weights = data(kind, n=100 + seed % 50, seed=seed)
    y = np.array(["c", "b", "a"])[y.astype(int)]
    mine = ours.LogisticRegression(C=C, class_weight=class_weight).fit(X, y, weights)
    other = their_logistic(C, class_weight=class_weight).fit(X, y, weights)
    assert_same_fit(mine, other, atol=1e-5)
    assert_allclose(mine.predict_proba(X), other.predict_proba(X), atol=1e-6)
    assert_array_equal(mine.predict(X), other.predict(X))


def test_both_spellings_of_an_l1_penalty_have_their_zeros():
    X, y, _ = data("logistic")
    other = their_logistic(0.05, l1_ratio=1.0, random_state=0).fit(X, y)
    assert 0 < np.count_nonzero(other.coef_) < 6
    for options in ({"C": 0.05, "penalty": "l1", "solver": "saga"}, {"alpha": 20, "l1_ratio": 1}):
        mine = ours.LogisticRegression(**options).fit(X, y)
        assert_same_fit(mine, other, atol=1e-6)
        assert_array_equal(mine.coef_ == 0, other.coef_ == 0)


@pytest.mark.parametrize("options", [{"C": np.inf}, {"penalty": None}, {"alpha": 0}], ids=str)
def test_no_penalty(options):
    unpenalised = model("logistic", l2=0.0)
    mine = ours.LogisticRegression(**options).fit(unpenalised.X, unpenalised.y, unpenalised.weights)
    assert_allclose(mine.coef_[0], unpenalised.solution()[0], atol=1e-8)


@pytest.mark.parametrize(
    ("name", "options", "targets"),
    [
        ("Ridge", {"alpha": 30.0}, None),
        ("Ridge", {"alpha": 0.0}, 1),
        ("Ridge", {"alpha": np.array([1.0, 100.0])}, 2),
        ("ElasticNet", {"alpha": 0.2, "l1_ratio": 0.7}, None),
        ("ElasticNet", {"alpha": 0.2, "l1_ratio": 1.0}, 2),
        ("ElasticNet", {"alpha": 0.01, "positive": True, "fit_intercept": False}, None),
        ("PoissonRegressor", {"alpha": 0.1, "solver": "newton-cholesky"}, None),
    ],
    ids=str,
)
def test_regressors_have_their_coefficients_and_scores(name, options, targets):
    X, y, weights = data("poisson" if name == "PoissonRegressor" else "least_squares")
    y = y if targets is None else np.c_[y, y**2][:, :targets]
    mine = getattr(ours, name)(**options).fit(X, y, weights)
    other = getattr(theirs, name)(**options, tol=1e-13).fit(X, y, weights)
    assert_same_fit(mine, other)
    assert_allclose(mine.predict(X), other.predict(X), atol=1e-6)
    assert_allclose(mine.score(X, y, weights), other.score(X, y, weights), atol=1e-7)


@pytest.mark.parametrize("refit", [True, False])
def test_cross_validation_equals_a_loop_over_their_fits(refit):
    X, y, weights = data("logistic")
    mine = ours.LogisticRegressionCV(Cs=CS, cv=3, scoring="neg_log_loss", refit=refit)
    mine.fit(X, y, weights)
    assert mine.coefs_paths_.shape == (3, 1, 2, 1, 7)
    for k, (train, test) in enumerate(StratifiedKFold(3).split(X, y)):
        for c, C in enumerate(CS):
            other = their_logistic(C).fit(X[train], y[train], weights[train])
            logs = other.predict_log_proba(X[test])[range(len(test)), y[test].astype(int)]
            assert_allclose(mine.scores_[k, 0, c], np.average(logs, weights=weights[test]), 1e-5)
            assert_allclose(mine.coefs_paths_[k, 0, c, :, :-1], other.coef_, atol=1e-5)
    scores = mine.scores_[:, 0]
    if refit:
        assert CS[scores.mean(axis=0).argmax()] == mine.C_
        assert_same_fit(mine, their_logistic(mine.C_).fit(X, y, weights), atol=1e-6)
    else:
        best = mine.coefs_paths_[range(3), 0, scores.argmax(axis=1)]
        assert_allclose(np.c_[mine.coef_, mine.intercept_], best.mean(axis=0))


def test_a_grid_search_of_a_pipeline_on_uneven_folds_compiles_nothing_more(compilations):
    X, y, _ = data("logistic", n=203, d=9)
    table = pd.DataFrame(X, columns=list("abcdefghi"))
    ours.LogisticRegression().fit(X[:50, :2], y[:50])
    compilations.clear()
    steps = make_pipeline(StandardScaler(), ours.LogisticRegression()).set_output(
        transform="pandas"
    )
    search = GridSearchCV(steps, {"logisticregression__C": [1e-5, 1]}).fit(table, y)
    assert not compilations
    assert search.best_params_ == {"logisticregression__C": 1}
    assert list(search.best_estimator_[-1].feature_names_in_) == list(table)
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(table), search.predict(table))


def test_float64_is_solved_in_float64_and_the_setting_is_left_alone(x64_off):
    X, y, _ = data("least_squares")
    assert_same_fit(ours.Ridge().fit(X, y), theirs.Ridge().fit(X, y), atol=1e-10)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("container", "dtype"), [(np.asarray, np.float32), (scipy.sparse.csc_matrix, np.float64)]
)
def test_large_input_keeps_its_format_and_dtype(container, dtype):
    X, y, weights = data("least_squares", n=2001, d=67, density=0.1, dtype=dtype)
    mine = ours.Ridge().fit(container(X), y, weights)
    assert mine.coef_.dtype == dtype
    exact = theirs.Ridge().fit(X.astype(float), y.astype(float), weights.astype(float))
    assert_same_fit(mine, exact, atol=1e-4 if dtype == np.float32 else 1e-9)


@given(n=st.integers(1, 10**8), d=st.integers(1, 10**6))
def test_padding_is_small_or_slight(n, d):
    rows, columns = padding.padded_shape(n, d)
    assert rows >= n
    assert columns >= d
    assert rows * columns <= 2**17 or (rows <= max(n + 31, 1.032 * n) and columns <= 1.032 * d)


def test_a_warm_start_carries_on_and_too_few_epochs_warn():
    X, y, _ = data("logistic")
    estimator = ours.LogisticRegression(warm_start=True)
    cold = estimator.fit(X, y).n_iter_[0]
    assert estimator.fit(X, y).n_iter_[0] < cold
    with pytest.warns(ConvergenceWarning, match="LogisticRegression did not converge"):
        ours.LogisticRegression(max_iter=1).fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (ours.LogisticRegression(C=0), "C must be above 0"),
        (ours.LogisticRegression(C=2, alpha=2), "not both"),
        (ours.LogisticRegression(l1_ratio=2), "l1_ratio must be one number from 0 to 1"),
        (ours.LogisticRegression(penalty="l3"), "penalty must be one of"),
        (ours.LogisticRegression(class_weight={0: 0, 1: 1}), "more than one class"),
        (ours.Ridge(alpha=-1), "alpha must be finite and non-negative"),
        (ours.Ridge(alpha=[1, 2]), "alpha must be one number or one for each of the 1 targets"),
        (ours.ElasticNet(max_iter=0), "max_iter must be a whole number"),
        (ours.PoissonRegressor(tol=-1), "tol must be finite and non-negative"),
        (ours.LogisticRegressionCV(Cs=[]), "Cs must be a list"),
        (ours.LogisticRegressionCV(cv=[([0], [1])]), "training part of fold 0 needs more than one"),
    ],
)
def test_bad_parameters_are_named(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*data("logistic")[:2])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lasso", {"alpha": 0.05, "tol": 1e-12}),
        ("LinearRegression", {}),
        ("GammaRegressor", {"alpha": 0.1, "tol": 1e-12}),
        ("TweedieRegressor", {"power": 1.5, "alpha": 0.1, "tol": 1e-12}),
        ("TweedieRegressor", {"tol": 1e-12}),
        ("LassoCV", {"alphas": 4, "eps": 0.01, "cv": 3, "tol": 1e-12}),
        ("ElasticNetCV", {"l1_ratio": [0.2, 0.9], "alphas": 3, "cv": 2, "tol": 1e-12}),
        ("RidgeCV", {"alphas": [0.1, 30, 3000], "cv": 3}),
    ],
)
def test_regressors_match_scikit_learns(name, options):
    X, y, weights = data("poisson")
    mine, other = (getattr(m, name)(**options).fit(X, y + 1, weights) for m in (ours, theirs))
    assert_same_fit(mine, other, atol=1e-6)
    for chosen in vars(other).keys() & {
        "alpha_",
        "alphas_",
        "l1_ratio_",
        "mse_path_",
        "best_score_",
    }:
        assert_allclose(getattr(mine, chosen), getattr(other, chosen), rtol=1e-5, err_msg=chosen)


def test_a_wide_linear_regression_has_the_least_norm():
    X, y, _ = data("least_squares", n=5, d=9)
    assert_same_fit(*(m.LinearRegression().fit(X * np.arange(1, 10), y) for m in (ours, theirs)))


def test_an_offset_is_an_exposure():
    X, y, exposure = data("poisson")
    mine = ours.PoissonRegressor(alpha=0).fit(X, y, offset=np.log(exposure))
    other = theirs.PoissonRegressor(alpha=0, tol=1e-12).fit(X, y / exposure, exposure)
    assert_allclose(mine.predict(X, np.log(exposure)), exposure * other.predict(X), rtol=1e-6)


def test_a_constant_target_gives_lasso_cv_the_null_model():
    X, y = data("least_squares")[0], np.full(200, 3.0)
    fitted, peer = (module.LassoCV(alphas=3).fit(X, y) for module in (ours, theirs))
    assert_allclose(fitted.coef_, peer.coef_, atol=1e-15)
    assert_allclose(fitted.intercept_, peer.intercept_)
