"""Arrays over several devices, which may belong to several processes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxvr import checks, frames, staging, tree
from jaxvr.problems.base import Problem
from jaxvr.problems.linear import LinearModel

T = TypeVar("T")
P = TypeVar("P", bound=Problem)

AXIS = "devices"


def shard_rows(problem: P, devices: Sequence[jax.Device] | Mesh | None = None) -> P:
    """The same problem with its rows spread over devices; by default over all of them.

    If n is not a multiple of their number, a few rows of weight 0 are added at the end. Of a
    sparse X it is the stored entries that are spread, and no row is added.

    Examples:
      >>> problem = jaxvr.shard_rows(jaxvr.least_squares([[1.0], [2.0], [3.0]], [2, 4, 6]))
      >>> print(f"{jaxvr.solve(problem).params.coef[0]:.2f}")
      2.00
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"shard_rows takes a problem, not {type(problem).__name__}")
    mesh, n = as_mesh(jax.devices() if devices is None else devices), problem.n
    spread, columns = functools.partial(_spread, mesh), frames.columns_of(problem)
    if isinstance(problem, LinearModel):
        dtype, placed = problem.X.dtype, {"X": problem.X.with_entries(spread)}
        if not problem.X.is_dense:
            return frames.with_columns(tree.replace(problem, **placed), columns)  # type: ignore[return-value]
        rows = {"y": problem.y, "offset": problem.offset}
    else:
        dtype, placed = checks.float_dtype(np.float64), {}
        rows = {"data": problem.data}  # type: ignore[attr-defined]

    rows["weights"] = problem.weights
    if (padded := n + -n % mesh.size) > n:
        weights: Any = np.ones(n) if problem.weights is None else np.asarray(problem.weights)
        rows["weights"] = (weights * (padded / n)).astype(dtype)
    placed |= jax.tree.map(spread, rows)
    return frames.with_columns(tree.replace(problem, **placed), columns)  # type: ignore[type-var]


def _spread(mesh: Mesh, rows: Any) -> jax.Array:
    """The array in equal pieces, with rows of zeros to make them so."""
    sharding, padded = NamedSharding(mesh, PartitionSpec(AXIS)), len(rows) + -len(rows) % mesh.size
    if padded == len(rows) and is_spread(rows):
        return jax.device_put(rows, sharding)
    host = np.asarray(rows)

    def piece(index: Any) -> Any:
        start, stop, _ = index[0].indices(padded)
        return pad_rows(host[start:stop], stop - start)

    return jax.make_array_from_callback((padded, *rows.shape[1:]), sharding, piece)


def pad_rows(rows: np.ndarray, n: int) -> np.ndarray:
    """Rows of zeros up to n in all."""
    missing = [(0, n - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return rows if len(rows) == n else np.pad(rows, missing)


def as_mesh(devices: Any) -> Mesh:
    """The devices in one line."""
    line = np.array(devices.devices if isinstance(devices, Mesh) else devices, object).ravel()
    valid = all(isinstance(device, jax.Device) for device in line)
    if not (valid and 0 < len(line) == len(set(line))):
        raise ValueError(f"devices must be distinct devices, like jax.devices(); got {devices!r}")
    return Mesh(line, (AXIS,), axis_types=(AxisType.Auto,))


def is_spread(x: Any) -> bool:
    """Whether any array in the pytree is cut into pieces on different devices."""
    return any(not leaf.is_fully_replicated for leaf in _concrete_arrays(x))


def let_compiler_partition(x: T) -> T:
    """The same buffers on automatic axes: `jax.make_mesh` gives explicit ones, barring gathers."""

    def convert(leaf: Any) -> Any:
        sharding = leaf.sharding if _concrete_arrays(leaf) else None
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
            return leaf
        mesh = sharding.mesh
        assert isinstance(mesh, Mesh)
        auto = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)
        return jax.device_put(leaf, NamedSharding(auto, sharding.spec))

    return jax.tree.map(convert, x)


def on_automatic_axes(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, with the compiler in charge of any explicit axes of traced arrays."""
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(arguments) if staging.is_traced(leaf))
    meshes = [jax.sharding.get_abstract_mesh(), *(type_.sharding.mesh for type_ in types)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(*arguments)


def _concrete_arrays(x: Any) -> list[jax.Array]:
    leaves = jax.tree.leaves(x)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not staging.is_traced(leaf)]
