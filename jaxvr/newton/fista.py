"""The minimum of a quadratic model plus any penalty that has a proximal step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxvr.newton.objective import Hessian
from jaxvr.products import dot
from jaxvr.staging import select, stage


class _Iterate(NamedTuple):
    x: Array
    image: Array  # This is M·(x − start).
    ahead: Array
    ahead_image: Array
    momentum: Array  # These are the steps since the last restart.
    stiffness: Array  # This is the largest curvature met, relative to the metric.
    first_size: Array
    products: Array
    done: Array


@stage
def minimise(
    matrix: Hessian | Any, regulariser: Any, start: Array, grad: Array, diagonal: Array, limit: int
) -> tuple[Array, Array]:
    """FISTA with restarts, on the model whose Hessian is `matrix.product`; and the products."""
    metric = regulariser.metric(jnp.broadcast_to(diagonal, start.shape))

    def iterate(it: _Iterate) -> _Iterate:
        steps = 1 / (it.stiffness * metric)
        x = regulariser.prox(it.ahead - steps * (grad + it.ahead_image), steps)
        change = x - it.ahead
        change_image, size = matrix.product(change), dot(change, metric * change)
        stiffness = dot(change, change_image) / size

        momentum = jnp.where(dot(change, metric * (x - it.x)) < 0, 0, it.momentum)
        weight, image = momentum / (momentum + 3), it.ahead_image + change_image
        ahead, ahead_image = x + weight * (x - it.x), image + weight * (image - it.image)
        first = jnp.where(it.first_size < 0, size, it.first_size)
        rounding = jnp.finfo(size.dtype).eps ** 2 * dot(x, metric * x)
        done = ~(size > jnp.maximum(1e-8 * first, rounding))
        accepted = _Iterate(
            x, image, ahead, ahead_image, momentum + 1, it.stiffness, first, it.products + 1, done
        )
        retried = it._replace(stiffness=1.5 * stiffness, products=it.products + 1)
        return select(stiffness > it.stiffness, retried, accepted)

    zero, zeros = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    first = _Iterate(start, zeros, start, zeros, zero, zero + 1, zero - 1, zero, jnp.array(False))
    end = lax.while_loop(lambda it: ~it.done & (it.products < limit), iterate, first)
    return end.x, end.products
