"""How runs converge."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D

from jaxvr import checks
from jaxvr.driver.result import Result
from jaxvr.driver.resuming import decode
from jaxvr.plot.common import CROSS, band_of, diverged_lanes, legend_outside, tuned_axes
from jaxvr.sweeps.result import Sweep

_CEILING = 1e3  # A run that diverges is cut off at this multiple of its first height.
_DASHES = ("-", "--", ":", "-.")
_X_LABELS = {
    "own_passes": "passes over the data",
    "passes": "passes, with the stopping test's",
    "seconds": "seconds",
}


class _Curve(NamedTuple):
    words: list[str]
    result: Result
    style: dict[str, Any]


def convergence(
    results: Result | Sequence[Result] | Mapping[str, Result],
    ax: Axes | None = None,
    *,
    x: str = "own_passes",
    band: str = "quantiles",
    minimum: float | None = None,
    bound: Any = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """The residual, or the gap to a known minimum, against the work done.

    A sweep gives a curve for each setting. Its seeds or folds, like the lanes of a `vmap`, are
    shown as a band. A cross ends a curve in which a run diverged.

    Args:
      results: a result, a list of them, or a dict from label to result.
      ax: where to draw; new axes by default.
      x: "own_passes", which leave out the stopping test's; "passes"; or "seconds", for timed runs.
      band: "quantiles" for the median, from the 10th to the 90th percentile; "error" for the mean
        and its standard error; or "range" for the mean, from the least to the most.
      minimum: f*. If it is given, the curves show f − f*.
      bound: a dashed curve at the epochs of the first result: a function of the array
        0, 1, 2, …, or its values.
      label: in the legend, in place of the method's name.
      **style: for matplotlib's `plot`.

    Examples:
      >>> problem = jaxvr.logistic([[1.0], [2.0], [-1.0], [0.5]], [1, 1, 0, 0], l2=0.1)
      >>> jaxvr.plot.convergence(jaxvr.solve(problem)).get_xlabel()
      'passes over the data'
    """
    checks.require_choice("x", x, _X_LABELS)
    checks.require_choice("band", band, ("quantiles", "range", "error"))
    named = _named(results, label)
    curves = [curve for k, pair in enumerate(named) for curve in _settings(*pair, k)]
    if x == "seconds" and any(curve.result.history.seconds is None for curve in curves):
        raise ValueError('x="seconds" needs results of solve or sweep with timed=True')
    ax = ax or plt.subplots(layout="constrained")[1]
    (title, labels), drawn = _labels([curve.words for curve in curves]), []
    for (_, result, own), name in zip(curves, labels, strict=True):
        history = jax.tree.map(
            lambda a: np.array(a, float).reshape(-1, a.shape[-1]), result.history
        )
        heights = history.residual if minimum is None else history.value - float(minimum)
        work, heights = _until_the_end(getattr(history, x), heights, diverged_lanes(result).ravel())
        low, middle, high = band_of(heights, band)
        drawn.append(work)
        (line,) = ax.plot(work, middle, label=name, **own | normalize_kwargs(style, Line2D))
        if len(heights) > 1:
            ax.fill_between(work, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        if diverged_lanes(result).any():
            ax.plot(work[-1], middle[-1], **CROSS)
    if bound is not None:
        work = drawn[0]
        values = np.asarray(bound(np.arange(len(work))) if callable(bound) else bound, float)
        if values.ndim != 1:
            raise ValueError(f"bound must have one value for each epoch, not shape {values.shape}")
        ax.plot(work[: len(values)], values[: len(work)], "k--", linewidth=1, label="bound")
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel=_X_LABELS[x], ylabel="residual" if minimum is None else "f − f*")
    legend_outside(ax, title)
    return ax


def _named(results: Any, label: str | None) -> list[tuple[str, Result]]:
    several = isinstance(results, Sequence) and not isinstance(results, Result)
    pairs = (
        list(results.items())
        if isinstance(results, Mapping)
        else [(label, result) for result in (results if several else [results])]
    )
    if not pairs or not all(isinstance(result, Result) for _, result in pairs):
        raise TypeError("results must be one or more results of jaxvr.solve or jaxvr.sweep")
    return [(_method(result) if name is None else str(name), result) for name, result in pairs]


def _method(result: Result) -> str:
    names = np.asarray(result.state.names)
    return decode(names.reshape(-1, *names.shape[-2:])[0, 1])


def _settings(name: str, result: Result, number: int) -> list[_Curve]:
    """A sweep's settings in rising order, each with its replicates.

    The first axis runs from dark to light, and the dashes tell the rest apart.
    """
    if not isinstance(result, Sweep) or not (tuned := tuned_axes(result)):
        return [_Curve([name], result, {})]
    axes, curves = result.axes, []
    orders = [np.argsort(axes[axis]) for axis in tuned]
    for ranks in np.ndindex(*map(len, orders)):
        at = {axis: order[k] for axis, order, k in zip(tuned, orders, ranks, strict=True)}
        words = [name, *(f"{axis}={axes[axis][k]:.3g}" for axis, k in at.items())]
        colour = plt.get_cmap("viridis")(0.9 * ranks[0] / max(len(orders[0]) - 1, 1))
        style = {"color": colour, "linestyle": _DASHES[(number + sum(ranks[1:])) % len(_DASHES)]}
        index = tuple(at.get(axis, slice(None)) for axis in result.names)
        curves.append(_Curve(words, result[index], style))
    return curves


def _labels(curves: list[list[str]]) -> tuple[str | None, list[str]]:
    """A title of the words that all the curves share, and a label of the rest for each."""
    shared = [word for word in curves[0] if all(word in words for words in curves)]
    own = [[word for word in words if word not in shared] for words in curves]
    if not all(own):
        return None, [", ".join(words) for words in curves]
    for axis in [word.split("=")[0] for word in own[0] if "=" in word]:
        if all(any(word.startswith(f"{axis}=") for word in words) for words in own):
            shared.append(axis)
            own = [[word.removeprefix(f"{axis}=") for word in words] for words in own]
    return ", ".join(shared) or None, [", ".join(words) for words in own]


def _until_the_end(
    passes: np.ndarray, heights: np.ndarray, diverged: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The typical passes until the last lane ends. A lane that ends earlier keeps its last height.

    One that diverges ends at a ceiling, or it would flatten all the other curves.
    """
    ceiling = np.where(diverged[:, None], _CEILING * heights[:, :1], np.inf)
    going = np.isfinite(passes[:, 1:]) & ~(heights[:, :-1] > ceiling)
    last = np.cumprod(going, axis=1).sum(axis=1, keepdims=True)
    epochs = np.arange(last.max() + 1)
    heights = np.take_along_axis(np.minimum(heights, ceiling), np.minimum(epochs, last), axis=1)
    return np.nanmedian(np.diff(passes[:, epochs], prepend=0), axis=0).cumsum(), heights
