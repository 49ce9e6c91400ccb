"""A table of coefficients."""

import warnings
from typing import Any

import jax
import numpy as np
import scipy.special

from jaxvr import checks, extras, staging
from jaxvr.driver.result import Result
from jaxvr.driver.solve import ConvergenceWarning
from jaxvr.inference import likelihood
from jaxvr.inference.covariance import covariance
from jaxvr.problems.base import Problem


def summary(
    problem: Problem,
    result: Result,
    robust: bool = False,
    clusters: Any = None,
    level: float = 0.95,
) -> Any:
    """A data frame with a row for each named coefficient. It needs the extra `pandas`.

    The columns are `coef`, `std_err`, `z`, `p`, and the interval's `lower` and `upper` ends, all
    by the normal approximation. For a built-in model its `attrs` hold the `deviance`, `aic`,
    `log_likelihood` and `dispersion`.

    Args:
      problem: as for `covariance`, and so are `robust` and `clusters`.
      result: from solving it.
      level: the intervals' confidence.

    Examples:
      >>> problem = jaxvr.poisson([[0], [0], [1], [1]], [10, 15, 40, 60], intercept=True)
      >>> print(jaxvr.summary(problem, jaxvr.solve(problem))[["coef", "std_err"]].round(2))
                 coef  std_err
      x0         1.39     0.22
      intercept  2.53     0.20
    """
    extras.require("pandas", "pandas", "jaxvr.summary")
    import pandas as pd

    if not isinstance(result, Result) or np.ndim(result.code):
        raise TypeError("result must be one run's, from jaxvr.solve or one lane of a sweep")
    if not (level := checks.as_positive("level", level)) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level:g}")
    errors = np.sqrt(np.diag(covariance(problem, result.params, robust, clusters)))
    if not result.converged:
        warnings.warn(f"The table is not of a minimum. {result.message}", ConvergenceWarning, 2)

    params = problem.as_params(result.params, "result")
    coef = np.concatenate(
        [np.ravel(a) for a in jax.tree.leaves(problem.fitted(params))], dtype=float
    )
    with jax.enable_x64(True), staging.eagerly():
        z, half = coef / errors, scipy.special.ndtri(0.5 + level / 2) * errors
        columns = {"coef": coef, "std_err": errors, "z": z, "p": 2 * scipy.special.ndtr(-abs(z))}
        columns |= {"lower": coef - half, "upper": coef + half}
        table = pd.DataFrame(columns, index=likelihood.names(problem, params))
        if likelihood.is_known(problem):
            table.attrs = likelihood.statistics(*likelihood.in_float64(problem, params), len(coef))
    return table
