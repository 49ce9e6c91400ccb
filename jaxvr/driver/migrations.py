"""Reading the states that earlier versions saved. Arrays go by their paths in the checkpoint."""

import math
from typing import Any

import jax
import numpy as np

from jaxvr import tree
from jaxvr.driver import resuming
from jaxvr.driver.result import FORMAT, State
from jaxvr.methods.plain import PlainMethod
from jaxvr.methods.preconditioned_state import PreconditionedState

_RENAMED_SINCE_1 = {
    "monitor.steepness": "monitor.gradient_norm",
    "monitor.gap_per_steepness": "monitor.gap_per_gradient_norm",
    "monitor.distrust": "monitor.underestimate",
    "monitor.best_steepness": "monitor.best_gradient_norm",
    "method.epochs": "method.progress.epochs",
    "method.step_factor": "method.progress.step_factor",
    "method.decrease": "method.progress.decrease",
    "method.slow": "method.progress.slow",
    "method.secants.r_inverse": "method.secants.2",
    "method.secants.count": "method.secants.3",
}


def from_format_1(layout: State, saved: dict[str, np.ndarray], method: Any) -> tuple[State, dict]:
    """The layout to fill, and the arrays under their present paths."""
    saved = saved | {new: saved[old] for old, new in _RENAMED_SINCE_1.items() if old in saved}
    saved["format"] = np.full_like(saved["epoch"], FORMAT)
    if isinstance(method, PlainMethod) and not method.uses_snapshots:
        # Each epoch's last pass now counts as the stopping test's.
        saved["monitor.passes"] = saved["monitor.passes"] + saved["epoch"].astype(
            saved["passes"].dtype
        )
    if not isinstance(layout.method, PreconditionedState) or "method.secants.moves" not in saved:
        return layout, saved

    # The preconditioner and the rows' predictions are caches, which the next run computes again.
    count, value = saved["method.epochs"], saved["monitor.value"]
    for name, like in {"has_preconditioner": saved["converged"], "drift": value}.items():
        saved[f"method.progress.{name}"] = np.zeros_like(like)
    for name in ("slow_epochs", "age", "exact_from"):
        saved[f"method.progress.{name}"] = np.zeros_like(count)
    saved["method.progress.rate"] = np.full_like(value, -1)
    saved["method.progress.roughly"] = np.ones_like(saved["converged"])
    saved["monitor.best_gradient_norm"] = np.full_like(value, np.inf)  # Its metric has changed.

    old = layout.method.secants
    stacked = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((len(old.moves), *leaf.shape), old.moves.dtype),
        layout.params,
    )
    for place, name in enumerate(("moves", "changes")):
        saved |= _unravelled(saved[f"method.secants.{name}"], stacked, f"method.secants.{place}")
    secants = (stacked, stacked, old.r_inverse, old.count)
    lean = tree.replace(layout.method, point=None, preconditioner=None, secants=secants)
    return tree.replace(layout, method=lean), saved


def from_other_plan(layout: State, saved: dict[str, np.ndarray]) -> State:
    """The layout to fill. It has no preconditioner if another release or device chose another."""
    if not isinstance(layout.method, PreconditionedState):
        return layout
    prefix, lanes = "method.preconditioner.", saved["epoch"].shape
    needed = {p: lanes + a.shape for p, a in resuming.by_path(layout).items() if prefix in p}
    if needed == {path: array.shape for path, array in saved.items() if prefix in path}:
        return layout
    return tree.replace(layout, method=tree.replace(layout.method, preconditioner=None))


def _unravelled(flat: np.ndarray, stacked: Any, prefix: str) -> dict[str, np.ndarray]:
    """Format 1 kept each secant as the parameters' leaves, end to end."""
    leaves = resuming.by_path(stacked)
    ends = np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves.values()])
    if ends[-1] != flat.shape[-1]:
        return {}
    parts = zip(leaves.items(), np.split(flat, ends[:-1], axis=-1), strict=True)
    return {
        f"{prefix}.{path}".rstrip("."): part.reshape(flat.shape[:-1] + leaf.shape[1:])
        for (path, leaf), part in parts
    }
