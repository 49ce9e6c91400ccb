"""What a progress bar and stepping from Python cost, against one program under `jit`."""

import argparse
import os
import signal
import threading
import time

import jax
import numpy as np

import jaxvr
from benchmarks import datasets


def timed(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def delay_of_interrupt(function, after):
    """The seconds from Ctrl-C until `function` has stopped and its last call has ended."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    began = time.perf_counter()
    timer.start()
    try:
        function()
    except KeyboardInterrupt:
        jax.block_until_ready(jax.live_arrays())
        return time.perf_counter() - began - after
    timer.cancel()
    raise RuntimeError("the solve ended before the interrupt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    problem, method = jaxvr.logistic(*datasets.tall(n=args.rows), l2=1e-6), jaxvr.svrg()
    whole = jax.jit(lambda problem: jaxvr.solve(problem, method, tol=0, max_epochs=args.epochs))

    def unbroken():
        return whole(problem)

    def with_bar():
        return jaxvr.solve(problem, method, tol=0, max_epochs=args.epochs, progress=True)

    first, _ = timed(with_bar), unbroken()
    times = np.array([[timed(unbroken), timed(with_bar)] for _ in range(args.repeats)])
    (plain, shown), costs = np.median(times, axis=0), times[:, 1] / times[:, 0] - 1
    print(f"first call {first:.2f} s; then {plain:.2f} s unbroken and {shown:.2f} s with a bar")
    print(f"cost: median {np.median(costs):+.1%}, from {costs.min():+.1%} to {costs.max():+.1%}")
    print(f"Ctrl-C took {delay_of_interrupt(with_bar, plain / 3):.2f} s")


if __name__ == "__main__":
    main()
