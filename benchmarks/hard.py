"""Solve hard problems on every path, and check each against an independent solver.

A failure's line starts with the call from `tests.hard_paths` that repeats it. "Representable"
counts the float32 problems whose minimiser, rounded to float32, has a relative gap below tol/4.
"""

import argparse
import itertools
from typing import NamedTuple

import jax
import numpy as np

from tests.hard_paths import PATHS, path_family, run
from tests.hard_problems import FAMILIES, Judgement

COLUMNS = (
    *("Path", "Precision", "Problems", "Converged", "Stalled", "Out of epochs", "Diverged"),
    *("Wrongly converged", "Residual understates", "Median epochs", "Most epochs"),
    *("Representable", "Converged of those"),
)
VERDICTS = "converged", "stalled", "max_epochs", "diverged", "wrong"


class Outcome(NamedTuple):
    judgement: Judgement
    epochs: int


def check(path, seed, dtype, verbose, max_epochs, loss=None):
    call = f'run("{path}", {seed}, "{dtype}", {loss!r})'
    try:
        model, traits, result, judgement = run(path, seed, dtype, loss, max_epochs=max_epochs)
    except Exception as error:
        error.add_note(f"In {call}: {path_family(path, seed)}")
        raise
    verdict, understates, representable, gap, initial, floor = judgement
    excused = verdict == "stalled" and dtype == "float32" and not representable
    if verbose or understates or not (verdict == "converged" or excused):
        flags = [verdict] + ["understates"] * understates
        flags += ["not representable"] * (dtype == "float32" and not representable)
        gap, floor = (x / initial if initial else x for x in (gap, floor))
        print(
            f"{call}: {', '.join(flags)}; {path_family(path, seed)}; l2 {model.l2:.0e}, "
            f"{result.epochs} epochs, residual {result.residual:.1e}, gap {gap:.1e}, "
            f"floor {floor:.0e}, f₀ − f* {initial:.0e};",
            *traits,
            flush=True,
        )
    return Outcome(judgement, int(result.epochs))


def seeds_for(path, first, count, most_classes):
    seeds = (s for s in itertools.count(first) if path_family(path, s).classes <= most_classes)
    return list(itertools.islice(seeds, count))


def summarise(outcomes, dtype):
    judgements, epochs = zip(*outcomes, strict=True)
    counts = [sum(j.verdict == verdict for j in judgements) for verdict in VERDICTS]
    held = [j.verdict == "converged" for j in judgements if j.representable]
    return (
        *(len(outcomes), *counts, sum(j.understates for j in judgements)),
        *(f"{np.median(epochs):g}", max(epochs)),
        *((len(held), f"{np.mean(held):.1%}" if held else "") if dtype == "float32" else ("", "")),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    precisions = ["float64", "float32"]
    parser.add_argument("--each", type=int, default=200, help="problems per path and precision")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--most-classes", type=int, default=100, help="skip seeds that draw more")
    parser.add_argument("--max-epochs", type=int, default=500)
    parser.add_argument("--dtype", nargs="+", default=precisions, choices=precisions)
    parser.add_argument("--paths", nargs="+", help="such as nystrom/groups, nystrom or groups")
    parser.add_argument("--loss", choices=FAMILIES, help="in place of the paths' own losses")
    parser.add_argument("--verbose", action="store_true", help="print a line for every problem")
    args = parser.parse_args()
    names = {path: {path, *path.split("/")} for path in PATHS}
    if unknown := set(args.paths or ()).difference(*names.values()):
        parser.error(f"no path is called {', '.join(unknown)}; choose from {', '.join(PATHS)}")
    paths = [path for path in PATHS if names[path] & set(args.paths or PATHS)]

    rows = []
    for dtype in args.dtype:
        everything = []
        for path in paths:
            seeds = seeds_for(path, args.first_seed, args.each, args.most_classes)
            outcomes = [
                check(path, seed, dtype, args.verbose, args.max_epochs, args.loss) for seed in seeds
            ]
            rows.append((path, dtype, *summarise(outcomes, dtype)))
            print(*rows[-1], flush=True)
            everything += outcomes
            jax.clear_caches()  # Hundreds of compiled programs would fill the memory.
        if len(paths) > 1:
            rows.append(("all", dtype, *summarise(everything, dtype)))
    print()
    for row in (COLUMNS, ["---"] * len(COLUMNS), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
