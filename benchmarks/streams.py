"""l2-logistic regression on a table of 1.6 GB on disk, beside the same in memory and beside peers.

    python -m benchmarks.streams [--columns 500 50] [--limit 4]

The file is in the page cache. Peers get `--limit` times jaxvr's warm time for each fit.
"""

import argparse
import functools
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

from benchmarks import datasets
from benchmarks.contest import Task, isolated, memory, run_peer, timed

ENTRIES, BLOCK = 200_000_000, 20_000


def table(folder, d):
    """A memmap of copies of one block of `datasets.tall`, each with other signs and labels."""
    (block, _), rng, n = datasets.tall(n=BLOCK, d=d), np.random.default_rng(1), ENTRIES // d
    X = np.lib.format.open_memmap(path := Path(folder) / "X.npy", "w+", float, (n, d))
    mixing = rng.standard_normal(d) * (100 / d) ** 0.5
    for start in range(0, n, BLOCK):
        X[start : start + BLOCK] = block + block[rng.permutation(BLOCK)] * rng.choice([-1, 1])
    return Task("logistic", np.load(path, "r"), 1.0 * (X @ mixing > rng.logistic(size=n)), 1 / n)


def solve(task, X):
    import jaxvr

    result = jaxvr.solve(jaxvr.logistic(X, task.y, l2=task.l2, intercept=False))
    assert result.converged
    return result.params.coef


def run_jaxvr(report, task):
    import jax

    import jaxvr

    jax.config.update("jax_enable_x64", True)
    solve(Task("logistic", None, task.y[:100], 0.1), task.X[:100])
    seen, finished = [memory("RssAnon")], threading.Event()

    def watch():
        while not finished.wait(0.005):
            seen.append(memory("RssAnon"))

    (watcher := threading.Thread(target=watch)).start()
    _, first = timed(solve, task, jaxvr.stream(task.X))
    finished.set()
    watcher.join()
    w, warm = timed(solve, task, stream := jaxvr.stream(task.X))
    in_memory = min(timed(solve, task, task.X)[1] for _ in range(2))
    report((w, first, warm, in_memory, stream.bytes_read / task.X.nbytes, max(seen) - seen[0]))


def run_growing(report, d):
    """The warm times for some rows and for ten times as many, made as they are read."""
    import jax

    import jaxvr

    jax.config.update("jax_enable_x64", True)
    (block, _), rng, times = datasets.tall(n=2**22 // d, d=d), np.random.default_rng(1), []
    z = block @ rng.standard_normal(d) * (100 / d) ** 0.5
    for count in (12, 120):
        scales = rng.uniform(0.5, 1.5, count)
        y = np.outer(scales, z).ravel() > rng.logistic(size=count * len(z))
        X = jaxvr.stream([functools.partial(np.multiply, block, scale) for scale in scales])
        times.append(
            min(timed(solve, Task("logistic", None, y, 1 / len(y)), X)[1] for _ in range(2))
        )
    report(times)


def peers(task):
    (n, d), parts = task.X.shape, [slice(k, k + BLOCK) for k in range(0, len(task.y), BLOCK)]

    def newton(tol):
        w = np.zeros(d)
        while True:
            grad, hessian = task.l2 * w, task.l2 * np.eye(d)
            for part in parts:
                p = scipy.special.expit(task.X[part] @ w)
                grad += (p - task.y[part]) @ task.X[part] / n
                scaled = task.X[part] * np.sqrt(p * (1 - p) / n)[:, None]
                hessian += scaled.T @ scaled
            w -= (step := scipy.linalg.solve(hessian, grad, assume_a="pos"))
            if step @ grad < tol:
                return w

    def dask_glm(solver, tol):
        import dask.array
        from dask_glm import algorithms

        def without_iprint(*arguments, iprint=None, **options):  # scipy no longer takes it.
            return scipy.optimize.fmin_l_bfgs_b(*arguments, **options)

        algorithms.fmin_l_bfgs_b = without_iprint
        X, y = (
            dask.array.from_array(a, (BLOCK, *a.shape[1:]), name=False) for a in (task.X, task.y)
        )
        options = {"regularizer": "l2", "lamduh": 1.0, "max_iter": 10**4, "normalize": False}
        return getattr(algorithms, solver)(X, y, tol=tol, **options)

    def partial_fit(tol):
        from sklearn.linear_model import SGDClassifier

        model = SGDClassifier("log_loss", alpha=task.l2, fit_intercept=False, average=True)
        for part in parts * round(tol**-0.25):
            model.partial_fit(task.X[part], task.y[part], classes=[0, 1])
        return model.coef_[0]

    return {
        "Newton in numpy": newton,
        "dask-glm L-BFGS": functools.partial(dask_glm, "lbfgs"),
        "dask-glm Newton": functools.partial(dask_glm, "newton"),
        "partial_fit": partial_fit,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[500, 50])
    parser.add_argument("--limit", type=float, default=4)
    parser.add_argument("--alone", action="store_true", help="leave out the peers and the growth")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for d in args.columns:
        with tempfile.TemporaryDirectory() as folder:
            task = table(folder, d)
            w, first, warm, in_memory, readings, peak = isolated(run_jaxvr, task)
            print(
                f"{task}: {warm:.2f} s (first call {first:.2f}), {warm / in_memory:.1f}× the "
                f"{in_memory:.2f} s in memory; {readings:.1f} readings, {peak / 1e6:.0f} MB",
                flush=True,
            )
            if args.alone:
                continue
            least, limit = task.objective(w), args.limit * warm
            allowed = 1e-9 * (np.log(2) - least)
            for name, fit in peers(task).items():

                def error(w, task=task, least=least, allowed=allowed):
                    return (task.objective(w) - least) / allowed

                outcome = isolated(run_peer, fit, error, 1e-4, limit=limit)
                if isinstance(outcome, tuple):
                    outcome = f"{outcome[0]:.2f} s, {outcome[0] / warm:.1f}×"
                print(f"  {name:18}{outcome or f'unfinished in {limit:.1f} s'}", flush=True)
    if not args.alone:
        few, many = isolated(run_growing, args.columns[0])
        print(f"Ten times the rows: {few:.2f} s to {many:.2f} s, {many / few:.1f}×")


if __name__ == "__main__":
    main()
