"""What the hardware at hand calls for."""

import math
import os
from collections.abc import Callable

import jax
import numpy as np

from jaxvr import host_memory

_ALIGNMENT = 64  # bytes


def on_accelerator() -> bool:
    """A GPU or TPU launches kernels at every step of a loop, so it wants few, large batches."""
    return jax.default_backend() != "cpu"


def aligned_array(shape: tuple[int, ...], dtype: np.dtype, allocate: Callable) -> np.ndarray:
    """A host array that XLA adopts without a copy; `allocate` is `np.zeros` or `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    buffer = allocate(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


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
