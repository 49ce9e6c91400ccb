"""Arithmetic on flat parameters, which is compiled only if they are long."""

from jax import Array

from jaxvr import products
from jaxvr.staging import light, xp

dot = light(products.dot)


@light
def add(x: Array, y: Array, scale: Array | float = 1.0) -> Array:
    """x + scale·y."""
    return x + scale * y


@light
def scaled(v: Array, factor: float | Array) -> Array:
    return factor * v


@light
def masked(free: Array | None, v: Array) -> Array:
    return v if free is None else xp.where(free, v, 0)


@light
def squared_norm(v: Array, weights: Array) -> Array:
    return products.dot(v, weights * v)


@light
def model_change(move: Array, grad: Array, image: Array) -> Array:
    """gᵀΔ + ΔᵀHΔ/2 for each row, from `image` = HΔ."""
    return (move * (grad + image / 2)).sum(axis=1)


@light
def block_product(matrices: Array, v: Array) -> Array:
    """The product of a block-diagonal matrix, in any shape that leads with its blocks, and v."""
    rows = v.reshape(len(matrices), -1)
    squares = matrices.reshape(*rows.shape, -1)
    return products.einsum("bij,bj->bi", squares, rows).reshape(v.shape)


def per_block(per_output: Array, blocks: int) -> Array:
    """One row for each block. Outputs that share one are averaged."""
    if len(per_output) > blocks:
        return per_output.mean(axis=0, keepdims=True)
    return xp.broadcast_to(per_output, (blocks, per_output.shape[1]))


@light
def with_l2(diagonal: Array, l2: Array) -> Array:
    return diagonal + per_block(l2, len(diagonal))


def of_means(curvature: Array, centre: Array | None) -> Array | int:
    """What centring the columns took from the Hessian's diagonal, given the intercept's entry."""
    if centre is None:
        return 0
    return curvature * xp.concatenate([xp.zeros(1, centre.dtype), centre**2])[None]
