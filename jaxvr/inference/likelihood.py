"""What a fit's likelihood says: its dispersion, deviance and AIC."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxvr import checks, frames, staging, tree
from jaxvr.problems.base import Problem
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.losses import Likelihood
from jaxvr.staging import stage
from jaxvr.tree import PyTree


def is_known(problem: Problem) -> bool:
    return isinstance(problem, LinearModel) and isinstance(problem.row_loss, Likelihood)


def in_float64(problem: Any, params: PyTree) -> tuple[Any, PyTree]:
    """The problem and its parameters, copied only if they are narrower. x64 must be on."""
    if any(np.ndim(leaf) and leaf.dtype == np.float32 for leaf in jax.tree.leaves(problem)):
        checks.require_memory("A float64 copy of the data", 2 * tree.nbytes(problem))
        problem = jax.device_put(staging.with_floats(problem, np.float64))
    return problem, staging.with_floats(params, np.float64)


def counted(problem: Problem) -> np.ndarray:
    """Which rows have weight."""
    weights = problem.weights
    return np.ones(problem.n, bool) if weights is None else staging.to_host(weights) != 0


def total_weight(model: LinearModel) -> float:
    return float(counted(model).sum() if model.total_weight is None else model.total_weight)


def degrees_of_freedom(problem: Problem, size: int) -> int:
    if (n := int(counted(problem).sum())) <= size:
        raise ValueError(f"problem has {n} rows, which leave nothing over from {size} parameters")
    return n - size


def dispersion(model: Any, params: PyTree, size: int, pearson: float | None = None) -> float:
    """Pearson's χ² over its degrees of freedom, or 1 for a family that has none.

    `pearson` is the mean of his squares, if that is known already.
    """
    if not model.row_loss.has_dispersion:
        return 1.0
    pearson = float(_means(model, params)[2]) if pearson is None else pearson
    return pearson * total_weight(model) / degrees_of_freedom(model, size)


def statistics(model: Any, params: PyTree, size: int) -> dict[str, float]:
    """The dispersion, the deviance, the log-likelihood and AIC."""
    (loss, excess, pearson), total = map(float, _means(model, params)), total_weight(model)
    estimated, counts = dispersion(model, params, size, pearson), counted(model)
    # A normal model's likelihood is taken at the variance that maximises it.
    used = 2 * loss * total / counts.sum() if model.row_loss.quadratic else estimated
    y, weights = (
        staging.to_host(model.y),
        staging.to_host(model.row_weights(float)) * total / model.n,
    )
    constant = np.sum(model.row_loss.normaliser(y[counts], weights[counts], used))
    log_likelihood = float(constant - np.divide(total * loss, used))
    return {
        "dispersion": estimated,
        "deviance": 2 * total * excess,
        "log_likelihood": log_likelihood,
        "aic": 2 * size - 2 * log_likelihood,
    }


def names(problem: Problem, params: PyTree) -> list:
    """A name for each fitted parameter."""
    if isinstance(problem, LinearModel):
        columns = frames.columns_of(problem) or [f"x{j}" for j in range(problem.X.shape[1])]
        columns = [*columns, *["intercept"] * problem.fit_intercept]
        if not problem.outputs:
            return columns
        return [f"{column}[{k}]" for column in columns for k in range(problem.outputs[0])]
    return [
        jax.tree_util.keystr(path, simple=True, separator=".") + str(list(index)) * bool(index)
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(np.shape(leaf))
    ]


@stage
def _means(model: Any, params: PyTree) -> tuple[Array, Array, Array]:
    """The means of the loss, of its excess over a perfect fit's, and of Pearson's squares."""
    z, y, loss = model.predictions(params), model.y, model.row_loss
    values, squares = loss.value(z, y), loss.derivative(z, y) ** 2 / loss.information(z, y)
    return model.mean(values), model.mean(values - loss.least_value(y)), model.mean(squares)
