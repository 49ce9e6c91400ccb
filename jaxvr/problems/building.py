"""Checking a linear model's input, and putting it on the device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import checks, devices, frames, matrices, narrowing, staging
from jaxvr.checks import Array
from jaxvr.matrices.streamed import as_streamed
from jaxvr.penalties import Box, box
from jaxvr.problems import losses
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.regulariser import Regulariser, penalty_prox, penalty_value
from jaxvr.streams.reader import Reader
from jaxvr.streams.source import Stream


class _Options(NamedTuple):
    n: int
    dtype: np.dtype
    intercept: bool
    wide_targets: bool


class Rows(NamedTuple):
    loss: losses.Loss
    y: Array
    weights: Array | None
    offset: Array | None
    total_weight: Array | None


def build(
    loss: losses.Loss,
    X: Any,
    y: Any,
    regulariser: Regulariser,
    weights: Any,
    offset: Any,
    intercept: bool,
    wide_targets: bool = False,
) -> LinearModel:
    given, X = X, matrices.as_input(X)
    if isinstance(X, Stream) and len(X.shape) != 2:
        raise ValueError(
            f"X must be a stream of blocks of shape (rows, d), not {X.block(0).shape}. Each entry "
            "of a list is a block, so make a list of rows an array first."
        )
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have shape (n, d), not {X.shape}; one feature is X.reshape(-1, 1)"
        )
    checks.require_choice("intercept", intercept, (False, True))
    (n, d), dtype = X.shape, checks.float_dtype(X.dtype)
    if n == 0 or d + intercept == 0:
        raise ValueError(f"X has no {'columns' if n else 'rows'}: its shape is {X.shape}")

    y, weights, offset = (
        None if rows is None else checks.as_array(name, rows)
        for name, rows in {"y": y, "weights": weights, "offset": offset}.items()
    )
    if reader := Reader("X", X) if isinstance(X, Stream) else None:
        n, join = reader.shape[0], functools.partial(_of_all_processes, reader)
        y, weights, offset = map(join, (y, weights, offset))
    rows = _checked_anywhere(
        loss, y, weights, offset, _Options(n, dtype, bool(intercept), wide_targets)
    )
    regulariser, y = _fitted_to(regulariser, (d, *rows.loss.outputs), dtype), rows.y

    if reader:
        matrix, columns = as_streamed(reader, rows.weights), X.columns
    else:
        frames.require_preserved("X", given, X, dtype, rows.weights, narrowing.FEATURE_SHARE)
        matrix, finite = matrices.as_matrix(X, rows.weights, regulariser.is_isotropic)
        columns = frames.labels(given)
        if staging.is_traced(sound := checks.require_finite_rows("X", finite, rows.weights)):
            y = jnp.where(sound, y, np.nan)
    y, weights, offset, regulariser = jax.device_put((y, rows.weights, rows.offset, regulariser))
    narrowed = X.dtype == np.float64 and dtype == np.float32
    problem = LinearModel(
        matrix,
        y,
        weights,
        offset,
        regulariser,
        rows.loss,
        bool(intercept),
        narrowed,
        None,
        rows.total_weight,
    )
    return frames.with_columns(problem, columns)


def _checked_anywhere(loss: Any, y: Array, weights: Any, offset: Any, options: _Options) -> Rows:
    """Arrays on a device are checked there, and come to the host only to explain a doubt."""
    given = devices.let_compiler_partition((y, weights, offset))
    if any(map(checks.is_on_device, given)) and not staging.must_trace(loss, given):
        if loss.outputs == (0,) and (largest := float(_largest(y, weights, options))) < 2**24:
            loss = losses.Multinomial(max(2, int(largest) + 1))
        if loss.outputs != (0,):
            with staging.without_default_mesh(True):
                rows, is_sound, is_whole = _checked_on_device(loss, *given, options)
            if is_sound:  # A trace cannot tell labels from proportions.
                return rows._replace(loss=loss) if is_whole else rows
    return _checked(loss, y, weights, offset, options)


def weights_of(weights: Any, n: int, dtype: np.dtype) -> Array | None:
    """`checks.as_weights`, on the device if they are there."""
    if checks.is_on_device(weights):
        scaled, is_sound = _weights_on_device(weights, n, dtype)
        if staging.is_traced(is_sound) or is_sound:
            return scaled
    return checks.as_weights(weights, n, dtype)


def targets_for(problem: LinearModel, y: Array) -> Array:
    """Other targets for the problem. One with no finite fit is let through, to get its status."""
    options = _Options(problem.n, problem.X.dtype, False, problem.y.ndim > 1)
    return _checked(problem.row_loss, y, problem.weights, None, options).y


def _checked(loss: Any, y: Array, weights: Any, offset: Any, options: _Options) -> Rows:
    (n, dtype, intercept, wide_targets), total = options, None
    if weights is not None:
        with np.errstate(over="ignore"):
            total = checks.as_column("weights", weights, n).astype(dtype).sum()
    weights = checks.as_weights(weights, n, dtype)
    counts = np.ones(n, bool) if weights is None else weights != 0
    has_columns = y.ndim > 1 and len(y) == n and y.shape[1:] != (1,)
    if has_columns and not wide_targets:
        raise ValueError(
            f"y must have one entry for each of the {n} rows, not {y.shape}. To fit each "
            "column, build the problem with y[:, 0] and call jaxvr.sweep(problem, y=y.T)."
        )
    y = _clean("y", y if has_columns else checks.as_column("y", y, n), weights, dtype)
    fitted, y = checks.returned_pair(
        "for_targets", loss.for_targets(y, counts, intercept), "loss, y"
    )
    if offset is not None:
        offset = _clean("offset", _as_offset(offset, (n, *fitted.outputs)), weights, dtype)
    # A user's loss may be wrapped as a constant, and must stay so.
    return Rows(
        fitted if isinstance(loss, losses.Loss) else loss, y.astype(dtype), weights, offset, total
    )


@functools.partial(staging.program, static_argnums=4)
def _checked_on_device(loss: Any, y: Array, weights: Any, offset: Any, options: _Options) -> tuple:
    """What is bad becomes NaN. A y that hardly varies may be of one class, or lose its digits."""
    rows = _checked(loss, y, weights, offset, options)
    counts = True if weights is None else (rows.weights != 0).reshape(-1, *[1] * (rows.y.ndim - 1))  # type: ignore[union-attr]
    low, high = rows.y.min(where=counts, initial=np.inf), rows.y.max(where=counts, initial=-np.inf)
    varies = high - low > 1e4 * np.finfo(options.dtype).eps * jnp.maximum(abs(low), abs(high))
    has_nan = jnp.array([jnp.isnan(a).any() for a in jax.tree.leaves(rows[1:])]).any()
    return rows, varies & ~has_nan, (rows.y % 1 == 0).all(where=counts)


@functools.partial(staging.program, static_argnums=(1, 2))
def _weights_on_device(weights: Array, n: int, dtype: np.dtype) -> tuple:
    scaled: Any = checks.as_weights(weights, n, dtype)
    return scaled, ~jnp.isnan(scaled).any()


@functools.partial(staging.program, static_argnums=2)
def _largest(y: Array, weights: Any, options: _Options) -> Array:
    y = checks.as_column("y", y, options.n)
    return (
        y if weights is None else jnp.where(checks.as_column("weights", weights, len(y)), y, 0)
    ).max()


def _of_all_processes(reader: Reader, rows: Array | None) -> Array | None:
    is_own = rows is not None and rows.shape[:1] == reader.stream.shape[:1]
    return reader.joined(rows) if is_own else rows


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
            lambda w: penalty_value(penalty, penalty_prox(penalty, w, 1.0)),
            jax.ShapeDtypeStruct(shape, dtype),
        )
    l1 = None if regulariser.l1 is None else fitted("l1", regulariser.l1)
    return Regulariser(fitted("l2", regulariser.l2), l1, penalty)
