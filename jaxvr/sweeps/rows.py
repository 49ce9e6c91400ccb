"""Axes that have one number for each row: targets, weights and folds. None of them copies X."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvr import checks, devices, staging, tree
from jaxvr.checks import Array
from jaxvr.problems import building
from jaxvr.problems.base import Problem
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.losses import Logistic


def as_weight_sets(problem: Problem, sets: list) -> Array:
    def check(weights: Array) -> Array:
        weights = checks.as_weights(weights, problem.n, _dtype(problem))
        if not staging.is_traced((weights, problem)) and not weights[_counts(problem)].any():
            raise ValueError("weights must not be 0 wherever the problem's own are positive")
        return weights

    return _each(problem, "weights", sets, check)


def as_targets(problem: LinearModel, targets: list) -> Array:
    """Each y as the problem's constructor would check and encode it."""
    return _each(problem, "y", targets, functools.partial(building.targets_for, problem))


def for_targets(problem: Any, targets: Array) -> LinearModel:
    """The problem, with a loss that suits all these targets: some may be proportions."""
    if not isinstance(problem.row_loss, Logistic):
        return problem
    loss, _ = problem.row_loss.for_targets(targets, _counts(problem)[None], False)
    return tree.replace(problem, row_loss=loss)


def as_folds(problem: Problem, folds: Any) -> tuple[Array, Array]:
    """For each fold, how often each row is fitted, and how often it is held out."""
    if isinstance(folds, numbers.Number):
        labels = _deal(problem, checks.as_count("folds", folds, least=2))
    elif hasattr(folds, "get_n_splits") and not isinstance(folds, type):
        y = staging.to_host(problem.y) if isinstance(problem, LinearModel) else None
        try:
            pairs = list(folds.split(np.empty((problem.n, 0)), y))
        except ValueError as error:
            raise ValueError(
                f"folds could not split the rows: {error} A splitter is given only y. If it needs "
                "more, pass folds=list(splitter.split(X, y, groups))."
            ) from error
        return _from_pairs(problem, pairs)
    elif not np.iterable(folds):
        raise TypeError(
            "folds must be a count, a label for each row, a scikit-learn splitter, or "
            f"(train, test) pairs of indices; got {type(folds).__name__}"
        )
    elif (folds := list(folds)) and isinstance(folds[0], tuple | list):
        return _from_pairs(problem, folds)
    else:
        if np.ndim(folds) != 1:
            raise ValueError("folds must have one label for each row; pass masks as weights=")
        labels = _as_rows(problem, "folds", np.unique(folds, return_inverse=True)[1])
    held_out = labels[None] == np.unique(labels[_counts(problem)])[:, None]
    if len(held_out) < 2:
        raise ValueError("folds must have at least two different labels")
    return ~held_out, held_out


def reweighted(problem: Any, factors: list[Array]) -> tuple[Any, Array]:
    """The problem with its weights multiplied by these, and the share of them that was left."""
    weights = problem.row_weights(_dtype(problem))
    for factor in factors:
        weights = weights * factor.astype(weights.dtype)
    share = weights.mean()
    return tree.replace(problem, weights=jax.device_put(weights / share), usable=None), share


def _deal(problem: Problem, count: int) -> np.ndarray:
    """Shuffled rows dealt out in turn, class by class, so that folds are alike."""
    counts = _counts(problem)
    if count > counts.sum():
        raise ValueError(f"folds must be at most the {counts.sum()} rows, not {count}")
    classes = np.zeros(problem.n)
    if isinstance(problem, LinearModel) and problem.row_loss.classifies:
        classes = classes if staging.is_traced(problem.y) else staging.to_host(problem.y)
    labels = np.empty(problem.n, int)
    shuffle = np.random.default_rng(0).random(problem.n)
    labels[np.lexsort((shuffle, classes, ~counts))] = np.arange(problem.n) % count
    return labels


def _from_pairs(problem: Problem, pairs: list) -> tuple[Array, Array]:
    def times(rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        whole = rows.ndim == 1 and rows.size and rows.dtype.kind in "iu"
        if not (whole and 0 <= rows.min() <= rows.max() < problem.n):
            raise ValueError(f"folds must hold non-empty lists of rows from 0 to {problem.n - 1}")
        return np.bincount(rows, minlength=problem.n).astype(np.float32)

    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("folds must be (train, test) pairs; pass masks as weights=")
    fitted, held_out = (np.stack([times(pair[side]) for pair in pairs]) for side in (0, 1))
    return fitted, held_out


def _each(problem: Problem, name: str, values: list, check: Callable[[Array], Array]) -> Array:
    checked = []
    for position, value in enumerate(values):
        try:
            checked.append(check(_as_rows(problem, name, value)))
        except ValueError as error:
            hint = " Transpose it." * (len(values) == problem.n != np.size(value) > 1)
            raise ValueError(f"In entry {position} of the axis {name}: {error}.{hint}") from None
    return checks.namespace(checked).stack(checked)


def _as_rows(problem: Problem, name: str, rows: Any) -> Array:
    """One entry for each row. Those that `shard_rows` added may be left out."""
    rows = checks.as_array(name, rows)
    length = len(rows) if rows.ndim else 0
    if length < problem.n and devices.is_spread(problem) and not _counts(problem)[length:].any():
        return devices.pad_rows(np.asarray(rows), problem.n)
    if length != problem.n:
        raise ValueError(
            f"{name} must have one entry for each of the {problem.n} rows, not shape {rows.shape}"
        )
    return rows


def _counts(problem: Problem) -> np.ndarray:
    """Which rows have weight, as far as can be read."""
    if problem.weights is None or staging.is_traced(problem.weights):
        return np.ones(problem.n, bool)
    return staging.to_host(problem.weights) != 0


def _dtype(problem: Problem) -> Any:
    linear = isinstance(problem, LinearModel)
    return problem.X.dtype if linear else jax.dtypes.canonicalize_dtype(np.float64)  # type: ignore[attr-defined]
