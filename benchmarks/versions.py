"""First and warm calls of this version beside another's, each in a fresh process.

    git worktree add ../released 7a22b4e
    python -m benchmarks.versions --baseline ../released --data FOLDER [GROUP or CASE ...]

The groups are "first" (41,000 × 73), "race" and "suite".
"""

import argparse
import functools
import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks import race, suite
from benchmarks.contest import by_solve, isolated, repeats, timed


def with_intercept(task, method=None, **axes):
    import jaxvr

    problem = getattr(jaxvr, task.loss)(task.X, task.y, task.l2, task.l1, intercept=True)
    run = jaxvr.sweep if axes else jaxvr.solve
    return run(problem, method and getattr(jaxvr, method)(), **axes).params.coef


def first_cases():
    """One case for each kind of program that a first call compiles."""
    dense = ("logistic", 41_000, 73)
    by = functools.partial(functools.partial, with_intercept)
    found = {
        "small": (by(), "logistic", 2000, 20),
        "l2": (by(), *dense),
        "l1": (by(), *dense, np.float64, 0, 0.01),
        "multinomial": (by(), "multinomial", 41_000, 73, np.float64, 0, 0.0, 4),
        "sparse": (by(), "logistic", 41_000, 20_000, np.float64, 20),
        "finite_sum": (suite.by_finite_sum, *dense),
        "svrg": (by(method="svrg"), *dense),
        "saga": (by(method="saga"), *dense),
        "sweep": (by(l2=np.geomspace(1e-1, 1e-5, 8), folds=3), *dense),
        "svrg-sweep": (by(method="svrg", step_size=np.geomspace(0.01, 0.1, 8)), *dense),
    }
    return {
        name: (contestant, functools.partial(suite.generate, *shape))
        for name, (contestant, *shape) in found.items()
    }


def all_cases(folder):
    races = {
        name: (by_solve, functools.partial(race.task, folder, name)) for name in race.cases(None)
    }
    suites = {
        name: (case[0], functools.partial(suite.task, name)) for name, case in suite.CASES.items()
    }
    groups = {"first": first_cases(), "race": races, "suite": suites}
    return {(group, name): case for group, cases in groups.items() for name, case in cases.items()}


def measure(report, checkout, contestant, task):
    sys.path.insert(0, str(checkout))
    import jax

    import jaxvr

    assert Path(jaxvr.__file__).is_relative_to(checkout)
    jax.config.update("jax_enable_x64", True)
    first, warm = (timed(contestant, task)[1] for _ in range(2))
    warm = min([warm, *(timed(contestant, task)[1] for _ in repeats(warm))])
    report((max(first - warm, 0.0), warm))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="GROUP or CASE", help="such as race or race/tall"
    )
    parser.add_argument("--baseline", type=Path, help="a checkout of the other version")
    parser.add_argument("--data", help="the folder that holds a9a and w8a")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    checkouts = [Path(__file__).parents[1], *filter(None, [args.baseline])]

    print(f"{'':28}" + f"{'compiling':>11}{'warm':>9}" * len(checkouts))
    speedups = []
    for (group, name), (contestant, load) in all_cases(args.data).items():
        if args.names and not {group, f"{group}/{name}"} & set(args.names):
            continue
        task = load()
        times = [isolated(measure, checkout.resolve(), contestant, task) for checkout in checkouts]
        row = "".join(f"{compiling:11.2f}{warm:9.4f}" for compiling, warm in times)
        if args.baseline:
            speedups.append(np.divide(times[1], times[0]))
            row += "{:8.1f}×{:7.2f}×".format(*speedups[-1])
        print(f"{group + '/' + name:28}{row}", flush=True)
    if speedups:
        compiling, warm = np.exp(np.log(speedups).mean(axis=0))
        print(
            f"Geometric means: compiling is {compiling:.1f}× as fast, and a warm call {warm:.2f}×"
        )


if __name__ == "__main__":
    main()
