"""What the plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxvr.driver.result import Result
from jaxvr.driver.stopping import Status
from jaxvr.sweeps.result import REPLICATES, Sweep

CROSS: dict[str, Any] = {"marker": "x", "linestyle": "", "color": "crimson"}
_LEGEND_ROWS = 12


def band_of(values: np.ndarray, band: str) -> tuple[np.ndarray, ...]:
    """The low edge, the curve and the high edge, over the replicates in the first axis."""
    if band == "quantiles":
        return tuple(np.quantile(values, (0.1, 0.5, 0.9), axis=0, method="nearest"))
    mean = values.mean(axis=0)
    if band == "range":
        return values.min(axis=0), mean, values.max(axis=0)
    error = values.std(axis=0) / np.sqrt(max(len(values) - 1, 1))
    return mean - error, mean, mean + error


def legend_outside(ax: Axes, title: str | None = None) -> None:
    """Beside the axes, where it hides nothing. One of more than two columns would be of no use."""
    columns = -(-len(ax.get_legend_handles_labels()[1]) // _LEGEND_ROWS)
    if 1 <= columns <= 2:
        options = {"loc": "upper left", "frameon": False, "alignment": "left", "borderaxespad": 0}
        ax.legend(title=title, bbox_to_anchor=(1.02, 1), ncols=columns, **options)  # type: ignore[call-overload]


def tuned_axes(results: Sweep) -> list[str]:
    return [name for name in results.names if name not in REPLICATES]


def diverged_lanes(result: Result) -> np.ndarray:
    return np.asarray(result.code) == Status.diverged


def scale_for(values: np.ndarray, spread: float) -> str:
    """Logarithmic for positive values that differ by this factor or more."""
    values = values[np.isfinite(values)]
    return "log" if values.size and 0 < values.min() <= values.max() / spread else "linear"
