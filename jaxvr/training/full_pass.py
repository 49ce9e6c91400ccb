"""The gradient over all the data, one batch at a time."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import staging, tree
from jaxvr.training import leaves
from jaxvr.training.batches import as_arrays, weigh
from jaxvr.tree import PyTree, Scalar


def full_gradient(
    loss: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree],
    *args: Any,
    has_aux: bool = False,
    weight: Callable[[PyTree], Scalar] | None = None,
    key: jax.Array | None = None,
    **kwargs: Any,
) -> PyTree:
    """The gradient of the mean loss over every example, in memory that does not grow with them.

        ∇f(w) = Σ_B n_B·∇f_B(w) / Σ_B n_B

    The sum is kept in at least float32, and the result has the dtypes of `params`. As with
    `jax.jit`, it compiles once for each `loss` and shape of batch, and what `loss` closes over is
    fixed then: define `loss` once, and pass what changes as further arguments.

    Args:
        loss: `loss(params, batch, *args, **kwargs)`, the batch's mean.
        params: any pytree. Of an equinox model, all but the float arrays get None as gradient.
        batches: any iterable of batches, read once. Their sizes may differ.
        *args: passed to `loss`, the same for every batch. Arrays and floats are traced;
            anything else, such as `train=True`, is static.
        **kwargs: likewise.
        has_aux: whether `loss` returns `(value, aux)`. The aux is dropped, so the pass leaves batch
            statistics alone.
        weight: n_B as a function of the batch; by default the length of its leading axis. Padded
            batches need it, to count their real examples. A batch of weight 0 is ignored.
        key: if given, each batch gets a key of its own, as the last positional argument of `loss`.

    >>> import jax.numpy as jnp, jaxvr
    >>> def loss(w, x):
    ...     return jnp.mean(w * x)
    >>> print(jaxvr.full_gradient(loss, 0.0, [[1, 2], [3, 4], [10]]))
    4.0
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function, not {type(loss).__name__}.")
    if weight is not None and not callable(weight):
        raise TypeError(f"weight must be a function of the batch, not {type(weight).__name__}.")
    if isinstance(loss, functools.partial):  # as a pytree, a new partial is not a new program
        loss = jax.tree_util.Partial(loss.func, *loss.args, **loss.keywords)

    zeros = jax.tree.map(_strong_zeros, leaves.trainable(params))
    total = tree.widen(zeros)
    examples: Scalar = 0.0
    for index, batch in enumerate(map(as_arrays, batches)):
        size = weigh(batch, weight, index)
        if not staging.is_traced(size) and size == 0:
            continue
        inputs, static, structure = _split((loss, params, batch, args, kwargs))
        # Waiting here lets loading overlap computing, but never run ahead and fill the device.
        total = jax.block_until_ready(total)
        total = _accumulator(structure, static, has_aux)(total, inputs, size, key, index)
        examples += size

    if not staging.is_traced(examples) and examples == 0:
        raise ValueError(
            "batches holds no examples. A generator is used up by one pass: make a new one for "
            "each call."
        )
    return tree.cast_like(jax.tree.map(lambda x: x / examples, total), zeros)


def _strong_zeros(leaf: Any) -> jax.Array:
    return jnp.zeros_like(leaf, jnp.result_type(leaf))


def _split(arguments: PyTree) -> tuple[list[Any], tuple[Any, ...], Any]:
    """The leaves to trace and those to compile in, each with None for the others."""
    flat, structure = jax.tree.flatten(arguments)
    numeric = jax.Array | np.ndarray | np.number | float | complex
    static = tuple(None if isinstance(x, numeric) else x for x in flat)
    for x in static:
        if not isinstance(x, Hashable):
            raise TypeError(
                f"loss and its arguments must be pytrees of arrays and hashable values, but one "
                f"is a {type(x).__name__}. Freeze it, or let loss close over it."
            )
    return [x if isinstance(x, numeric) else None for x in flat], static, structure


@functools.lru_cache(maxsize=32)  # bounded, as each entry keeps alive what its loss closes over
def _accumulator(structure: Any, static: tuple[Any, ...], has_aux: bool) -> Callable[..., PyTree]:
    @jax.jit
    def accumulate(
        total: PyTree, inputs: list[Any], size: jax.Array, key: jax.Array | None, index: jax.Array
    ) -> PyTree:
        loss, params, batch, args, kwargs = structure.unflatten(leaves.fill(inputs, list(static)))
        if key is not None:
            args = (*args, jax.random.fold_in(key, index))
        _, grads = leaves.value_and_grad(loss, has_aux)(params, batch, *args, **kwargs)
        grads = leaves.conform(grads, total, "the gradient")  # tracing made arrays of the settings
        # The mean over a batch that is all padding is NaN, which a weight of 0 would not remove.
        return tree.where(size == 0, total, tree.add(total, tree.widen(grads), size))

    return accumulate
