"""Drawing rows by their leverage. A uniform sample misses the few that carry a rare feature."""

import functools

import numpy as np
from jax import Array

from jaxvr import sampling
from jaxvr.sampling import Batch
from jaxvr.staging import light, xp


@functools.partial(light, static_argnames="shape")
def draw(
    leverage: Array, unit_leverage: Array, weights: Array | None, key: Array, shape: tuple[int, int]
) -> Batch:
    """Stratified batches: mostly by leverage, and partly by what it would be if ℓ″ grew."""

    def normalised(scores: Array) -> Array:
        return scores / (scores.sum() + np.finfo(scores.dtype).tiny)

    weights = xp.ones_like(leverage) if weights is None else weights.astype(leverage.dtype)
    # True leverage is at most 1. More means that the preconditioner has missed the row.
    now, potential = xp.fmin(leverage, 1), xp.fmin(unit_leverage * weights, 1e30)
    scores = 0.7 * normalised(now) + 0.2 * normalised(potential) + 0.1 * weights / len(weights)
    return sampling.by_score(scores, sampling.stratified(key, *shape))
