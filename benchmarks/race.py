"""Seconds to (f − f*)/f* ≤ 1e-8: jaxvr with all defaults, against its peers at their best.

    python -m benchmarks.race --data FOLDER [CASE ...]

Every contestant runs in a process of its own, and is timed from numpy arrays to coefficients.
"""

import argparse
import warnings

from benchmarks import datasets
from benchmarks.contest import Task, by_solve, contest
from benchmarks.peers import linear_peers


def cases(folder):
    """For each name: the loss, a loader, and l1. Without l1, l2 is 1/n."""

    def dense(name):
        X, y = datasets.libsvm(folder, name)
        return X.toarray(), y

    fashion = datasets.fashion_mnist_binary
    found = {
        "fashion": ("logistic", fashion, 0),
        "tall": ("logistic", datasets.tall, 0),
        "a9a": ("logistic", lambda: dense("a9a"), 0),
        "w8a": ("logistic", lambda: dense("w8a"), 0),
        "fashion-10": ("multinomial", datasets.fashion_mnist, 0),
        "tall-poisson": ("poisson", lambda: datasets.tall("poisson"), 0),
        "fashion-ridge": ("least_squares", fashion, 0),
        "tall-ridge": ("least_squares", lambda: datasets.tall("least_squares"), 0),
        "a9a-csr": ("logistic", lambda: datasets.libsvm(folder, "a9a"), 0),
        "w8a-csr": ("logistic", lambda: datasets.libsvm(folder, "w8a"), 0),
        "glosses": ("logistic", datasets.glosses, 0),
        "glosses-pairs": ("logistic", lambda: datasets.glosses(pairs=True), 0),
        "glosses-pairs-small": ("logistic", lambda: datasets.glosses(True, 15_000), 0),
        "glosses-l1-hundredth": ("logistic", datasets.glosses, 5e-5),
        "glosses-l1": ("logistic", datasets.glosses, 1e-5),
        "glosses-l1-tenth": ("logistic", datasets.glosses, 6e-6),
    }
    # The strengths leave about a tenth, and a half, of the coefficients non-zero.
    for name, loss, load, strengths in (
        ("fashion-l1", "logistic", fashion, (4e-3, 6e-5)),
        ("fashion-lasso", "least_squares", fashion, (5e-3, 1.4e-4)),
        ("tall-l1", "logistic", datasets.tall, (2.2e-2, 7e-4)),
        ("tall-lasso", "least_squares", lambda: datasets.tall("least_squares"), (1.4e-1, 4e-3)),
    ):
        for share, l1 in zip(("tenth", "half"), strengths, strict=True):
            found[f"{name}-{share}"] = (loss, load, l1)
    return found


def task(folder, name):
    loss, load, l1 = cases(folder)[name]
    X, y = load()
    return Task(loss, X, y, 0.0 if l1 else 1 / len(y), l1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(cases(None)))
    parser.add_argument("--data", required=True, help="the folder that holds a9a and w8a")
    parser.add_argument("--limit", type=float, default=60, help="seconds for any one peer's fit")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names or cases(None):
        made = task(args.data, name)
        contest(
            name, made, by_solve, linear_peers(made), lambda least, _: 1e-8 * least, 5.5, args.limit
        )


if __name__ == "__main__":
    main()
