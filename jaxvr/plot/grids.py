"""How a sweep's scores and coefficients change along its axes."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxvr import checks, frames
from jaxvr.plot.common import CROSS, band_of, diverged_lanes, legend_outside, scale_for, tuned_axes
from jaxvr.sweeps.result import STRENGTHS, Sweep

_FIELDS = ("value", "validation_loss", "residual", "epochs", "passes")
_NAMED = 10  # So many of the largest coefficients get a colour and a label.


def sweep(
    results: Sweep, ax: Axes | None = None, *, by: Any = None, band: str | None = None, **style: Any
) -> Axes:
    """A sweep over one setting as a curve, or over two as a heat map.

    Seeds, folds, weights and targets are averaged. A cross
    marks each setting in which a lane diverged.

    Args:
      results: from `jaxvr.sweep`.
      ax: where to draw; new axes by default.
      by: what to show: "value", "validation_loss", "residual", "epochs", "passes", an array of
        the sweep's shape, or what `Sweep.score` takes. By default the validation loss if there is
        one. Otherwise a sweep of steps or seeds shows the passes, or the residual if some lanes
        ran out of epochs, and any other sweep shows the objective.
      band: around a curve, as for `convergence`. By default it is "error" over folds, with the
        choices of `Sweep.best` marked, and otherwise "range".
      **style: for matplotlib's `plot` or `pcolormesh`.
    """
    if not isinstance(results, Sweep):
        raise TypeError(f"results must come from jaxvr.sweep, not {type(results).__name__}")
    checks.require_choice("band", band, (None, "quantiles", "range", "error"))
    has_folds = "folds" in results.names and len(results.axes["folds"]) > 1
    names = tuned_axes(results) or list(results.names)
    names = [name for name in names if len(results.axes[name]) > 1] or names[:1]
    if len(names) not in (1, 2):
        raise ValueError(
            f"results must vary one or two settings, not {names}; fix the others with .sel()"
        )
    title, values = _measure(results, by)

    def arranged(array: np.ndarray) -> np.ndarray:
        """The settings first and in rising order, then one axis of replicates."""
        array = np.moveaxis(array, [results.names.index(name) for name in names], range(len(names)))
        array = array[np.ix_(*(np.argsort(results.axes[name]) for name in names))]
        return array.reshape(*array.shape[: len(names)], -1)

    diverged = np.asarray(arranged(diverged_lanes(results)).any(axis=-1))
    values = np.where(diverged[..., None], np.nan, arranged(values))
    ticks = [np.sort(results.axes[name]) for name in names]
    ax = ax or plt.subplots(layout="constrained")[1]
    if len(names) == 2:
        _heat_map(ax, ticks, values, diverged, title, style)
    else:
        _curve(ax, ticks[0], values, diverged, band or ("error" if has_folds else "range"), style)
        if has_folds and by is None and names[0] in STRENGTHS and not diverged.all():
            _mark_choices(ax, results, names[0])
    ax.set_xlabel(names[0])
    ax.set_ylabel(title if len(names) == 1 else names[1])
    if ax.get_legend_handles_labels()[1]:  # above the axes, since a heat map has no free corner
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
    return ax


def path(results: Sweep, ax: Axes | None = None, **style: Any) -> Axes:
    """A linear model's coefficients against one setting, averaged over any folds or seeds.

    The ten that grow the largest are named. The arguments are as for `sweep`.
    """
    if not isinstance(results, Sweep) or not hasattr(results.params, "coef"):
        raise TypeError("results must come from jaxvr.sweep, for a linear model")
    if len(names := tuned_axes(results)) != 1 or "y" in results.names:
        raise ValueError(
            f"results must vary one setting, not {results.names}; fix the rest with .sel()"
        )
    x, coef = np.asarray(results.axes[names[0]]), np.asarray(results.params.coef)
    shape, order = coef.shape[len(results.shape) :], np.argsort(x)
    coef = np.moveaxis(coef, results.names.index(names[0]), 0)
    coef = coef.reshape(len(x), -1, math.prod(shape)).mean(axis=1)[order]
    columns = frames.columns_of(results.params) or [f"x{j}" for j in range(shape[0])]

    ax, sizes = ax or plt.subplots(layout="constrained")[1], np.abs(coef).max(axis=0)
    ranked = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    for k in ranked[:_NAMED]:
        column, *classes = np.unravel_index(k, shape)
        label = str(columns[column]) + "".join(f"[{c}]" for c in classes)
        ax.plot(x[order], coef[:, k], label=label, **style)
    ax.plot(x[order], coef[:, ranked[_NAMED:]], color="0.75", linewidth=0.7, zorder=1)
    ax.set(xlabel=names[0], ylabel="coefficient")
    _scale_x(ax, x[order])
    legend_outside(ax)
    return ax


def _curve(
    ax: Axes, x: np.ndarray, values: np.ndarray, diverged: np.ndarray, band: str, style: dict
) -> None:
    low, middle, high = band_of(values.T, band)
    (line,) = ax.plot(x, middle, **{"marker": "o" if len(x) < 20 else ".", **style})
    if values.shape[1] > 1:
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if diverged.any():  # they have no height, so they go along the top
        top: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "label": "diverged", **CROSS}
        ax.plot(x[diverged], np.full(diverged.sum(), 0.97), **top)
    ax.set_yscale(scale_for(values, 100))
    _scale_x(ax, x)


def _mark_choices(ax: Axes, results: Sweep, name: str) -> None:
    for rule, label, dashes in ("min", "best", "--"), ("one_se", "within one error", ":"):
        if np.asarray(results.axes[name]).dtype.kind == "f":
            chosen = np.ravel(results.best(rule=rule).point[name])[0]
            ax.axvline(chosen, color="0.4", linestyle=dashes, linewidth=1, label=label)


def _scale_x(ax: Axes, x: np.ndarray) -> None:
    if x[0] == 0 and len(x) > 2 and scale_for(x[1:], 10) == "log":  # such as l2 = 0, 0.001, 0.01
        ax.set_xscale("symlog", linthresh=x[1])
    else:
        ax.set_xscale(scale_for(x, 10))


def _heat_map(
    ax: Axes, ticks: list, values: np.ndarray, diverged: np.ndarray, title: str, style: dict
) -> None:
    means = values.mean(axis=-1)
    scale: dict[str, Any] = {} if "norm" in style else {"norm": scale_for(means, 100)}
    mesh = ax.pcolormesh(*map(np.arange, means.shape), means.T, **scale, **style)
    ax.figure.colorbar(mesh, ax=ax, label=title)
    if diverged.any():
        ax.plot(*np.nonzero(diverged), label="diverged", **CROSS)
    for axis, labels in zip((ax.xaxis, ax.yaxis), ticks, strict=True):
        shown = np.arange(0, len(labels), -(-len(labels) // 6))
        axis.set_ticks(shown, [f"{label:.3g}" for label in labels[shown]])


def _measure(results: Sweep, by: Any) -> tuple[str, np.ndarray]:
    """The name of what is shown, and its value in each lane."""
    by = _default_measure(results) if by is None else by
    if isinstance(by, str):
        checks.require_choice("by", by, [f for f in _FIELDS if getattr(results, f) is not None])
        return by.replace("_", " "), np.asarray(getattr(results, by), float)
    values = np.asarray(results.score(by) if callable(by) or hasattr(by, "loss") else by, float)
    if values.shape != results.shape:
        raise ValueError(f"by must have the sweep's shape {results.shape}, not {values.shape}")
    return "score", values


def _default_measure(results: Sweep) -> str:
    if (
        results.validation_loss is not None
        and np.isfinite(np.asarray(results.validation_loss)).any()
    ):
        return "validation_loss"
    if "step_size" not in results.names and tuned_axes(results):
        return "value"
    return (
        "passes" if (np.asarray(results.converged) | diverged_lanes(results)).all() else "residual"
    )
