"""Checking a linear model's input, and putting it on the device."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvr import checks, frames, matrices, narrowing, staging
from jaxvr.checks import Array
from jaxvr.penalties import Box, box
from jaxvr.problems import losses
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.regulariser import Regulariser

# From the targets and which rows count (None for all), the loss and the targets in its coding.
_Encode = Callable[[Array, Array], tuple[losses.Loss, Array]]


def build(
    encode: _Encode,
    X: Any,
    y: Any,
    regulariser: Regulariser,
    weights: Any,
    offset: Any,
    intercept: bool,
    wide_targets: bool = False,
) -> LinearModel:
    given, X = X, matrices.as_input(X)
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have shape (n, d), not {X.shape}; one feature is X.reshape(-1, 1)"
        )
    checks.require_choice("intercept", intercept, (False, True))
    (n, d), dtype = X.shape, checks.float_dtype(X.dtype)
    if n == 0 or d + intercept == 0:
        raise ValueError(f"X has no {'columns' if n else 'rows'}: its shape is {X.shape}")

    weights, total = checks.as_weights(weights, n, dtype), _total(weights, n, dtype)
    counts = np.ones(n, bool) if weights is None else weights != 0
    y = checks.as_array("y", y)
    if not (wide_targets and y.ndim > 1 and len(y) == n and y.shape[1:] != (1,)):
        if y.ndim == 2 and len(y) == n and y.shape[1] > 1:
            raise ValueError(
                f"y must have one entry for each of the {n} rows, not {y.shape}. To fit each "
                "column, build the problem with y[:, 0] and call jaxvr.sweep(problem, y=y.T)."
            )
        y = checks.as_column("y", y, n)
    loss, y = encode(_clean("y", y, weights, dtype), counts)
    outputs = loss.outputs
    if offset is not None:
        offset = _clean("offset", _as_offset(offset, (n, *outputs)), weights, dtype)
    regulariser = _fitted_to(regulariser, (d, *outputs), dtype)

    frames.require_preserved("X", given, X, dtype, weights, narrowing.FEATURE_SHARE)
    matrix, finite = matrices.as_matrix(X, weights)
    sound = checks.require_finite_rows("X", finite, weights)
    y = checks.namespace(y, sound).where(sound, y, np.nan).astype(dtype)
    y, weights, offset, regulariser = jax.device_put((y, weights, offset, regulariser))
    narrowed = X.dtype == np.float64 and dtype == np.float32
    options = bool(intercept), narrowed, None, total
    problem = LinearModel(matrix, y, weights, offset, regulariser, loss, *options)
    return frames.with_columns(problem, frames.labels(given))


def _total(weights: Any, n: int, dtype: np.dtype) -> Array | None:
    with np.errstate(over="ignore"):
        return (
            None if weights is None else checks.as_column("weights", weights, n).astype(dtype).sum()
        )


def _clean(name: str, rows: Array, weights: Array | None, dtype: np.dtype) -> Array:
    """The array in `dtype`, with 0 for whatever is not finite in a row of weight 0."""
    narrowing.require_preserved(name, rows, dtype, weights)
    xp = checks.namespace(rows, weights)
    with np.errstate(over="ignore"):
        rows = xp.asarray(rows).astype(dtype)
    sound = checks.require_finite_rows(name, checks.finite_rows(rows), weights)
    if weights is not None:
        rows = xp.where(xp.abs(rows) < np.finfo(dtype).max, rows, 0)
    return xp.where(sound, rows, np.nan) if staging.is_traced(sound) else rows


def _as_offset(offset: Any, shape: tuple[int, ...]) -> Array:
    offset = checks.as_array("offset", offset)
    if offset.ndim == 0:
        return checks.namespace(offset).broadcast_to(offset, shape)
    if len(shape) == 1:
        return checks.as_column("offset", offset, shape[0])
    if offset.shape != shape:
        raise ValueError(f"offset must have shape {shape}, not {offset.shape}")
    return offset


def per_coefficient(name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """A strength or a bound, shaped to broadcast against coefficients of this shape.

    A vector is always one for each feature, even if there are as many classes.
    """
    array = checks.as_array(name, getattr(x, "coef", x))
    if array.shape == shape[:1]:
        return array.reshape(shape[:1] + (1,) * len(shape[1:]))
    if array.shape not in ((), shape) and not (
        array.ndim == len(shape) == 2 and array.shape in ((shape[0], 1), (1, shape[1]))
    ):
        each = f", or {shape}, one for each coefficient" * (len(shape) > 1)
        raise ValueError(
            f"{name} must be a number or have shape {shape[:1]}, one for each feature{each}; "
            f"but {name} has shape {array.shape}"
        )
    return array


def _fitted_to(regulariser: Regulariser, shape: tuple[int, ...], dtype: np.dtype) -> Regulariser:
    def fitted(name: str, strength: Any) -> Array:
        return per_coefficient(name, strength, shape).astype(dtype)

    if isinstance(penalty := regulariser.penalty, Box):
        penalty = box(*(per_coefficient(b, getattr(penalty, b), shape) for b in ("lower", "upper")))
    elif penalty is not None:  # so that a misfit is found here
        jax.eval_shape(
            lambda w: penalty.value(penalty.prox(w, 1.0)), jax.ShapeDtypeStruct(shape, dtype)
        )
    l1 = None if regulariser.l1 is None else fitted("l1", regulariser.l1)
    return Regulariser(fitted("l2", regulariser.l2), l1, penalty)
