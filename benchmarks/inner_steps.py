"""What the default method's inner SVRG steps gain over one step on all rows.

python -m benchmarks.inner_steps --data FOLDER
"""

import argparse

import jax

import jaxvr
from benchmarks import race
from benchmarks.contest import repeats, timed
from jaxvr.newton import plan

CASES = "a9a", "w8a", "tall", "fashion"


def warm_milliseconds(task):
    timed(task.solve)
    seconds = timed(task.solve)[1]
    return 1e3 * min([seconds, *(timed(task.solve)[1] for _ in repeats(seconds))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds a9a and w8a")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{'':10}{'inner steps':>12}{'one step':>10}")
    for name in CASES:
        task, times = race.task(args.data, name), []
        for plan._SMALL_SAMPLE in (10**9, 0):
            batches = jaxvr.preconditioned_svrg().plan(task.problem()).batches
            assert bool(batches) == bool(plan._SMALL_SAMPLE)
            times.append(warm_milliseconds(task))
        print(f"{name:10}{times[0]:12.0f}{times[1]:10.0f}", flush=True)


if __name__ == "__main__":
    main()
