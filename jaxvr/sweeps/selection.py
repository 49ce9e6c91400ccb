"""Choosing among a sweep's settings, from their scores."""

import numpy as np


def choose(losses: np.ndarray, strengths: list[np.ndarray] | None) -> int:
    """The best row of `losses`, which has a row for each setting and a column for each fold.

    With `strengths`, each setting's value on each axis of penalties, it is the strongest setting
    within one standard error of the best.
    """
    means = losses.mean(axis=1)
    if np.isnan(means).all():
        raise ValueError("no setting is best: each has a lane that diverged or has no score")
    best = int(np.nanargmin(means))
    if strengths is None or not np.isfinite(means[best]):
        return best
    near = means <= means[best] + losses[best].std(ddof=1) / np.sqrt(losses.shape[1])
    # Penalties have no common unit, so they are compared by steps along their grids.
    ranks = np.array([np.unique(values, return_inverse=True)[1] for values in strengths])
    near &= (ranks >= ranks[:, [best]]).all(axis=0)
    return int(np.lexsort((means, -ranks.sum(axis=0), ~near))[0])
