"""A problem's α, β and L, each labelled with how well it is known."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxvr import tree
from jaxvr.problems.base import Problem
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.smoothness import l2_range, operator_norm
from jaxvr.sampling import Batch
from jaxvr.theory.variance import each_example
from jaxvr.tree import PyTree, pytree, static

# The infimum and supremum of the loss's curvature over all predictions
_CURVATURE = {"least_squares": (1.0, 1.0), "logistic": (0.0, 0.25), "multinomial": (0.0, 0.5)}
_DENSE_UP_TO = 2048  # parameters; beyond, the Hessian is not formed
_POWER_STEPS, _EXAMPLE_POWER_STEPS = 200, 20


@pytree
class Constants:
    """The constants of the loss and the l2 term together.

    `kinds` labels each of them. "exact" and "bound" hold at every point, and a bound errs on the
    safe side: low for α, high for β and L. An "estimate" guarantees nothing.
    """

    alpha: Array  # the strong convexity of f
    beta: Array  # the smoothness of f
    L: Array  # the largest smoothness of a weighted example
    labels: tuple[str, str, str] = static()

    @property
    def kinds(self) -> dict[str, str]:
        return dict(zip(("alpha", "beta", "L"), self.labels, strict=True))


def constants(problem: Problem, params: PyTree = None) -> Constants:
    """α, β and L. This works under `jit` and `vmap`.

    They hold everywhere for least squares, logistic and multinomial models. Other losses have no
    known limits on their curvature, so it is measured at `params`: by default the null model.

    Examples:
      >>> found = jaxvr.theory.constants(jaxvr.least_squares([[1, 0], [0, 2]], [1, 1]))
      >>> print(found.alpha, found.beta, found.L, found.kinds["alpha"])
      0.5 2.0 4.0 exact
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxvr problem, not {type(problem).__name__}")
    if params is None and not isinstance(problem, LinearModel):
        raise ValueError(f"params is required for {problem.name}: its curvature depends on them")
    return _constants(problem, None if params is None else problem.as_params(params, "params"))


@jax.jit
def _constants(problem: Problem, params: PyTree) -> Constants:
    params = tree.widen(problem.null_params() if params is None else params)
    if isinstance(problem, LinearModel) and problem.name in _CURVATURE:
        return _everywhere(problem, params)
    return _at(problem, params)


def _everywhere(model: LinearModel, params: PyTree) -> Constants:
    low, high = _CURVATURE[model.name]
    least_l2, most_l2 = l2_range(model, params)

    def product(v: PyTree) -> PyTree:
        gram = model.pull_back(model.push_forward(v))
        return tree.add(model.regulariser.l2_product(v), gram, high)

    alpha, beta = _extremes(product, model, params)
    squares = model.drop_unweighted(model.X.row_squares()) + model.fit_intercept
    largest = high * model.weigh(squares).max() + most_l2
    # Whether the supremum is reached at a point for which all the rows are at their steepest
    reached = "exact" if low == high or (high == 0.25 and model.offset is None) else "bound"
    labels = (
        "exact" if low == high and alpha is not None else "bound",
        "estimate" if alpha is None else reached,
        reached if model.regulariser.l2.shape == () and not model.fit_intercept else "bound",
    )
    alpha = least_l2 if alpha is None or low < high else jnp.maximum(alpha, least_l2)
    return Constants(alpha, beta, largest, labels)


def _at(problem: Problem, params: PyTree) -> Constants:
    def product(batch: Batch | None, v: PyTree) -> PyTree:
        return jax.jvp(lambda w: problem.grad(w, batch), (params,), (v,))[1]

    def of_example(batch: Batch) -> Array:
        return _norm(functools.partial(product, batch), params, _EXAMPLE_POWER_STEPS)

    alpha, beta = _extremes(functools.partial(product, None), problem, params)
    alpha = l2_range(problem, params)[0] if alpha is None else alpha
    largest = jnp.maximum(each_example(of_example, problem, params).max(), beta)
    return Constants(alpha, beta, largest, ("estimate",) * 3)


def _extremes(product: Callable, problem: Problem, params: PyTree) -> tuple[Array | None, Array]:
    """A symmetric operator's least eigenvalue, if it is small enough to form, and its norm."""
    flat, unravel = ravel_pytree(params)
    if len(flat) > _DENSE_UP_TO:
        return None, _norm(product, params, _POWER_STEPS)
    dim = tree.size(problem.fitted(params))
    basis = jnp.eye(dim, len(flat), dtype=flat.dtype)
    matrix = lax.map(
        lambda v: ravel_pytree(product(unravel(v)))[0][:dim], basis, batch_size=min(dim, 32)
    )
    eigenvalues = jnp.linalg.eigvalsh(matrix)
    least, norm = eigenvalues[0], jnp.abs(eigenvalues).max()
    lost_in_rounding = jnp.abs(least) < 4 * dim**0.5 * jnp.finfo(flat.dtype).eps * norm
    return jnp.where(lost_in_rounding, 0, least), norm


def _norm(product: Callable, params: PyTree, steps: int) -> Array:
    flat, unravel = ravel_pytree(params)
    start = unravel(jax.random.normal(jax.random.key(0), flat.shape, flat.dtype))
    return operator_norm(product, start, steps)
