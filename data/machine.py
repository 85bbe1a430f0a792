"""How much of the machine this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """Those that a scheduler such as Slurm has left it, within a container's CPU quota."""
    found = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(
                int, " ".join((CGROUP / name).read_text() for name in names).split()
            )
            found = min(found, math.ceil(quota / period)) if quota > 0 else found
    return found
