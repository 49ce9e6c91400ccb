"""Following a penalty from strong to weak, each lane starting from those before it."""

from typing import NamedTuple

import jax
import numpy as np

from jaxvr import staging
from jaxvr.driver.loop import Run
from jaxvr.driver.stopping import Status
from jaxvr.tree import PyTree

_REMEMBERED = 3  # A polynomial through more solutions magnifies their errors too much,
_MAX_GAIN = 16  # and none may do so by more than this.


class Trail(NamedTuple):
    """What lanes hand on to the next. The arrays lead with the axes of their block."""

    cold: PyTree  # The first lane started here.
    solutions: list[PyTree]  # The latest comes first.
    length: np.ndarray  # So many converged in a row; it is −1 if even the latest is of no use.

    @staticmethod
    def starting_at(run: Run) -> "Trail":
        cold = jax.tree.map(np.asarray, run.state.params)
        return Trail(cold, [cold] * _REMEMBERED, np.full(np.shape(run.code), -1))

    def extended(self, run: Run) -> "Trail":
        """The trail after a run has ended."""
        solutions = [jax.tree.map(np.asarray, run.state.params), *self.solutions[:-1]]
        length = np.where(run.state.converged, np.maximum(self.length, 0) + 1, 0)
        return Trail(self.cold, solutions, np.where(run.code == Status.diverged, -1, length))

    def guess(self, shares: np.ndarray) -> PyTree:
        """Where the trail leads, from one strength's `extrapolations`."""
        shares = shares[np.clip(self.length, 0, _REMEMBERED)]

        def combine(*solutions: np.ndarray) -> np.ndarray:
            stacked = np.stack(solutions, axis=-1)
            padding = (1,) * (stacked.ndim - shares.ndim)
            weights = shares.reshape(*shares.shape[:-1], *padding, _REMEMBERED)
            return (weights * stacked).sum(axis=-1).astype(stacked.dtype)

        return staging.select(self.length < 0, self.cold, jax.tree.map(combine, *self.solutions))


def extrapolations(strengths: np.ndarray, smooth: bool) -> np.ndarray:
    """For each strength and each length of trail, the shares of its solutions in the next start.

    A smooth path is continued by a polynomial in log(strength). One with breakpoints is not,
    since that would lose the exact zeros.
    """
    shares = np.zeros((len(strengths), _REMEMBERED + 1, _REMEMBERED))
    shares[..., 0] = 1
    with np.errstate(all="ignore"):  # strengths of 0 and repeated ones fail the test of the gain
        logs = np.log(strengths)
        for step in range(len(logs) if smooth else 0):
            for length in range(2, min(step, _REMEMBERED) + 1):
                nodes = logs[step - length : step][::-1]
                others = [np.delete(nodes, j) for j in range(length)]
                lagrange = np.prod((logs[step] - others) / (nodes[:, None] - others), axis=1)
                if np.abs(lagrange).sum() < _MAX_GAIN and nodes[0] - logs[step] < 1.5:
                    shares[step, length:, :length] = lagrange
    return shares
