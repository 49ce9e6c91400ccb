"""Fits, standard errors, deviances and AIC on statsmodels' real data sets."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxvr

FAMILIES, LOG = sm.families, sm.families.links.Log()
CASES = {
    "least_squares": ("longley", {}, FAMILIES.Gaussian()),
    "logistic": ("spector", {}, FAMILIES.Binomial()),
    "poisson": ("randhie", {}, FAMILIES.Poisson()),
    "negative_binomial": ("randhie", {"dispersion": 0.7}, FAMILIES.NegativeBinomial(alpha=0.7)),
    "gamma": ("scotland", {}, FAMILIES.Gamma(LOG)),
    "tweedie": ("fair", {"power": 1.4}, FAMILIES.Tweedie(LOG, var_power=1.4)),
}
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")


def load(name):
    data = getattr(sm.datasets, name).load_pandas()
    rows = np.random.default_rng(0).permutation(len(data.endog))[:1000]
    return data.exog.iloc[rows], data.endog.iloc[rows]


def assert_same_table(table, fit):
    assert list(table.index[:-1]) == list(fit.params.index[:-1])
    assert_allclose((table["coef"].to_numpy() - fit.params) / fit.bse, 0, atol=0.01)
    assert_allclose(table["std_err"], fit.bse, rtol=2e-3)
    assert_allclose(table["p"], fit.pvalues, atol=2e-3)
    ends = table[["lower", "upper"]].to_numpy() - fit.conf_int().to_numpy()
    assert_allclose(ends / fit.bse.to_numpy()[:, None], 0, atol=0.01)


@pytest.mark.parametrize("kind", CASES)
def test_each_family_with_weights_and_an_offset(kind):
    name, options, family = CASES[kind]
    (X, y), rng = load(name), np.random.default_rng(1)
    weights, offset = rng.integers(1, 5, len(y)), 0.2 * rng.standard_normal(len(y))
    clusters = np.array(list("abcdefghijkl"))[np.arange(len(y)) % 12]
    problem = getattr(jaxvr, kind)(X, y, weights=weights, offset=offset, intercept=True, **options)
    result = jaxvr.solve(problem)
    model = sm.GLM(y, X.assign(const=1.0), family, offset=offset, var_weights=weights)

    table, fit = jaxvr.summary(problem, result), model.fit(tol=1e-12)
    assert_same_table(table, fit)
    assert table.index[-1] == "intercept"
    ours = [table.attrs[name] for name in ("deviance", "aic", "dispersion")]
    assert_allclose(ours, [fit.deviance, fit.aic, fit.scale], rtol=1e-4)
    assert_same_table(jaxvr.summary(problem, result, robust=True), model.fit(cov_type="HC0"))
    grouped = model.fit(cov_type="cluster", cov_kwds={"groups": pd.factorize(clusters)[0]})
    assert_same_table(jaxvr.summary(problem, result, clusters=clusters), grouped)


@pytest.mark.parametrize("form", [np.float32, scipy.sparse.csr_array])
def test_proportions_count_their_trials(form):
    X, counts = load("star98")
    X, trials = X.iloc[:, :10], counts.sum(axis=1)
    problem = jaxvr.logistic(
        form(X.to_numpy()), counts.iloc[:, 0] / trials, weights=trials, intercept=True
    )
    fit = sm.GLM(counts, X.assign(const=1.0), FAMILIES.Binomial()).fit()
    table = jaxvr.summary(problem, jaxvr.solve(problem, tol=1e-10))
    assert_same_table(table.set_axis(fit.params.index), fit)
    assert_allclose(
        [table.attrs["deviance"], table.attrs["aic"]], [fit.deviance, fit.aic], rtol=1e-4
    )


def test_a_loss_of_your_own_gets_the_sandwich():
    X, y = load("spector")
    expected = sm.GLM(y, X.assign(const=1.0), FAMILIES.Binomial()).fit(cov_type="HC0").cov_params()

    def of_prediction(z, y):
        return jaxvr.problems.losses.base.softplus(z) - y * z

    def of_example(params, example):
        return of_prediction(example[0] @ params["a"] + params["b"], example[1])

    general = jaxvr.finite_sum(of_example, (X, y))
    result = jaxvr.solve(general, init={"a": np.zeros(3), "b": 0.0}, tol=1e-14)
    assert_allclose(jaxvr.covariance(general, result.params), expected, rtol=1e-4)
    assert list(jaxvr.summary(general, result).index) == ["a[0]", "a[1]", "a[2]", "b"]
    linear = jaxvr.linear_model(of_prediction, X, y, intercept=True)
    params = jaxvr.LinearParams(result.params["a"], result.params["b"])
    assert_allclose(jaxvr.covariance(linear, params), expected, rtol=1e-4)
