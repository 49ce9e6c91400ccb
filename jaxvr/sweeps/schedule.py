"""Cutting a grid into blocks of one shape, so that it fits in memory and compiles once."""

from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxvr import devices, hardware, tree
from jaxvr.driver.result import Result
from jaxvr.methods.base import declared
from jaxvr.problems.linear import LinearModel
from jaxvr.sweeps.blocks import Job

_WORKING_COPIES = 6  # of a lane's state, during an epoch
_CPU_WIDTH = 32  # lanes; a wider product is hardly faster for each
_CPU_BYTES = 2**25  # but a block of small lanes may fill this much
_WORTH_A_THREAD = 2**17  # rows, over all the lanes of a block


class Schedule(NamedTuple):
    paths: np.ndarray  # lane numbers, of shape (paths, blocks along each, groups, width)
    threads: int  # XLA runs a loop of small steps on one core, so a CPU runs paths side by side


def arrange(job: Job, lanes: np.ndarray, lane: Result, max_lanes: int | None) -> Schedule:
    """The schedule for lanes of shape (seeds, others, path), given the shapes of one's result."""
    problem, count = job.task.problem, len(lanes) * lanes.shape[1]
    used = jax.devices()[:1] if job.mesh is None else list(job.mesh.devices.flat)
    size = _WORKING_COPIES * tree.nbytes(lane) + 16 * problem.n
    if not isinstance(problem, LinearModel):  # a loss of unknown size, on a chunk of the rows
        size += min(_WORKING_COPIES * tree.nbytes(problem), 2**24)
    free = hardware.device_memory()
    if jax.process_count() > 1 and (job.mesh is not None or devices.is_spread(problem)):
        free = multihost_utils.process_allgather(np.float32(free)).min()  # All must cut alike.
    most, threads = max_lanes or max(1, int(free / 2 // size)), 1

    if problem.streams:
        most = 1
    elif used[0].platform == "cpu":
        # Programs that communicate must start in the same order on every device.
        cores = 1 if job.mesh is not None or devices.is_spread(problem) else hardware.cores()
        if not declared(job.task.method).shares_batches:
            # Each lane has its own Hessian and rows, so lanes gain nothing from running as one.
            # A few paths all start at once, so that the last does not leave cores idle.
            threads = count if cores > 1 and count <= 3 * cores else cores
            threads, most = min(most, threads, 1 + count * problem.n // 2**14), 1
        else:
            threads = max(1, min(cores, most, count // 8, count * problem.n // _WORTH_A_THREAD))
            most = min(most // threads, -(-count // threads), max(_CPU_WIDTH, _CPU_BYTES // size))
    paths = cut(lanes, most, len(used))
    return Schedule(paths, min(threads, len(paths)))


def cut(lanes: np.ndarray, most: int, device_count: int) -> np.ndarray:
    """`Schedule.paths`, with at most so many lanes on a device. Repeated lanes fill the gaps."""
    seeds, others, length = lanes.shape
    pieces = max(-(-others // most), min(others, -(-device_count // seeds)))
    width = -(-others // pieces)
    groups = filled(lanes, 1, width).reshape(-1, width, length)
    for_device = -(-len(groups) // device_count)
    rounds = -(-for_device // (most // width))
    count = -(-for_device // rounds) * device_count
    return filled(groups, 0, count).reshape(-1, count, width, length).transpose(0, 3, 1, 2)


def filled(lanes: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """The lanes, with the last repeated until an axis has a multiple of this length."""
    size = lanes.shape[axis]
    return lanes.take(np.minimum(np.arange(size + -size % multiple), size - 1), axis)
