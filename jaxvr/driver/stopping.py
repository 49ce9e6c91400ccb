"""Deciding when a run ends: a cheap estimate of the gap each epoch, and a certificate when due.

Everything here acts on each lane by itself, so the arrays may have the axes of a sweep.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxvr import tree
from jaxvr.methods.stepper import Origin, Report
from jaxvr.newton.certificate import Gap, Request, add_gaps
from jaxvr.staging import xp
from jaxvr.tree import PyTree, pytree

RUNNING = -1
_PATIENCE = 10  # A run has stalled after so many epochs at the rounding floor,
_POLISHING_PATIENCE = 2  # and after so many it stops trying to do better than `tol` promises.


class Status(enum.IntEnum):
    """How a run ended."""

    converged = 0
    max_epochs = 1
    stalled = 2
    diverged = 3
    unbounded = 4


@pytree
class Monitor:
    """What the stopping test remembers from epoch to epoch."""

    null_value: Array  # This is f₀.
    resolution: Array  # If f₀ − f* is less than this, the null model is as good as any.
    ceiling: Array  # A run that ends above this has diverged.
    value: Array
    gradient_norm: Array
    gap_per_gradient_norm: Array  # The last epochs' progress implies this ratio,
    underestimate: Array  # and certificates have found it too low by this factor; ∞ if blind.
    best_value: Array
    best_gradient_norm: Array
    idle: Array  # So many epochs have passed since either best improved.
    residual: Array
    passes: Array  # The stopping test has taken these.


def default_tol(params: PyTree) -> float:
    return 1e-9 if all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(params)) else 1e-5


def start(report: Report, origin: Origin) -> Monitor:
    value, zero = report.value, xp.zeros_like(report.value)
    monitor = Monitor(
        null_value=origin.value,
        resolution=origin.resolution,
        ceiling=xp.fmax(value, origin.value),
        value=value,
        gradient_norm=report.gradient_norm * (origin.gap_per_gradient_norm == 0),
        gap_per_gradient_norm=origin.gap_per_gradient_norm,
        underestimate=zero + 1,
        best_value=value,
        best_gradient_norm=zero + xp.inf,
        idle=xp.zeros_like(value, xp.int32),
        residual=zero,
        passes=report.monitoring,
    )
    return tree.replace(monitor, residual=_residual(report, monitor, zero, _free_bound(report)))


def test(
    report: Report,
    monitor: Monitor,
    certify: Callable[[Array, Request], Gap],
    tol: Array,
    polish: Any,
    last: Any,
    live: Array,
) -> tuple[Monitor, Array, Array]:
    """The monitor after an epoch, the run's status, and whether its bound was `Gap.coarse`.

    Args:
      report: on the epoch's end.
      monitor: as the epoch before left it.
      certify: from whether a bound is due and what it must show, to that bound.
      tol: the share of f₀ − f* that may remain.
      polish: whether to go on until the gap is also that share of `report.finer`.
      last: whether no epoch may follow.
      live: whether the lane is still running.
    """
    monitor = _track(report, monitor)
    estimate = 4 * monitor.underestimate * monitor.gap_per_gradient_norm * report.gradient_norm
    bound, gained = _free_bound(report), monitor.null_value - report.value
    finite = xp.isfinite(report.value + report.gradient_norm * 0)
    blind = xp.isinf(monitor.underestimate)
    stalled = (tol > 0) & (monitor.idle >= xp.where(blind, _POLISHING_PATIENCE, _PATIENCE))
    target = xp.maximum(tol * xp.maximum(gained, report.noise), monitor.resolution - xp.abs(gained))
    polished = xp.maximum(tol * xp.maximum(report.finer, report.noise), 64 * report.rounding)
    # A loss that can fall for ever, as on classes that separate, is followed only so far.
    polished = xp.maximum(polished, np.finfo(report.value.dtype).eps ** 2 * gained)
    polish = polish & ~(last | (monitor.idle >= _POLISHING_PATIENCE))
    target = xp.where(polish, xp.fmin(target, polished), target)

    # A run's last residual is always certified, though with tol=0 a duality gap will do for that.
    closing = (last | stalled) & ((tol > 0) | xp.isinf(report.duality_gap))
    due = live & finite & (bound > target) & (closing | ((tol > 0) & (estimate <= target)))
    before_rounding = xp.maximum(xp.sqrt(target) - xp.sqrt(report.rounding), 0) ** 2
    gap = certify(due, Request(before_rounding, closing))
    upper = xp.fmin(add_gaps(xp.where(blind, xp.inf, gap.upper), report.rounding), bound)

    # Between certificates, and with no duality gap to show, the history holds the estimate.
    guessed = ~closing & xp.isinf(xp.fmin(report.duality_gap, gap.upper))
    guessed &= (bound > target) & (estimate > 0)
    shown = xp.where(guessed, xp.fmin(upper, xp.fmax(estimate, gap.lower)), upper)
    residual = _residual(report, monitor, gap.lower, shown)
    missed = due & ~closing & (estimate > 0) & (gap.passes + gap.lower > 0)
    factor = xp.where(missed, xp.minimum(xp.fmax(gap.lower / estimate, 4), 1e4), 1)
    monitor = tree.replace(
        monitor,
        residual=residual,
        underestimate=xp.where(gap.blind, xp.inf, monitor.underestimate * factor),
        passes=monitor.passes + gap.passes,
    )
    status = xp.where(last, int(Status.max_epochs), RUNNING)
    for happened, outcome in (
        (stalled, Status.stalled),
        (last & (report.value > monitor.ceiling + report.margin), Status.diverged),
        ((residual <= tol) & ~guessed & (~polish | (upper <= target)), Status.converged),
        (~finite, Status.diverged),
    ):
        status = xp.where(happened, int(outcome), status)
    return monitor, status.astype(xp.int32), gap.coarse


def _free_bound(report: Report) -> Array:
    """The least bound on the gap that costs no pass."""
    return add_gaps(
        xp.fmin(report.duality_gap, xp.abs(report.room) + report.margin), report.rounding
    )


def _track(report: Report, old: Monitor) -> Monitor:
    value, norm = report.value, report.gradient_norm
    # If the gap stays in proportion to the gradient's norm, their changes give the ratio.
    decrease, flattening = old.value - value, old.gradient_norm - norm
    telling = (decrease > 4 * report.noise) & (flattening > 0.01 * old.gradient_norm)
    improved = (value < old.best_value - report.noise - report.rounding) | (
        norm < old.best_gradient_norm
    )
    # A run that swings about above its best is no stall, but one that creeps up by rounding is.
    above = value > old.best_value + report.margin + 4 * report.rounding
    moving = improved | (above & (xp.abs(decrease) > report.margin))
    return tree.replace(
        old,
        value=value,
        gradient_norm=norm,
        gap_per_gradient_norm=xp.where(telling, decrease / flattening, old.gap_per_gradient_norm),
        underestimate=xp.where(telling, old.underestimate**0.8, old.underestimate),
        best_value=xp.fmin(old.best_value, value),
        best_gradient_norm=xp.fmin(old.best_gradient_norm, norm),
        idle=xp.where(moving, 0, old.idle + 1),
        passes=old.passes + report.monitoring,
    )


def _residual(report: Report, monitor: Monitor, lower: Array, upper: Array) -> Array:
    """The most that (f − f*)/(f₀ − f*) can be, for a gap f − f* between `lower` and `upper`."""
    gained = monitor.null_value - report.value
    noise = xp.minimum(report.noise, 1e-2 * xp.abs(monitor.null_value) + monitor.resolution)
    # The ratio is below 1 and rises with the gap, or else above 1 and falls with it.
    below = xp.fmin(upper / xp.maximum(gained + upper, noise), 1)
    above = 1 - gained / xp.maximum(gained + xp.fmin(lower, upper) / 2, noise + 1e-30)
    ratio = xp.where(gained < -noise, above, below)
    ratio = xp.where((xp.abs(gained) + upper <= monitor.resolution) | (upper == 0), 0, ratio)
    # No less than eps^1.5 can be told from rounding.
    dtypes = (np.promote_types(leaf.dtype, np.float32) for leaf in jax.tree.leaves(report.params))
    least = max(float(np.finfo(dtype).eps) for dtype in dtypes) ** 1.5
    return xp.where(xp.isfinite(report.value), xp.maximum(ratio, least), xp.inf)
