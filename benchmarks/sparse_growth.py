"""How time grows with the non-zeros of text, and the memory of a wide softmax (Linux only).

python -m benchmarks.sparse_growth
"""

from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks import datasets, suite
from benchmarks.contest import Task, by_solve, isolated, memory
from benchmarks.versions import measure

ROWS, COLUMNS, CLASSES = 4000, 200_000, 20


def peak_memory(report, task):
    """What a second solve takes beyond a process that has compiled it and holds the data."""
    import ctypes

    import jax

    jax.config.update("jax_enable_x64", True)
    task.solve()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the first solve's memory is reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    task.solve().block_until_ready()
    report(memory("VmHWM") - before)


def softmax_tasks():
    zipf = suite.generate("multinomial", ROWS, COLUMNS, per_row=50, classes=CLASSES)
    yield "50 words a row, with Zipf's frequencies", zipf
    for per_row in (20, 50, 500):
        X = scipy.sparse.random_array((ROWS, COLUMNS), density=per_row / COLUMNS, rng=0)
        yield f"{per_row} a row, all equally likely", Task(zipf.loss, X.tocsr(), zipf.y, zipf.l2)


def main():
    for name, task in softmax_tasks():
        ratio = isolated(peak_memory, task) / np.prod([8, COLUMNS, CLASSES])
        print(f"{name}: {ratio:.1f} times the coefficients", flush=True)
    for pairs in (False, True):
        for rows in (12_500, 25_000, 50_000, 100_000):
            X, y = datasets.glosses(pairs, rows)
            task = Task("logistic", X, y, 1 / rows)
            compiling, warm = isolated(measure, Path(__file__).parents[1], by_solve, task)
            print(f"{task}, {X.nnz:,} non-zeros: {warm:.3f} s (first call {compiling + warm:.2f})")


if __name__ == "__main__":
    main()
