"""What a solve returns."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.driver.stopping import Monitor, Status
from jaxvr.tree import PyTree, pytree, static

FORMAT = 2


class History(NamedTuple):
    """`max_epochs + 1` entries each: the start first, and NaN after the end."""

    value: Array
    residual: Array
    passes: Array
    own_passes: Array  # These leave out what only the stopping test needed.
    seconds: Any = None  # With `timed=True`, these leave out the same, and compilation.


@pytree
class State:
    """All that a run needs to carry on exactly. Its leaves are plain arrays."""

    method: Any
    monitor: Monitor
    params: PyTree  # the last finite ones
    key: Array
    epoch: Array
    passes: Array
    converged: Array
    names: Array  # These are the problem's and the method's, as bytes.
    format: Array  # This is the version of the layout.


@pytree
class Result:
    """The outcome of `solve`. Under `vmap` every field has the lanes' axes in front."""

    params: PyTree
    value: Array  # of the objective
    state: State
    code: Array
    history: History
    records: PyTree
    tol: Array
    separable: Array
    exact: bool = static()
    narrowed: bool = static()

    @property
    def residual(self) -> Array:
        """The certified bound on (f − f*)/(f₀ − f*)."""
        return self.state.monitor.residual

    @property
    def status(self) -> Any:
        """A `Status`, or an array of their codes when traced or when there are several lanes."""
        return (
            self.code if staging.is_traced(self.code) or self.code.ndim else Status(int(self.code))
        )

    @property
    def converged(self) -> Array:
        return self.state.converged

    @property
    def epochs(self) -> Array:
        """Epochs run, including those before a resume."""
        return self.state.epoch

    @property
    def passes(self) -> Array:
        """Per-example gradients evaluated, divided by n, with those in Hessian-vector products."""
        return self.state.passes

    @property
    def own_passes(self) -> Array:
        """`passes`, without those that only the stopping test needed."""
        return self.state.passes - self.state.monitor.passes

    @property
    def message(self) -> Any:
        """What happened and what to do about it; an array of strings when there are lanes."""
        fields = jax.device_get((self.code, self.epochs, self.residual, self.tol, self.separable))
        messages = np.vectorize(self._explain, otypes=[object])(*fields)
        return messages if messages.ndim else messages.item()

    def __repr__(self) -> str:
        if staging.is_traced(self) or not hasattr(self.code, "ndim"):
            return "Result(<traced>)"
        if self.code.ndim:
            codes = np.asarray(self.code)
            counts = [f"{np.sum(codes == s)} {s.name}" for s in Status if np.any(codes == s)]
            return f"Result(lanes {codes.shape}: {', '.join(counts)})"
        return (
            f"Result({self.status.name}, value={self.value:.9g}, residual={self.residual:.1e}, "
            f"epochs={self.epochs}, passes={self.passes:.1f})"
        )

    def _explain(self, code: int, epochs: int, residual: float, tol: float, separable: bool) -> str:
        after = f"after {epochs} epoch{'s' * (int(epochs) != 1)}"
        reached = f"residual {residual:.1e} (tol {tol:.0e})"
        single = self.value.dtype == np.float32
        if code == Status.converged:
            point = "" if self.exact else " to a stationary point, as far as can be estimated,"
            text = f"Converged{point} {after}: {reached}."
        elif code == Status.max_epochs:
            text = f"Reached max_epochs {after}: {reached}."
            if tol > 0:
                text += " Raise max_epochs, or carry on with state=result.state."
        elif code == Status.stalled:
            text = f"Stalled {after}: {reached}, and noise hides any further progress. "
            text += "Raise tol or change the step size"
            text += ", or use float64 data with jax_enable_x64." if single else "."
        elif code == Status.unbounded:
            text = "No finite fit exists: y is all 0, or all of one class, in the rows that count."
        else:
            text = (
                f"Diverged {after}; these are the last finite parameters. Lower step_size or leave "
                "it to be worked out, and check that the data and the loss at init are finite."
            )
        if separable:
            text += " The classes separate, so no finite minimiser exists: add l2 to get one."
        if self.narrowed:
            text += " The float64 input was solved in float32, because jax_enable_x64 is off."
        return text
