"""How much more memory this process may take on the host."""

import functools
import math
import mmap
import os
import re
from pathlib import Path, PurePosixPath


def available(root: str = "/") -> float:
    """The bytes left by the machine, the container and `ulimit -v`, whichever leaves least."""
    if os.name != "posix":
        return math.inf
    import resource

    if free := re.search(rb"MemAvailable:\s*(\d+) kB", _read(f"{root}proc/meminfo")):
        machine = 1024 * int(free[1])
    else:
        machine = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
    pages = _read(f"{root}proc/self/statm").split()[:3] or [b"0"] * 3
    mapped, resident, from_files = (mmap.PAGESIZE * int(count) for count in pages)
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    unmapped = math.inf if addresses == resource.RLIM_INFINITY else addresses - mapped
    # A container's own count of its usage includes cached files, which the kernel would drop.
    return max(0, min(machine, unmapped, _container_limit(root) - (resident - from_files)))


@functools.cache
def _container_limit(root: str) -> float:
    """The lowest limit of this process's control group and those above it, in either version."""
    files = []
    for line in os.fsdecode(_read(f"{root}proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            group = PurePosixPath(path.lstrip("/"))
            files += [Path(root, "sys/fs/cgroup", mount, g, name) for g in (group, *group.parents)]
    limits = (_read(file).strip() for file in files)
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _read(path: str | Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""
