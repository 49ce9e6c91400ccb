"""Pictures of runs and sweeps. Each function takes and returns matplotlib axes."""

from jaxvr import extras

extras.require("plot", "matplotlib")

from jaxvr.plot.grids import path, sweep  # noqa: E402
from jaxvr.plot.runs import convergence  # noqa: E402

__all__ = ["convergence", "path", "sweep"]
