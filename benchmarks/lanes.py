"""Sweeps with default options, in single solves of another version; and l1 paths beside adelie.

    python -m benchmarks.lanes --baseline ../released [--adelie PYTHON]

adelie needs numpy 1, so it runs in an environment of its own, whose interpreter is PYTHON.
"""

import argparse
import functools
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import datasets, suite
from benchmarks.contest import Task, isolated, timed
from benchmarks.versions import measure

ADELIE = """
import sys, time, numpy as np, adelie
X, y, grid, least = np.load(sys.argv[1]).values()
X = np.asfortranarray(X)
for tol in 10.0 ** -np.arange(7, 15):
    began = time.perf_counter()
    fit = adelie.grpnet(
        X, adelie.glm.binomial(y), lmda_path=grid, tol=tol, irls_tol=tol,
        early_exit=False, progress_bar=False, max_iters=10**7, n_threads=int(sys.argv[3]),
    )
    seconds, coef = time.perf_counter() - began, fit.betas.toarray()
    z = coef @ X.T + fit.intercepts[:, None]
    values = (np.logaddexp(0, z) - y * z).mean(axis=1) + grid * abs(coef).sum(axis=1)
    if (values - least <= 1e-8 * least).all():
        print(f"{seconds:.3f} s at tol {tol:.0e}")
        break
    if seconds > float(sys.argv[2]):
        print(f"over {seconds:.3f} s, still inaccurate at tol {tol:.0e}")
        break
"""


def run(method, options, axes, task):
    import jaxvr

    problem = getattr(jaxvr, task.loss)(task.X, task.y, task.l2, intercept=True)
    method = method and jaxvr.svrg(None if axes else 0.01)
    result = (jaxvr.sweep if axes else jaxvr.solve)(problem, method, **options, **axes)
    assert method or np.all(result.converged)
    return result.value


def cases():
    """The name, the task, the method, the options and the axes."""
    folds = {"l2": np.geomspace(0.1, 1e-6, 20), "folds": 5}
    yield (
        "20 l2 × 5 folds",
        Task("logistic", *datasets.tall(n=40_000, d=500), 1e-6),
        None,
        {},
        folds,
    )

    X, rng = datasets.tall(n=40_000, d=500)[0], np.random.default_rng(1)
    z = X @ rng.standard_normal((500, 50))
    counts = rng.poisson(np.exp(0.7 * z / z.std(axis=0) + rng.uniform(-3, 1, 50))).T
    yield "50 Poisson outputs", Task("poisson", X, counts[0], 1e-4), None, {}, {"y": counts}

    task, steps = (
        Task("logistic", *datasets.tall(n=20_000, d=152), 1e-4),
        np.geomspace(1e-3, 0.1, 64),
    )
    yield "64 steps of svrg", task, "svrg", {"max_epochs": 10}, {"step_size": steps}


def follow_path(report, X, y):
    import jax

    import jaxvr

    jax.config.update("jax_enable_x64", True)
    grid = jaxvr.penalty_grid(jaxvr.logistic(X, y, intercept=True), 50)
    path = functools.partial(run, None, {}, {"l1": grid}, Task("logistic", X, y, 0.0))
    (values, first), warm = timed(path), timed(path)[1]
    report((grid, values, first, warm))


def by_adelie(python, file, seconds, threads):
    """Its time to the same accuracy, unless that is far longer than jaxvr's `seconds`."""
    command, most = [python, "-c", ADELIE, file, str(2 * seconds), str(threads)], 16 * seconds + 5
    try:
        return subprocess.check_output(command, text=True, timeout=most).strip()
    except subprocess.TimeoutExpired:
        return f"unfinished in {most:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of the other version")
    parser.add_argument("--adelie", help="a Python interpreter that has adelie")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    here = Path(__file__).parents[1].resolve()
    for name, task, method, options, axes in cases() if args.baseline else ():
        one = functools.partial(run, method, options, {})
        _, single = isolated(measure, args.baseline.resolve(), one, task)
        compiling, warm = isolated(
            measure, here, functools.partial(run, method, options, axes), task
        )
        print(
            f"{name}, {task}: {warm:.2f} s (first call {compiling + warm:.2f}), "
            f"{warm / single:.1f} solves of {single:.3f} s",
            flush=True,
        )

    wide = suite.generate("logistic", 500, 20_000)
    for X, y in (
        [datasets.tall(n=20_000, d=d) for d in (152, 392)] + [(wide.X, wide.y)]
        if args.adelie
        else ()
    ):
        grid, values, first, warm = isolated(follow_path, X, y)
        print(f"50 l1, {X.shape}: {warm:.2f} s (first call {first:.2f})", flush=True)
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(file.name, X, y, grid, values)
            for threads in sorted({1, len(os.sched_getaffinity(0))}):
                peer = by_adelie(args.adelie, file.name, warm, threads)
                print(f"  adelie with {threads} threads: {peer}", flush=True)


if __name__ == "__main__":
    main()
