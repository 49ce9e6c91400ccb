"""What the hardware at hand calls for."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr import host_memory

_ALIGNMENT = 64  # bytes
_SPLIT_FROM = 2**14  # Fewer rows are not worth the further kernels.


@functools.cache
def platform() -> str:
    return jax.default_backend()


def on_accelerator() -> bool:
    """A GPU or TPU launches kernels at every step of a loop, so it wants few, large batches."""
    return platform() != "cpu"


def compiler_options() -> tuple[tuple[str, Any], ...]:
    """On a GPU, Triton's products take four times as long to compile and are hardly faster."""
    return _known(("xla_gpu_enable_triton_gemm", False)) if platform() == "gpu" else ()


@functools.cache
def _known(*options: tuple[str, Any]) -> tuple[tuple[str, Any], ...]:
    """The options, if this version of XLA has them."""
    try:
        jax.jit(jnp.negative).lower(np.float32(0)).compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return ()
    return options


def aligned_array(shape: tuple[int, ...], dtype: np.dtype, allocate: Callable) -> np.ndarray:
    """A host array that XLA adopts without a copy; `allocate` is `np.zeros` or `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    buffer = allocate(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def pad(array: Any, shape: tuple[int, ...]) -> Any:
    """A copy of the array with zeros after it, until its first axes have this shape."""
    array = np.asarray(array)
    copy = aligned_array((*shape, *array.shape[len(shape) :]), array.dtype, np.zeros)
    copy[tuple(map(slice, array.shape))] = array
    return copy


def device_memory() -> float:
    """The bytes that one device has free."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if limit := stats.get("bytes_limit"):  # 0 if the allocator does not know
        return limit - stats.get("bytes_in_use", 0)
    return host_memory.available()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def even_length() -> int:
    """A length whose multiples XLA can share out equally among a CPU's cores.

    It does not vectorise a loop whose shares differ, and `exp` then takes four times as long.
    """
    return math.gcd(math.lcm(*range(1, cores() + 1)), 1680)


def in_even_shares(function: Callable[..., Any], *rows: jax.Array) -> Any:
    """`function(*rows)`, for one that acts on each row alone, with the odd rows out done apart."""
    n = len(rows[0])
    end = n - n % even_length()
    if end == n or n < _SPLIT_FROM or on_accelerator() or jax.device_count() > 1:
        return function(*rows)
    parts = (function(*(a[part] for a in rows)) for part in (slice(end), slice(end, n)))
    return jax.tree.map(lambda *halves: jnp.concatenate(halves), *parts)
