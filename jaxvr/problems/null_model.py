"""A linear model's best constant prediction, from which progress is measured."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvr.problems.linear_params import LinearParams, linear_params
from jaxvr.staging import OnDevice, stage, xp
from jaxvr.tree import pytree

_MOST_STEPS = 300


@pytree
class _Rows(OnDevice):
    z: Array


class NullModel(NamedTuple):
    params: LinearParams
    predictions: _Rows
    value: Array
    floor: Array  # This is the mean loss of a perfect fit.
    resolution: Array  # Rounding the predictions costs at most this.
    known: Array | None  # This is the best constant, where it has a closed form.
    by_output: tuple[Array, Array] | None  # These are `value` and `floor`, if outputs are separate.

    @property
    def bounded(self) -> Any:
        """Whether each output's best intercept is finite."""
        return (
            xp.ones(np.shape(self.params.intercept), bool)
            if self.known is None
            else ~xp.isinf(self.known)
        )


@stage
def null_model(model: Any, start: LinearParams | None) -> NullModel:
    """Zero coefficients, or the nearest that a constraint allows, with the best intercept.

    If the loss is not finite at 0, `start` shows where it is.
    """
    dtype, regulariser, loss = model.X.dtype, model.regulariser, model.row_loss
    coef = jnp.zeros((model.X.shape[1], *model.outputs), dtype)
    params = linear_params(coef, jnp.zeros(model.outputs, dtype), model.outputs)
    offset, penalty = model.offset, 0
    if regulariser.penalty is not None:
        params = regulariser.feasible(params)
        offset, penalty = model.predictions(params), regulariser.value(params)

    def constant(intercept: Array) -> Array:
        z = jnp.broadcast_to(intercept, (model.n, *model.outputs))
        return z if offset is None else z + offset

    known = None
    if model.fit_intercept:
        known = intercept = loss.best_constant(model.y, model.weights)
        if intercept is not None:
            # In place of infinity stands an intercept that leaves no loss to speak of.
            far = -2 * float(np.log(np.finfo(dtype).eps))
            intercept = jnp.nan_to_num(intercept, posinf=far, neginf=-far)
        if intercept is None or offset is not None:
            intercept = _descend(model, constant, _first_guess(model, constant, intercept, start))
        params = params._replace(intercept=jnp.nan_to_num(intercept, posinf=0, neginf=0))

    z = constant(params.intercept)
    # An intercept that cancels a constraint's coefficients may be huge here, and small elsewhere.
    cancelled = jnp.abs(params.intercept).max() * ~params.coef.any()
    error = 4 * jnp.finfo(dtype).eps * (jnp.abs(z) + cancelled)
    resolution = model.mean(jnp.abs(loss.curvature(z, model.y)) * error**2)
    least = loss.least_value(model.y)
    floor = model.mean(least) if jnp.ndim(least) else jnp.asarray(least, dtype)
    floor = floor if model.exact else jnp.full_like(floor, -jnp.inf)
    losses, by_output = loss.value(z, model.y), None
    if loss.separate_outputs:
        by_output = model.weigh(losses).mean(axis=0), model.weigh(least).mean(axis=0)
    value = model.mean(losses) + penalty
    return NullModel(params, _Rows(z), value, floor, resolution, known, by_output)


def _first_guess(model: Any, constant: Any, known: Array | None, start: Any) -> Array:
    """Of a few natural constants, the one with the least loss."""
    zero = jnp.zeros(model.outputs, model.X.dtype)
    shift = model.weigh(constant(zero)).mean(axis=0)
    if known is not None:
        return known - shift
    targets = model.weigh(model.y).mean()
    guesses = [-shift, targets - shift, 1 - constant(zero).min(), -1 - constant(zero).max()]
    if start is not None:
        guesses += [start.intercept, model.weigh(model.predictions(start)).mean(axis=0) - shift]
    stacked = jnp.stack([zero + guess for guess in guesses])
    values = lax.map(lambda b: model.mean(model.row_loss.value(constant(b), model.y)), stacked)
    return stacked[jnp.argmin(jnp.nan_to_num(values, nan=jnp.inf, posinf=jnp.inf))]


def _descend(model: Any, constant: Any, intercept: Array) -> Array:
    """Newton's method on the intercept alone, with a step that is cut until the loss falls."""
    loss, y, eps = model.row_loss, model.y, jnp.finfo(intercept.dtype).eps

    def improve(carry: tuple) -> tuple:
        b, value, length, count, _ = carry
        z = constant(b)
        grad, curvature = (
            model.weigh(f(z, y)).mean(axis=0) for f in (loss.derivative, loss.curvature)
        )
        step = -length * grad / jnp.where(curvature > 0, curvature, 1)
        trial = model.mean(loss.value(constant(b + step), y))
        lower, go_on = trial < value, -jnp.sum(grad * step) > eps * jnp.abs(value)
        length *= jnp.where(lower, jnp.where((curvature > 0).all() & (length >= 1), 1, 2), 0.25)
        return (
            jnp.where(lower, b + step, b),
            jnp.where(lower, trial, value),
            length,
            count + 1,
            go_on,
        )

    value = model.mean(loss.value(constant(intercept), y))
    start = (intercept, value, jnp.ones_like(value), 0, jnp.array(True))
    return lax.while_loop(lambda c: c[4] & (c[3] < _MOST_STEPS), improve, start)[0]
