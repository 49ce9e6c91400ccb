"""Control flow for the lanes of a `vmap`.

Left alone, `vmap` runs both branches of a `cond` in every lane, with a copy for each of whatever
they read, and batches the whole carry of a `while_loop` whose lanes end at different times. These
functions do nothing outside `vmap`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

T = TypeVar("T")


@custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """Whether the flag is set in any lane: one answer that all lanes share."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(flags.any(axis=0)), False


@custom_vmap
def _in_live_lane(live: jax.Array) -> jax.Array:
    return jnp.ones_like(live)


@_in_live_lane.def_vmap
def _in_live_lane_batched(size: int, batched: Any, live: jax.Array) -> tuple[jax.Array, bool]:
    return live, True


def keep_ended(live: jax.Array, new: T, old: T) -> T:
    """`new` in live lanes and `old` in the others, for code that runs if `any_lane(live)`."""
    live = _in_live_lane(live)  # a constant outside vmap, so that XLA drops the selection
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(live, a, b), new, old)


def cond(due: jax.Array, update: Callable[[], T], otherwise: T) -> T:
    """`update()` if due, for one that may read the data. Lanes run it together, if any is due."""
    return lax.cond(any_lane(due), lambda: keep_ended(due, update(), otherwise), lambda: otherwise)


@custom_vmap
def _worth_turns(due: jax.Array) -> jax.Array:
    return jnp.ones_like(due)  # a constant outside vmap, so that XLA drops the test


_worth_turns.def_vmap(_any_lane_batched)


def when(due: jax.Array, update: Callable[..., T], value: T, *operands: Any) -> T:
    """`update(value, *operands)` if due, else `value`.

    Lanes take turns, so each pays only for its own updates and the working memory exists once.
    `update` must get every traced input through `operands`.
    """

    def run(due: jax.Array, value: T, operands: Any) -> T:
        return lax.cond(due, lambda: update(value, *operands), lambda: value)

    def in_turn() -> T:
        return sequential_vmap(run)(due, value, operands)

    # Taking turns copies every lane's operands, so it is skipped while no lane is due.
    return lax.cond(_worth_turns(due), in_turn, lambda: value)
