"""The inner loop of the default method: SVRG steps in the metric of a preconditioner."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.methods.base import Watch, inner_loop
from jaxvr.newton import leverage
from jaxvr.newton.objective import Hessian
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.sampling import Batch
from jaxvr.staging import light, stage
from jaxvr.tree import PyTree


def draw_batches(
    hessian: Hessian, preconditioner: Preconditioner, key: Array, shape: tuple[int, int]
) -> tuple[Batch, Array]:
    """An epoch's batches, drawn by leverage, and the step that suits them."""
    unit_leverages = preconditioner.unit_leverages(hessian, key)
    return _draw(hessian.curvatures(), unit_leverages, staging.fetch(hessian.weights), key, shape)


@stage
def svrg_steps(
    hessian: Hessian,
    preconditioner: Preconditioner,
    free: Array | None,
    grad: Array,
    first: Array | None,
    batches: Batch,
    step_size: Array,
    watched: tuple[Watch, Any, Any] | None,
) -> tuple[Array, PyTree]:
    """The mean of the later moves from the snapshot, had its gradient been `grad`; and records."""

    def step(carry: tuple, inputs: tuple) -> tuple:
        (moved, mean), (batch, share) = carry, inputs
        estimate = hessian.secant(moved, batch) + grad
        moved -= step_size * preconditioner.precondition(hessian, estimate, free)
        return moved, mean + share * moved

    watch: Watch | None = None
    state: Any = None
    if watched is not None:
        given, state, coordinates = watched

        def record(moved: Array, state: Any) -> PyTree:
            return given.function(coordinates.to_params(state.point.w + moved), state)

        watch = tree.replace(given, function=record)

    steps, zeros = len(batches.rows), jnp.zeros_like(grad)
    later = (np.arange(steps) >= int(0.4 * steps)).astype(grad.dtype)
    start, inputs = (zeros if first is None else first, zeros), (batches, later / later.sum())
    (_, mean), records = inner_loop(step, start, inputs, state, watch)
    return mean, records


@light
def one_step(ascent: Array, first: Array | None, step_size: Array) -> Array:
    """The move that a single step on all rows makes."""
    return (0 if first is None else first) - step_size * ascent


@functools.partial(light, static_argnums=4)
def _draw(
    curvatures: Array, unit_leverages: Array, weights: Any, key: Array, shape: tuple
) -> tuple:
    leverages = (curvatures * unit_leverages).sum(axis=0)
    batches = leverage.draw(leverages, unit_leverages.sum(axis=0), weights, key, shape=shape)
    # This is 1/L(b), for a Hessian of norm about 1.5 in this metric and rows that add up to it.
    return batches, 1 / (1.5 + leverages.sum() / shape[1])
