"""The seconds to build a sparse problem, beside another version's.

python -m benchmarks.construction --baseline ../released [--entries 20000000]
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import suite
from benchmarks.contest import isolated
from benchmarks.versions import measure


def build(task):
    import jax

    return jax.block_until_ready(task.problem()).n


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--entries", type=int, default=20_000_000)
    args = parser.parse_args()
    task = suite.generate("logistic", args.entries // 50, 200_000, np.float32, 50)
    task.X.sum_duplicates()
    checkouts = Path(__file__).parents[1], args.baseline
    new, old = (isolated(measure, checkout.resolve(), build, task)[1] for checkout in checkouts)
    print(f"{task}: {new:.3f} s against {old:.3f} s, {old / new:.1f}×")


if __name__ == "__main__":
    main()
