"""Four families beside glum, to a gap of 1e-9 of the initial one.

    python -m benchmarks.families

glum gets the loosest tolerance that is accurate, and the table as categories, which it reads the
fastest. jaxvr gets the same table as a sparse matrix of one-hot columns.
"""

import functools
import warnings

import glum
import jax
import numpy as np
import pandas as pd
import scipy.sparse
import scipy.special

import jaxvr
from benchmarks import datasets
from benchmarks.contest import TOLERANCES, timed

FAMILIES = {
    "gamma": (jaxvr.gamma, "gamma"),
    "tweedie": (jaxvr.tweedie, glum.TweedieDistribution(1.5)),
    "negative_binomial": (jaxvr.negative_binomial, glum.NegativeBinomialDistribution(1.0)),
    "proportions": (jaxvr.logistic, "binomial"),
}


def one_hot_table(rng, n=50_000):
    frame = pd.DataFrame(rng.standard_normal((n, 5)), columns=list("abcde"))
    for levels in (3, 6, 12, 25, 50):
        shares = 1 / np.arange(1, levels + 1)
        frame[f"of_{levels}"] = pd.Categorical(rng.choice(levels, n, p=shares / shares.sum()))
    return scipy.sparse.csr_array(pd.get_dummies(frame, drop_first=True).to_numpy(float)), frame


def targets(rng, name, z):
    """y, and any weights."""
    if name == "proportions":
        trials = rng.integers(1, 30, len(z))
        return rng.binomial(trials, scipy.special.expit(z)) / trials, trials
    if name == "tweedie":
        return rng.gamma(rng.poisson(np.exp(z / 2)), np.exp(z / 2)), None
    amounts = np.exp(z) * rng.exponential(size=len(z))
    return amounts if name == "gamma" else rng.poisson(amounts), None


def race(name, X, frame, rng):
    (build, family), z = FAMILIES[name], X @ rng.standard_normal(X.shape[1])
    y, weights = targets(rng, name, 0.7 * (z - z.mean()) / z.std())
    problem = functools.partial(build, X, y, l2=1e-5, weights=weights, intercept=True)

    def by_jaxvr():
        return np.r_[*jaxvr.solve(problem()).params]

    def by_glum(tol):
        link = "logit" if name == "proportions" else "log"
        options = {"alpha": 1e-5, "l1_ratio": 0, "gradient_tol": tol, "drop_first": True}
        model = glum.GeneralizedLinearRegressor(family=family, link=link, **options)
        return np.r_[model.fit(frame, y, sample_weight=weights).coef_, model.intercept_]

    (w, first), warm = timed(by_jaxvr), min(timed(by_jaxvr)[1] for _ in range(2))
    built = problem()
    least, null = (
        float(built.value(p)) for p in (jaxvr.LinearParams(w[:-1], w[-1]), built.null_params())
    )
    for tol in TOLERANCES[3:]:
        w, seconds = timed(by_glum, tol)
        if built.value(jaxvr.LinearParams(w[:-1], w[-1])) - least <= 1e-9 * (null - least):
            break
    seconds = min(seconds, timed(by_glum, tol)[1])
    shape = "{:,} × {}".format(*X.shape)
    print(
        f"| {name} | {shape} | {first:.2f} | {warm:.3f} | {seconds:.3f} | {seconds / warm:.1f}× |",
        flush=True,
    )


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    rng, tall = np.random.default_rng(0), datasets.tall(n=500_000)[0]
    print("| Family | Shape | First call | Warm | glum | Ratio |\n|---|---|---|---|---|---|")
    for X, frame in (tall, tall), one_hot_table(rng):
        for name in FAMILIES:
            race(name, X, frame, rng)


if __name__ == "__main__":
    main()
