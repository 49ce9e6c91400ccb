"""Lines through the parameters, and a bracketing search for where the slope along one vanishes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.newton.regularisers import Smooth
from jaxvr.newton.vectors import add
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_MOST_TRIALS = 60
FLATTENED = 30  # A step stops where its first slope promises so many times what can be gained.


class Line(NamedTuple):
    start: Array
    direction: Array
    end: Array  # This is the point at t = 1, whose exact zeros are worth reaching.
    slope: Array  # This is the slope of f at the start.
    chord: Any  # This part of the slope comes from what is not smooth.
    l2_curvature: Array

    def at(self, t: Array) -> Array:
        known = select(t == 1, self.end, self.start)
        return staging.cond((t > 0) & (t != 1), lambda: add(self.start, self.direction, t), known)


def ray(regulariser: Smooth, w: Array, grad: Array, direction: Array) -> Line:
    """The line from w, for a smooth problem."""
    return Line(w, direction, *_ray(regulariser.l2, w, grad, direction))


def segment(regulariser: Smooth, w: Array, grad: Array, end: Array) -> Line:
    """The line from w to `end`. Along it, what is not smooth is at most its chord."""
    direction, *slopes = _segment(regulariser, w, grad, end)
    return Line(w, direction, end, *slopes)


@light
def _ray(l2: Array, w: Array, grad: Array, direction: Array) -> tuple:
    slope = dot(grad, direction)
    return w + direction, slope, xp.zeros_like(slope), dot(direction, l2 * direction)


@light
def _segment(regulariser: Smooth, w: Array, grad: Array, end: Array) -> tuple:
    direction, chord = end - w, regulariser.rise(w, end)
    slope, curvature = dot(grad, direction), dot(direction, regulariser.l2 * direction)
    return direction, slope + chord, xp.zeros_like(slope) + chord, curvature


class Found(NamedTuple):
    t: Array
    best: Array  # The minimum lies here, to judge by the slopes at 0 and t.
    kept: Any
    trials: Array


class _Bracket(NamedTuple):
    trial: Array
    low: Array
    low_slope: Array
    high: Array
    high_slope: Array
    accepted: tuple[Array, Array, Any]
    trials: Array
    done: Array


def search(
    along: Callable[[Array], tuple[Array | None, Array, Any]],
    slope: Array,
    margin: Array,
    accuracy: float,
    limit: float | None,
    at_zero: Any = None,
) -> Found:
    """Find t ≥ 0 with φ(t) ≤ φ(0) + margin and |φ′(t)| ≤ accuracy·|φ′(0)|, trying t = 1 first.

    Slopes steer the search, since near a minimum they stay accurate long after differences of
    values have drowned in rounding.

    Args:
      along: t ↦ (φ(t) − φ(0), φ′(t), anything to keep). A convex φ may give None for the first.
      slope: φ′(0). Unless it is negative, the answer is t = 0.
      margin: a rise that may be put down to rounding.
      accuracy: the fraction of the slope that may remain.
      limit: the largest t; if None, one beyond which a slope can only be rounding noise.
      at_zero: what to return, in place of what `along` keeps, if t = 0.
    """
    longest = limit or float(np.finfo(slope.dtype).eps) ** -0.5

    def narrow(b: _Bracket) -> _Bracket:
        t = b.trial
        rise, new_slope, kept = along(t)
        # By convexity the slope bounds the rise, and one that is nearly 0 ends a long descent.
        rise = t * (new_slope + accuracy * slope) if rise is None else rise
        ok = (rise <= margin) & xp.isfinite(new_slope)
        short = ok & (new_slope < 0)
        low, low_slope = select(short, (t, new_slope), (b.low, b.low_slope))
        high, high_slope = select(short, (b.high, b.high_slope), (t, new_slope))

        secant = select(high_slope > 0, low_slope / (low_slope - high_slope), 0.25)
        # A secant can creep along one end for ever, so later trials keep away from the ends.
        share = xp.fmin(xp.fmax(secant, 0.1), select(b.trials < 3, 0.999, 0.5)).astype(t.dtype)
        # Where the curvature has vanished, Newton's step can be too long by many powers of ten.
        far = (b.trials >= 6) & (high > 100 * low)
        shrunk = xp.maximum(xp.sqrt(low) * xp.sqrt(high), xp.fmin(1e-3, high**0.1) * high)
        inside = select(far, shrunk, low + share * (high - low))
        beyond = t * slope / xp.minimum(slope - new_slope, slope / 8)
        trial = select(xp.isinf(high), xp.maximum(beyond, (1 + accuracy / 2) * t), inside)

        flat = ok & (xp.abs(new_slope) <= -accuracy * slope)
        done = flat | (high - low <= 1e-3 * low) | (low >= longest) | (b.trials + 1 == _MOST_TRIALS)
        accepted = select(ok, (t, new_slope, kept), b.accepted)
        trial = xp.minimum(trial, longest)
        return _Bracket(trial, low, low_slope, high, high_slope, accepted, b.trials + 1, done)

    zero, accepted = xp.zeros_like(slope), (xp.zeros_like(slope), slope, at_zero)
    start = _Bracket(zero + 1, zero, slope, zero + xp.inf, zero, accepted, zero, ~(slope < 0))
    end = staging.while_loop(lambda b: ~b.done, narrow, start)
    t, end_slope, kept = end.accepted
    best = select(t > 0, t * slope / xp.minimum(slope - end_slope, slope / 4), zero)
    return Found(t, best, kept, end.trials)
