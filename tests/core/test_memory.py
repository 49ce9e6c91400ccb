"""The memory guard knows what is free, and every limit on it."""

import mmap
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxvr import hardware, host_memory


@pytest.mark.parametrize(
    ("group", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 10**8}, 10**8 - 200 * mmap.PAGESIZE),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": 10**8}, 10**8 - 200 * mmap.PAGESIZE),
        ("0::/", {"memory.max": "max"}, 500_000 * 1024),
    ],
)
def test_a_container_or_the_free_memory_limits(tmp_path, group, limits, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()} | {
        "proc/self/cgroup": group,
        "proc/self/statm": "1000 300 100 0 0 0 0",
        "proc/meminfo": "MemTotal: 900000 kB\nMemAvailable: 500000 kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.available(f"{tmp_path}/") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce the limit")
def test_a_limit_on_addresses():
    code = """
import resource, jax, numpy as np, jaxvr
jax.devices()
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 10**9,) * 2)
jaxvr.least_squares(np.broadcast_to(np.float32(1), (500, 10**6)), np.ones(500))
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MemoryError: A float32 copy of X needs 2.0 GB" in run.stderr


@pytest.mark.parametrize(("limit", "expected"), [(100, 70), (0, 12345)])
def test_a_device_reports_what_is_free(monkeypatch, limit, expected):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit, "bytes_in_use": 30})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(host_memory, "available", lambda: 12345)
    assert hardware.device_memory() == expected
