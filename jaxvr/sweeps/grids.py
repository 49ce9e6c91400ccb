"""The strengths along which to follow a path."""

from typing import Any

import jax
import numpy as np

from jaxvr import checks, staging
from jaxvr.newton import faces
from jaxvr.newton.flattening import flatten
from jaxvr.problems.base import Problem, require_problem
from jaxvr.problems.regulariser import Regulariser
from jaxvr.tree import PyTree, replace, zeros_like


class NoPath(ValueError):
    """The null model is the solution for every l1."""


def penalty_grid(
    problem: Problem, size: int = 100, ratio: float | None = None, init: PyTree = None
) -> np.ndarray:
    """Values of l1 for `sweep`, from the least that makes every coefficient 0, downwards.

    They are evenly spaced in the logarithm, and take no account of the problem's own l1.

    Args:
      problem: any problem. Its weights, offset, intercept and bounds all count.
      size: the number of values.
      ratio: the last value over the first. As in glmnet it is 1e-4 by default, or 1e-2 if there
        are more columns than rows.
      init: parameters of the right shapes, for a `finite_sum`.

    Examples:
      >>> problem = jaxvr.least_squares([[1.0], [-1.0]], [2, -2])
      >>> print(jaxvr.penalty_grid(problem, size=3).round(4))
      [2.e+00 2.e-02 2.e-04]
    """
    require_problem(problem)
    size, ratio = checks.as_count("size", size), checks.as_positive("ratio", ratio)
    if ratio is not None and ratio >= 1:
        raise ValueError(f"ratio must be below 1, not {ratio}")
    model: Any = problem
    own = problem.regulariser
    penalty = own.penalty if own.structure == "piecewise" else None
    zeros = None if init is None else zeros_like(problem.as_params(init, "init"))
    with staging.eagerly():
        objective: Any = flatten(replace(model, regulariser=Regulariser(0.0, 1.0, penalty)), zeros)
        coordinates, pieces = objective.coordinates, objective.regulariser.pieces
        w = objective.baseline.w if objective.baseline else coordinates.from_params(zeros)
        grad, w, pieces = jax.device_get((objective.evaluate(w).grad, w, pieces))
        # A coefficient that a bound holds back needs no l1.
        slopes = faces.least_subgradient(grad, w, pieces._replace(l1=0))
    largest = float(np.abs(slopes * (np.asarray(pieces.l1) > 0)).max())
    if not 0 < largest < np.inf:
        raise NoPath(f"problem has no path: its largest gradient at the null model is {largest}")
    n, dim = objective.sizes
    largest *= 1 + objective.eps**0.75  # Rounding must not free the first coefficient.
    return largest * np.geomspace(1, ratio or (1e-4 if n >= dim else 1e-2), size)
