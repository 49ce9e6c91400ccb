"""The exact variance of the SGD and SVRG estimates, by enumerating the examples."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr import tree
from jaxvr.problems.base import Problem
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch
from jaxvr.tree import PyTree

_ENTRIES = 2**18  # of the examples' gradients that are held at a time


def gradient_variance(problem: Problem, params: PyTree, snapshot: PyTree = None) -> Array:
    """E‖g − ∇f(x)‖² for one example drawn uniformly; a batch of b, with replacement, has 1/b of it.

    Args:
      problem: its l1 term and penalty play no part.
      params: the point x.
      snapshot: the parameters x̃ for SVRG's g = ∇fᵢ(x) − ∇fᵢ(x̃) + ∇f(x̃). Without it, g = ∇fᵢ(x).

    Examples:
      >>> problem = jaxvr.least_squares([[1.0], [1.0]], [1.0, -1.0])
      >>> print(jaxvr.theory.gradient_variance(problem, [2.0]))
      1.0
      >>> print(jaxvr.theory.gradient_variance(problem, [2.0], snapshot=[1.0]))
      0.0
    """
    snapshot = None if snapshot is None else problem.as_params(snapshot, "snapshot")
    return _variance(problem, problem.as_params(params, "params"), snapshot)


@jax.jit
def _variance(problem: Problem, params: PyTree, snapshot: PyTree) -> Array:
    losses = tree.replace(problem, regulariser=Regulariser(0.0))  # type: ignore[type-var]

    def random_part(batch: Batch | None) -> PyTree:
        grad = losses.grad(params, batch)
        return grad if snapshot is None else tree.subtract(grad, losses.grad(snapshot, batch))

    mean = random_part(None)  # taken out first, as E‖g‖² − ‖Eg‖² would cancel

    def square(batch: Batch) -> Array:
        deviation = tree.subtract(random_part(batch), mean)
        return tree.dot(deviation, deviation)

    return each_example(square, problem, params).mean()


def each_example(function: Callable[[Batch], Array], problem: Problem, params: PyTree) -> Array:
    """`function` of every batch of one row, in bounded memory."""
    at_once = min(problem.n, max(1, _ENTRIES // tree.size(params)))
    rows = jnp.arange(problem.n, dtype=jnp.int32)[:, None]
    return lax.map(function, Batch(rows), batch_size=at_once)
