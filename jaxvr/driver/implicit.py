"""Derivatives of a solution, from its optimality condition rather than through the epochs.

At the solution the gradient r(w, θ) on the free parameters is 0, so H·dw = −∂r/∂θ·dθ.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxvr import staging, tree
from jaxvr.newton import conjugate_gradients, model, vectors
from jaxvr.newton.flattening import flatten, fresh_preconditioner
from jaxvr.newton.objective import Objective, Point
from jaxvr.newton.regularisers import Face
from jaxvr.problems.base import Problem
from jaxvr.tree import PyTree

_MOST_PRODUCTS = 5000


@jax.custom_jvp
def solution(problem: Problem, params: PyTree, value: Array) -> tuple[PyTree, Array]:
    """`params` and `value`, which solve the problem, as differentiable functions of it."""
    return params, value


@functools.partial(solution.defjvp, symbolic_zeros=True)
def _solution_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem = primals[0]
    if problem.regulariser.structure not in ("smooth", "piecewise"):
        raise NotImplementedError(
            f"solve cannot be differentiated with {problem.regulariser.summary()[-1]}; "
            "it can with l2, l1 and penalties.box"
        )
    # Leaves that do not change are left out, so that no array of zeros as large as X is made.
    changes = {
        place: change
        for place, change in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(change, SymbolicZero)
    }
    params, value = solution(*primals)
    return (params, value), _tangents(problem, params, changes)


@staging.program
@jax.checkpoint  # so that the backward pass keeps just the problem and its solution
def _tangents(problem: Problem, params: PyTree, changes: dict[int, Array]) -> tuple[PyTree, Array]:
    """The changes in the solution and its value, for these changes in the problem's leaves."""
    w, (leaves, structure) = tree.widen(params), jax.tree.flatten(problem)
    fixed, at = lax.stop_gradient((problem, w))
    objective = flatten(fixed, at)
    point = objective.evaluate(objective.coordinates.from_params(at))
    face, usable = objective.regulariser.face(point.w, point.grad, 1), _usable_rows(fixed, at)
    flat, unravel = ravel_pytree(w)

    def residual(varied: dict[int, Array], flat: Array) -> tuple[Array, PyTree, Array]:
        problem = jax.tree.unflatten(structure, [varied.get(k, a) for k, a in enumerate(leaves)])
        problem = tree.replace(problem, usable=usable)  # a weight of 0 has a derivative too
        w = unravel(flat)
        if face.free is None:
            return _ravel(problem.grad(w)), w, problem.value(w)
        free = objective.coordinates.unstack(face.free.astype(flat.dtype))
        l1, lower, upper = problem.regulariser.pieces(w)
        w = jax.tree.map(_follow_bounds, w, free, lower, upper)
        slope = jax.tree.map(lambda l1, w: l1 * jnp.sign(w), l1, w)
        grad = _ravel(tree.add(problem.grad(w), slope))
        return jnp.where(_ravel(free) > 0, grad, 0), w, problem.value(w)

    def hessian_product(v: Array) -> Array:  # only second derivatives use this
        return jax.jvp(lambda flat: residual({}, flat)[0], (flat,), (v,))[1]

    # The value's derivative needs no dw, since its gradient in the free parameters is 0.
    varied = {place: leaves[place] for place in changes}
    change, pinned, dvalue = jax.jvp(lambda varied: residual(varied, flat), (varied,), (changes,))[
        1
    ]
    invert = _inverse_hessian(objective, point, face)
    step = lax.custom_linear_solve(
        hessian_product, change, lambda _, r: _ravel(invert(unravel(r))), symmetric=True
    )
    return tree.cast_like(tree.subtract(pinned, unravel(step)), params), dvalue


def _inverse_hessian(objective: Objective, point: Point, face: Face) -> Callable[[PyTree], PyTree]:
    """r ↦ H⁻¹r in the free coordinates, or NaN if there is no such thing."""
    coordinates, eps = objective.coordinates, objective.eps
    # Lanes take turns, or each would copy the data.
    P = sequential_vmap(lambda f, at: fresh_preconditioner(f, at, build=True)[0])(objective, point)
    on_face = model.on_face(objective, point, objective.hessian(point), P, face, P.diagonal)
    on_face = model.confined(on_face, face.free)

    def invert(r: PyTree) -> PyTree:
        gradient = vectors.masked(face.free, coordinates.from_gradient(objective.identified(r)))
        size = jnp.sqrt(conjugate_gradients.squared_norm(gradient, on_face.diagonal))
        quadratic = on_face._replace(least_slope=eps**0.6 * size)
        solution, left = conjugate_gradients.solve(quadratic, gradient, eps**1.6, _MOST_PRODUCTS)
        step = jnp.where(left <= eps**0.6, -solution.kept.step, jnp.nan)
        return tree.cast_like(objective.identified(coordinates.to_step(step)), r)

    return invert


def _usable_rows(problem: Any, params: PyTree) -> Array | None:
    """The rows of non-zero weight, and the others whose loss is finite at `params`."""
    if problem.weights is None:
        return None
    losses = tree.replace(problem, weights=None).row_losses(params)
    return (problem.weights != 0) | (jnp.abs(losses) < jnp.finfo(losses.dtype).max ** 0.5)


def _follow_bounds(w: Array, free: Array, lower: Array, upper: Array) -> Array:
    """A pinned parameter as the nearest of its breakpoints, so that it moves with a bound."""
    bound = jnp.where(jnp.abs(w - lower) <= jnp.abs(w - upper), lower, upper)
    return jnp.where(free > 0, w, jnp.where(jnp.abs(w - bound) <= jnp.abs(w), bound, 0))


def _ravel(x: PyTree) -> Array:
    # As one vector, since JAX cannot transpose a linear solve in which some leaves are constant.
    return ravel_pytree(x)[0]
