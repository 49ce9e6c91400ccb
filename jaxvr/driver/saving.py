"""A run's state on disk, as an orbax checkpoint."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvr import extras, tree
from jaxvr.driver import migrations, resuming
from jaxvr.driver.result import FORMAT, State
from jaxvr.driver.solve import as_init, as_task
from jaxvr.driver.stopping import Monitor
from jaxvr.methods.base import MethodState
from jaxvr.problems.base import Problem
from jaxvr.tree import PyTree


def save_state(folder: str | os.PathLike, state: State) -> None:
    """Save `result.state`, of a solve or a sweep, for `load_state`. It needs the extra `orbax`.

    An earlier checkpoint in the folder is replaced. A folder that holds anything else is refused.

    Examples:
      >>> problem = jaxvr.least_squares([[1.0], [2.0]], [2, 4])
      >>> jaxvr.save_state("checkpoint", jaxvr.solve(problem).state)
      >>> print(jaxvr.solve(problem, state=jaxvr.load_state("checkpoint", problem)).status.name)
      converged
    """
    if not isinstance(state, State):
        raise TypeError(f"state must be a result's `.state`, not {type(state).__name__}")
    path = Path(folder).absolute()
    if path.exists() and not _is_checkpoint(path) and (path.is_file() or any(path.iterdir())):
        raise FileExistsError(f"folder {folder} holds files that are not a checkpoint")
    with _orbax().StandardCheckpointer() as checkpointer:
        checkpointer.save(path, jax.tree.map(np.asarray, _lean(state)), force=True)


def load_state(
    folder: str | os.PathLike, problem: Problem, method: Any = None, init: PyTree = None
) -> State:
    """The state in a checkpoint of any released version, for `solve(state=)` or `sweep(state=)`.

    Args:
      folder: written by `save_state`, or by orbax itself from a `result.state`.
      problem: the one that was being solved.
      method: the one that was solving it; the default method if None.
      init: the first run's, for a `finite_sum`. Only its structure and shapes matter.
    """
    task, saved = as_task(problem, method, None, 0, None, None), _read(folder)
    if "names" not in saved or "epoch" not in saved:
        raise ValueError(f"folder {folder} holds a checkpoint, but not one of a jaxvr state")
    if (version := int(np.max(saved.get("format", 1)))) > FORMAT:
        raise ValueError(f"folder {folder} has format {version}, from a later jaxvr: upgrade it")
    resuming.require_names(
        saved["names"].reshape(-1, *saved["names"].shape[-2:])[0], problem, task.method
    )

    fresh = resuming.first_state(task.problem, task.method, as_init(problem, init))
    scalar: Any = object()
    lanes = saved["epoch"].shape
    monitor = Monitor(*[scalar for field in dataclasses.fields(Monitor) if not field.kw_only])
    has_method = any(path.startswith("method.") for path in saved)  # A sweep need not keep it.
    layout = _lean(State(fresh, monitor, fresh.params, *[scalar] * 6))
    layout = layout if has_method else tree.replace(layout, method=None)
    if version == 1:
        layout, saved = migrations.from_format_1(layout, saved, task.method)
    layout = migrations.from_other_plan(layout, saved)

    def fill(path: str, needed: Any) -> np.ndarray:
        found = saved.get(path)
        if found is None or (
            needed is not scalar
            and (found.shape, found.dtype) != (lanes + needed.shape, needed.dtype)
        ):
            raise resuming.other_layout(problem)
        return found

    leaves = [fill(*item) for item in resuming.by_path(layout).items()]
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(layout), leaves))


def _lean(state: State) -> State:
    is_ours = isinstance(state.method, MethodState)
    return tree.replace(state, method=state.method.without_caches()) if is_ours else state


def _read(folder: str | os.PathLike) -> dict[str, np.ndarray]:
    """Every array in a checkpoint, on the host, whatever devices it was saved from."""
    path, ocp = Path(folder).absolute(), _orbax()
    if not _is_checkpoint(path):
        raise FileNotFoundError(f"folder {folder} holds no checkpoint")
    with ocp.PyTreeCheckpointer() as checkpointer:
        shapes = checkpointer.metadata(path).item_metadata.tree
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        arrays = checkpointer.restore(path, restore_args=on_host)
    return {name: np.asarray(array) for name, array in resuming.by_path(arrays).items()}


def _is_checkpoint(path: Path) -> bool:
    return (path / "_METADATA").exists()


def _orbax() -> Any:
    extras.require("orbax", "orbax", "Saving a state")
    import orbax.checkpoint

    return orbax.checkpoint
