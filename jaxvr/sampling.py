"""Drawing an epoch's batches, all at once: a draw inside the inner loop would dominate it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvr.checks import require_memory
from jaxvr.staging import xp

SAMPLINGS = ("uniform", "reshuffle", "importance")
_TICKETS = 2**30


class Batch(NamedTuple):
    """Rows, and the factors 1/(n·pᵢ) that keep a mean over them unbiased (None for all 1)."""

    rows: jax.Array
    scale: jax.Array | None = None
    recalled: jax.Array | None = None  # what a snapshot remembers of the rows; see `Problem.recall`

    def shares(self, n: int) -> Any:
        """How many of the n rows each of these stands for."""
        return (1 if self.scale is None else self.scale) * (n / len(self.rows))


def draw(
    sampling: str, key: jax.Array, n: int, steps: int, size: int, scores: jax.Array | None = None
) -> Batch:
    """`steps` batches of `size` rows, stacked. Only "importance" needs the rows' `scores`."""
    require_memory(
        f"Drawing {steps:,} batches (inner_steps) of batch_size {size:,}", 8 * steps * size
    )
    if sampling == "reshuffle":
        keys = jax.random.split(key, -(-steps * size // n))
        order = jax.vmap(lambda k: jax.random.permutation(k, jnp.arange(n, dtype=jnp.int32)))(keys)
        return Batch(order.ravel()[: steps * size].reshape(steps, size))
    if sampling == "importance":
        assert scores is not None
        return by_score(scores, jax.random.bits(key, (steps, size), jnp.uint32))
    # These are int32 whatever the x64 flag, so that the flag does not change the batches.
    # A flat draw gives the same numbers as a shaped one, and compiles in half the time.
    return Batch(jax.random.randint(key, (steps * size,), 0, n, jnp.int32).reshape(steps, size))


def by_score(scores: jax.Array, quantiles: jax.Array) -> Batch:
    """The rows at these quantiles of the distribution pᵢ ∝ scoresᵢ.

    Quantiles in uint32 count in units of 2⁻³², and reach every row. Those in float32 are too
    coarse for that once there are millions of rows.
    """
    # Whole tickets add up exactly, where a float32 running sum would drop small probabilities.
    total = min(_TICKETS, (2**31 - len(scores)) // 2)  # rounding up adds at most one for each row
    tickets = xp.maximum(xp.ceil(scores * (total / scores.sum())), scores > 0).astype(xp.int32)
    ends = xp.cumsum(tickets, dtype=xp.int32)
    if quantiles.dtype == xp.uint32:
        # `randint` takes a remainder, which would favour the low end of so wide a range.
        drawn = jax.lax.mulhi(quantiles, ends[-1].astype(xp.uint32)).astype(xp.int32)
    else:
        drawn = xp.minimum((quantiles * ends[-1]).astype(xp.int32), ends[-1] - 1)
    rows = xp.searchsorted(ends, drawn, side="right").astype(xp.int32)
    return Batch(
        rows, ends[-1].astype(scores.dtype) / len(scores) / tickets[rows].astype(scores.dtype)
    )


def stratified(key: jax.Array, steps: int, size: int) -> jax.Array:
    """Quantiles for `steps` batches of `size` rows.

    Each batch has one draw in each of `size` equal strata, and all batches together have one in
    each of steps·size. That has less variance than independent draws, and reads memory in order.
    """
    # A random rotation of the substrata, or a batch would alias with rows that repeat periodically.
    rotation = xp.floor(noise(key, (1, size), 1) * steps)
    substratum = (xp.arange(steps, dtype=xp.float32)[:, None] + rotation) % steps
    within = (substratum + noise(key, (steps, size), 2)) / steps
    return (xp.arange(size, dtype=float)[None] + within) / size


def noise(key: jax.Array, shape: tuple[int, ...], stream: int) -> jax.Array:
    """Uniform float32 numbers in [0, 1) that are good enough to place strata and to probe.

    This hashes a counter with MurmurHash3's finaliser, which compiles to one kernel;
    `jax.random.uniform` takes a tenth of a second to compile wherever it is used.
    """
    bits = xp.arange(math.prod(shape), dtype=xp.uint32).reshape(shape)
    for word in key_words(key):
        bits = (bits ^ word) + xp.uint32(stream)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ (bits >> shift)) * xp.uint32(factor)
    return (bits >> 8).astype(xp.float32) * 2.0**-24


def signs(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Rows of random ±1, with which to probe a matrix. Longer rows begin as shorter ones do."""
    return xp.where(noise(key, shape[::-1], 3).T < 0.5, -1, 1).astype(dtype)


def key_words(key: Any) -> jax.Array:
    """Two words from a seed or any key, so that a saved state needs no note of its kind."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return xp.stack([xp.zeros_like(key), key]) if key.ndim == 0 else xp.asarray(key)[-2:]


def as_key(key: Any) -> jax.Array:
    """A JAX key, from one or from its words."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key[-2:], impl="threefry2x32")


def count_repeats(rows: jax.Array) -> jax.Array:
    """How often each row occurs in the batch."""
    if len(rows) > 256:
        ordered = jnp.sort(rows)
        return jnp.searchsorted(ordered, rows, side="right") - jnp.searchsorted(ordered, rows)
    groups = jnp.split(rows, list(range(32, len(rows), 32)))  # XLA vectorises only sums this short
    return jnp.asarray(sum((group[:, None] == rows[None]).sum(0, jnp.int32) for group in groups))


def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    """array[rows], for rows that are known to exist."""
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
