"""The cores and memory that this process may use, which in a container or on a cluster are fewer than the host's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """joblib knows of affinity and a container's quota. SLURM may enforce neither."""
    import joblib

    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(joblib.cpu_count(), int(allotted)) if allotted else joblib.cpu_count()


def memory() -> int:
    """In bytes."""
    import psutil

    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) for unit in ("NODE", "CPU"))
    allotted = 2**20 * (per_node or per_core * int(os.environ.get("SLURM_CPUS_ON_NODE") or cores()))
    return min(limit for limit in (psutil.virtual_memory().total, allotted, *_group_limits()) if limit)


def share_cores() -> None:
    """Makes idle threads give up their cores soon. It must come before torch is imported.

    By default they spin for milliseconds after each kernel, and two jobs on the same cores take 30 times as long.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")  # For the OpenMP of Intel and LLVM.


def _group_limits() -> Iterator[int]:
    """Of this process's control group and those above it, in cgroups v2 and v1."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for level in group, *group.parents:
                with suppress(OSError, ValueError):  # A container sees only its own level, and "max" is no limit.
                    yield int((_GROUPS / controllers / level / file).read_text())
