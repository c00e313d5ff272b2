"""The memory and cores that this job may use, which a container or a scheduler may limit."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory() -> float:
    """In bytes."""
    limits = _read("", "memory.max") + _read("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def cores() -> int:
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _read("", "cpu.max") + _read("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([own or 1, *(math.ceil(quota / period) for quota, period in quotas)])


@cache
def _read(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for each of Linux's control groups that has a limit there.

    Version 2 has one tree, whose controller is "". A limit on any ancestor binds too.
    """
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        for group in (Path(path), *Path(path).parents):
            files = [_GROUPS / controller / group.relative_to("/") / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                words = " ".join(file.read_text() for file in files).split()
                if all(map(str.isdigit, words)):  # "max" and -1 mean no limit
                    found.append([int(word) for word in words])
    return found
