"""The covariance of fitted parameters: the model's own, or a sandwich."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, frames, staging
from jaxvr.inference import likelihood
from jaxvr.newton.flattening import flatten
from jaxvr.newton.objective import Objective, Point
from jaxvr.problems.base import Problem, require_problem
from jaxvr.products import column_products
from jaxvr.staging import stage
from jaxvr.tree import PyTree

_SCORES_AT_ONCE = 2**21  # entries
_MATRICES = 6  # So many of the answer's size exist at once.


def covariance(
    problem: Problem, params: PyTree, robust: bool = False, clusters: Any = None
) -> np.ndarray:
    """The covariance of the coefficients, and then of the intercept if there is one, in float64.

    By default it is the model's own: the dispersion over the Fisher information. `robust` gives
    White's sandwich (HC0), which holds even if the model's variance is wrong. A loss of your own
    need not be a likelihood, so it always gets the sandwich. The parameters of a `finite_sum`
    come in the order of `jax.flatten_util.ravel_pytree`.

    Args:
      problem: one with no penalty but l2. Its weights count as they were given: a row of weight w
        is the mean of w trials or observations.
      params: its solution.
      robust: whether to use the sandwich.
      clusters: a label for each row. The sandwich then allows any correlation within a cluster,
        and is multiplied by G/(G − 1)·(n − 1)/(n − k) for G clusters and k parameters.

    Examples:
      >>> problem = jaxvr.logistic([[1.0]], [0.5], weights=[100])
      >>> print(jaxvr.covariance(problem, jaxvr.solve(problem).params).round(3))
      [[0.04]]
    """
    _require_suitable(problem, params, robust)
    labels = None if clusters is None else _as_clusters(problem, clusters)
    params = problem.as_params(params, "params")
    size = sum(leaf.size for leaf in jax.tree.leaves(problem.fitted(params)))
    rows = size * _MATRICES + (0 if labels is None else 2 * (labels.max() + 1))
    checks.require_memory(f"The covariance of {size:,} parameters", 8 * size * rows)
    is_sandwich = robust or labels is not None or not likelihood.is_known(problem)

    with jax.enable_x64(True), staging.eagerly():
        wide, params = likelihood.in_float64(problem, params)
        objective = flatten(wide, params)
        point = objective.evaluate(objective.coordinates.from_params(params))
        if objective.may_separate and objective.separates(point.w):
            raise ValueError("problem is not identified: its classes separate. Add l2.")
        root = _inverse_root(problem, objective, point, _hessian(objective, point, is_sandwich))
        if is_sandwich:
            meat = _meat(objective, point, labels) * _correction(problem, labels, size)
            middle = root @ meat @ root.T
        else:
            middle = np.eye(len(root)) * likelihood.dispersion(wide, params, size)
            middle /= likelihood.total_weight(wide)
        steps = _in_users_terms(problem, objective, root)
    result = steps.T @ middle @ steps
    return (result + result.T) / 2


def _require_suitable(problem: Any, params: Any, robust: Any) -> None:
    require_problem(problem)
    if hasattr(params, "state"):
        raise TypeError("params must be a result's `.params`, not the result")
    if staging.must_trace(problem, params):
        raise TypeError("covariance checks the Hessian's rank, so it cannot run under jit or vmap")
    checks.require_choice("robust", robust, (False, True))
    if not problem.is_smooth:
        raise ValueError(
            "problem has l1 or a constraint, whose choice of coefficients makes their errors far "
            "from normal. Fit the chosen columns without it, on rows that took no part in choosing."
        )


def _as_clusters(problem: Problem, clusters: Any) -> np.ndarray:
    """Each row's cluster as a number from 0. A row of weight 0 joins the first."""
    clusters, counts = np.asarray(clusters), likelihood.counted(problem)
    if clusters.shape != (problem.n,):
        raise ValueError(
            f"clusters must have one label for each of the {problem.n} rows, not {clusters.shape}"
        )
    missing = np.array([label is None or label != label for label in clusters.tolist()])
    checks.require_rows("clusters", clusters, ~(missing & counts), "have no missing label")
    labels = np.zeros(problem.n, np.int32)
    labels[counts] = np.unique(clusters[counts], return_inverse=True)[1]
    if not labels.any():
        raise ValueError("clusters must have at least two different labels")
    return labels


def _hessian(objective: Any, point: Point, observed: bool) -> np.ndarray:
    """The Hessian of f as one matrix. Unless it is `observed`, it is the expected one."""
    hessian, (outputs, dim) = objective.hessian(point), point.w.shape
    if outputs > 1:
        basis = np.eye(outputs * dim).reshape(-1, outputs, dim)
        return np.stack([np.ravel(hessian.product(v)) for v in basis])
    return np.asarray(_of_losses(hessian, observed)) + np.diag(np.ravel(hessian.l2))


@functools.partial(stage, static_argnums=1)
def _of_losses(hessian: Any, observed: bool) -> Array:
    return hessian.whole(observed)


def _inverse_root(problem: Problem, objective: Any, point: Point, H: np.ndarray) -> Any:
    """R with RᵀR = H⁻¹."""
    if not np.isfinite(H).all():
        raise ValueError("params gives a Hessian that is not finite")
    diagonal = np.diag(H)
    # All that centring leaves of a constant column is rounding.
    size = np.ravel(objective.uncentred(np.abs(diagonal).reshape(point.w.shape), point))
    scale = 1 / np.sqrt(np.where(np.abs(diagonal) > 1e-24 * size, np.abs(diagonal), size + 1))
    values, vectors = np.linalg.eigh(scale[:, None] * H * scale)
    if values[0] < -1e-8:
        raise ValueError("params is not a minimum: the objective curves downwards there")
    if values[0] < 1e-13 * len(H):
        null = scale * np.where(np.abs(vectors[:, 0]) > 0.01, vectors[:, 0], 0)
        terms = _in_users_terms(problem, objective, np.diag(null)[null != 0])
        involved = np.flatnonzero(np.abs(terms.sum(axis=0)) > 1e-6 * np.abs(terms).sum(axis=0))
        every = likelihood.names(problem, objective.coordinates.to_params(point.w))
        names = [every[k] for k in involved]
        raise ValueError(
            f"problem is not identified: {frames.show(names, 'parameter')} can change together "
            "without changing the fit. Drop a column, as get_dummies(drop_first=True) does, or add "
            "l2. A multinomial model needs l2 and no intercept."
        )
    return (scale[:, None] * vectors / np.sqrt(values)).T


def _meat(objective: Objective, point: Point, labels: np.ndarray | None) -> np.ndarray:
    """The sum of the outer products of the rows' scores, or of the clusters' sums of them."""
    n, size = objective.n, point.w.size
    total = np.zeros((size if labels is None else labels.max() + 1, size))
    step = min(n, max(256, _SCORES_AT_ONCE // size))
    for start in range(0, n, step):
        rows = np.arange(start, start + step, dtype=np.int32)
        scores = _scores(objective, point, rows)
        if labels is None:
            total += np.asarray(_products(scores))
        else:
            np.add.at(total, labels[np.minimum(rows, len(labels) - 1)], np.asarray(scores))
    return total if labels is None else total.T @ total


@stage
def _scores(objective: Objective, point: Point, rows: Any) -> Array:
    scores = objective.scores(point, jnp.minimum(rows, objective.n - 1))
    return jnp.where(rows[:, None] < objective.n, scores, 0)


_products = stage(column_products)


def _correction(problem: Problem, labels: np.ndarray | None, size: int) -> float:
    if labels is None:
        return 1.0
    groups, n = labels.max() + 1, likelihood.counted(problem).sum()
    return groups / (groups - 1) * (n - 1) / likelihood.degrees_of_freedom(problem, size)


def _in_users_terms(problem: Problem, objective: Objective, steps: np.ndarray) -> np.ndarray:
    """Each row, a step in the flat coordinates, as a change in the fitted parameters."""
    coordinates = objective.coordinates
    changes = (problem.fitted(coordinates.to_step(s.reshape(coordinates.shape))) for s in steps)
    return np.stack([np.concatenate([*map(np.ravel, jax.tree.leaves(c))]) for c in changes])
