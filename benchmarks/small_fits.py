"""Many small fits from cold, where compiling is nearly all of the time (Linux only).

python -m benchmarks.small_fits grids --data FOLDER
python -m benchmarks.small_fits shapes [--count 300]
"""

import argparse
import importlib
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.contest import isolated, memory

STRENGTHS = [0.01, 0.1, 1.0, 10.0, 100.0]


def tables(folder):
    """For each real table: the estimator's name, its options, X and y."""
    from sklearn import datasets as bundled
    from statsmodels import datasets as studies

    def study(name):
        data = getattr(studies, name).load_pandas()
        return data.exog.to_numpy(float), data.endog.to_numpy(float)

    found = {
        name: ("LogisticRegression", getattr(bundled, f"load_{name}")(return_X_y=True))
        for name in ("iris", "wine", "breast_cancer", "digits")
    }
    affairs, hours = study("fair")
    return found | {
        "fair": ("LogisticRegression", (affairs, hours > 0)),
        "anes96": ("LogisticRegression", study("anes96")),
        "diabetes": ("ElasticNet", bundled.load_diabetes(return_X_y=True)),
        "randhie": ("PoissonRegressor", study("randhie")),
        "housing": ("Ridge", datasets.housing(folder)),
    }


def grid_searches(report, module, cases):
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    library, found = importlib.import_module(module), {}
    for name, (estimator, (X, y)) in cases.items():
        strength = "model__C" if estimator == "LogisticRegression" else "model__alpha"
        steps = Pipeline([("scale", StandardScaler()), ("model", getattr(library, estimator)())])
        began = time.perf_counter()
        search = GridSearchCV(steps, {strength: STRENGTHS}, cv=5).fit(X, y)
        found[name] = time.perf_counter() - began, search.best_score_
    report(found)


def compare_grid_searches(folder):
    cases = tables(folder)
    runs = [
        isolated(grid_searches, name, cases) for name in ("jaxvr.sklearn", "sklearn.linear_model")
    ]
    print(f"{'':28}{'jaxvr':>8}{'score':>8}{'scikit-learn':>14}{'score':>8}")
    for name, (_, (X, _)) in cases.items():
        row = "{:8.2f}{:8.3f}{:14.2f}{:8.3f}".format(*runs[0][name], *runs[1][name])
        print(f"{name:14}{X.shape[0]:8,} × {X.shape[1]:<3}{row}")
    ours, theirs = (sum(seconds for seconds, _ in run.values()) for run in runs)
    print(f"In all, {ours:.1f} s against {theirs:.1f} s: {ours / theirs:.1f} times as long")


def many_shapes(count):
    import jaxvr

    rng, times = np.random.default_rng(0), []
    for done in range(1, count + 1):
        n, d = round(10 ** rng.uniform(np.log10(50), np.log10(50_000))), rng.integers(5, 13)
        X = rng.standard_normal((n, d))
        y = X @ rng.standard_normal(d) > rng.logistic(size=n)
        began = time.perf_counter()
        assert jaxvr.solve(jaxvr.logistic(X, y, l2=1e-3, intercept=True)).converged
        times.append(time.perf_counter() - began)
        if done in (1, count // 10, count // 2, count):
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            print(
                f"{done:6,} problems: {sum(times):5.1f} s, or {sum(times) / times[0]:4.1f} first "
                f"calls; {memory('VmRSS') / 1e6:.0f} MB and {mappings:,} mappings"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["grids", "shapes"])
    parser.add_argument("--data", help="the folder that holds housing.csv")
    parser.add_argument("--count", type=int, default=300)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.what == "grids":
        compare_grid_searches(args.data)
    else:
        many_shapes(args.count)


if __name__ == "__main__":
    main()
