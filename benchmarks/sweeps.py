"""What a sweep costs: beside single runs, beside peers' cross-validation, and in memory.

python -m benchmarks.sweeps {steps,folds,memory} [SET ...] --data FOLDER
"""

import argparse
import ctypes
import functools
import gc
import os
import threading
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxvr
from benchmarks import datasets
from benchmarks.contest import by_solve, contest
from benchmarks.cross_validation import FOLDS, CrossValidation, path_peers


def load(name, folder):
    if name == "fashion":
        return datasets.fashion_mnist_binary()
    X, y = datasets.libsvm(folder, "a9a")
    return X if name == "a9a-csr" else X.toarray(), y


def timed(function, repeats=1):
    """The result, the seconds of the first call, and the least of those after it."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - began)
    return result, seconds[0], min(seconds[1:])


def step_times(problem, lanes, epochs, **method):
    """First and warm seconds of one run of `svrg`, then of many by `sweep` and by `vmap`."""
    steps, options = np.geomspace(1e-3, 3e-2, lanes), {"tol": 0, "max_epochs": epochs}

    def run(step):
        return jaxvr.solve(problem, jaxvr.svrg(step, **method), **options)

    return {
        "one run": timed(lambda: run(steps[0]), 3)[1:],
        "sweep": timed(
            lambda: jaxvr.sweep(problem, jaxvr.svrg(**method), step_size=steps, **options)
        )[1:],
        "vmap": timed(lambda: jax.vmap(run)(steps))[1:],
    }


def print_step_times(label, times):
    for how, (first, warm) in times.items():
        runs = warm / times["one run"][1]
        print(f"{label}, {how}: {warm:.3f} s = {runs:.1f} runs (first call {first:.1f} s)")


def steps(name, X, y):
    epochs = 2 if name == "fashion" else 10
    times = step_times(jaxvr.logistic(X, y, l2=1 / len(y)), 64, epochs)
    print_step_times(f"{name}, 64 steps, {epochs} epochs", times)


def folds(name, X, y, limit):
    task = CrossValidation("logistic", X, y, np.geomspace(1, 1e-6, 20))
    title = f"{name}, {len(task.l2)} l2 × {FOLDS} folds"
    contest(title, task, by_solve, path_peers(task), lambda least, _: 1e-8 * least, 0, limit)


def memory(name, X, y):
    """The resident memory that 256 lanes add to the problem's own copy of the data (Linux)."""
    problem = jaxvr.logistic(X, y, l2=1 / len(y))
    data = sum(leaf.nbytes for leaf in jax.tree.leaves(problem))

    def run():
        steps = np.geomspace(1e-3, 3e-2, 256)
        options = {"tol": 0, "max_epochs": 1, "keep_state": keep}
        return jaxvr.sweep(problem, jaxvr.svrg(), step_size=steps, **options)

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def watch(seen, finished):
        while not finished.wait(0.001):
            seen.append(resident())

    keep = True
    state = sum(leaf.nbytes for leaf in jax.tree.leaves(run().state))  # and compile
    for keep in (None, True):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the last run's memory would be reused unseen
        seen, finished = [resident()], threading.Event()
        watcher = threading.Thread(target=watch, args=(seen, finished))
        watcher.start()
        run()
        finished.set()
        watcher.join()
        peak = data + max(seen) - seen[0]
        print(
            f"{name}, 256 lanes, keep_state={keep}: peak {peak / 1e6:.0f} MB"
            f" with the data's {data / 1e6:.0f} MB; the lanes' state is {state / 1e6:.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("steps", "folds", "memory"))
    parser.add_argument("names", nargs="*", metavar="SET", help="a9a, a9a-csr or fashion")
    parser.add_argument("--data", required=True, help="the folder that holds a9a")
    parser.add_argument("--limit", type=float, default=120, help="seconds for any one peer's fit")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    tables = {"steps": steps, "folds": functools.partial(folds, limit=args.limit), "memory": memory}
    for name in args.names or ("a9a", "fashion"):
        tables[args.table](name, *load(name, args.data))


if __name__ == "__main__":
    main()
