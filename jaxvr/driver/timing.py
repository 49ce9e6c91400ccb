"""The seconds that a method itself takes, without compilation or the stopping test."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvr import staging
from jaxvr.driver.result import History


class Timed:
    """A stepper with a stopwatch, for one eager run."""

    def __init__(self, stepper: Any) -> None:
        self.stepper, self.total, self.totals = stepper, 0.0, [0.0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stepper, name)

    def init(self, *arguments: Any) -> Any:
        state, self.total = _timed(lambda: self.stepper.init(*arguments))
        return state

    def epoch(self, *arguments: Any) -> Any:
        (state, records), seconds = _timed(lambda: self.stepper.epoch(*arguments))
        if idle := self.stepper.idle_work(state):
            # The two times are noisy, and a clock must move forward.
            seconds = max(seconds - _timed(idle)[1], seconds / 100)
        self.total += seconds
        self.totals.append(self.total)
        return state, records

    def seconds(self, history: History) -> np.ndarray:
        """The time so far after each epoch. Starting counts as part of the first."""
        seconds = np.full_like(history.value, np.nan)
        seconds[: len(self.totals)] = self.totals
        return seconds


def once_compiled(run: Callable[[], Any]) -> Any:
    """`run()`, and the same again if it had to compile."""
    before, outcome = staging.compilations(), run()
    return outcome if staging.compilations() == before else run()


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - began
