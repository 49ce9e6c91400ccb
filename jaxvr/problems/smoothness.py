"""The curvature constants from which plain methods take their steps."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import sampling, staging
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.products import dot
from jaxvr.staging import light, stage, xp
from jaxvr.tree import PyTree

_POWER_STEPS = 4


class Smoothness(NamedTuple):
    """Curvature at one point, of the loss and the l2 term together."""

    example: Array  # L: the largest Lᵢ, or their mean when rows are drawn in proportion to them
    objective: Array  # β, of the examples' mean
    convexity: Array  # the part of α that the l2 term guarantees
    scores: Array | None  # by which rows are drawn, for importance sampling
    passes: Array

    def of_batch(self, size: int) -> tuple[Array, Array]:
        """L(b) = L/b + (1 − 1/b)·β and ρ(b) = L/b, for b rows drawn with replacement."""
        residual = self.example / size
        return residual + (1 - 1 / size) * self.objective, residual


def operator_norm(product: Callable[[PyTree], PyTree], start: PyTree, steps: int) -> Array:
    """Power iteration, which approaches the operator's norm from below."""
    return staging.repeat(steps, lambda old: _normalised(product(old[0])), _normalised(start))[1]


def l2_range(problem: Problem, params: PyTree) -> tuple[Array, Array]:
    """The least and the greatest l2 strength of any parameter that is fitted."""
    leaves = jax.tree.leaves(problem.fitted(problem.regulariser.l2_like(params)))
    least = jnp.stack([leaf.min(initial=jnp.inf) for leaf in leaves]).min()
    return least, jnp.stack([leaf.max(initial=0) for leaf in leaves]).max()


def measure(
    problem: Problem, snapshot: Evaluation, key: Array, importance: bool, objective: bool
) -> Smoothness:
    """The constants at the snapshot. Without `objective`, β is only bounded, which is cheaper."""
    bounds = _of_examples(problem, snapshot, key, importance)
    if not objective:
        return bounds
    product = functools.partial(_hessian_product, problem, snapshot)
    largest = operator_norm(product, _random_like(snapshot.grad, key), _POWER_STEPS)
    passes = _POWER_STEPS * (problem.difference_cost - 1)  # Stored curvatures cost no gradient.
    beta = xp.fmin(1.2 * xp.where(largest > 0, largest, xp.inf), bounds.objective)
    return bounds._replace(objective=beta, passes=bounds.passes + passes)


@functools.partial(stage, static_argnums=3)
def _of_examples(
    problem: Problem, snapshot: Evaluation, key: Array, importance: bool
) -> Smoothness:
    examples, passes = problem.example_smoothness(snapshot, key)
    alpha, most = l2_range(problem, snapshot.params)
    examples += most.astype(examples.dtype)
    # Where there is no curvature at all, any step is as good a first guess as another.
    is_flat, passes = examples.max() == 0, jnp.asarray(passes, examples.dtype)
    largest, mean = jnp.where(is_flat, 1, jnp.stack([examples.max(), examples.mean()]))
    if not importance:
        return Smoothness(largest, mean, alpha, None, passes)
    # The curvature of a row may grow, so none is left with next to no chance.
    scores = jnp.where(is_flat, 1, examples) + 0.25 * mean * problem.row_weights(mean.dtype)
    return Smoothness(scores.mean(), mean, alpha, scores, passes)


@stage
def _hessian_product(problem: Problem, snapshot: Evaluation, v: PyTree) -> PyTree:
    return problem.hessian_product(snapshot, v)


@light
def _random_like(like: PyTree, key: Array) -> PyTree:
    return jax.tree.map(lambda a: sampling.noise(key, a.shape, 4).astype(a.dtype) - 0.4, like)


@light
def _normalised(v: PyTree) -> tuple[PyTree, Array]:
    norm = xp.sqrt(sum(dot(leaf, leaf) for leaf in jax.tree.leaves(v)))
    scale = 1 / xp.maximum(norm, np.finfo(norm.dtype).tiny)
    return jax.tree.map(lambda leaf: (scale * leaf).astype(leaf.dtype), v), norm
