"""Timing, and the table that benchmarks report into."""

import subprocess
import sys
import time
from typing import NamedTuple


class Row(NamedTuple):
    """A figure, and the least or most that it should be."""

    name: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None
    note: str = ""

    @property
    def met(self):
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )

    def __str__(self):
        bounds = [f"{s} {b:g}" for s, b in ((">=", self.least), ("<=", self.most)) if b is not None]
        target = f"{' '.join(bounds)} {'met' if self.met else 'MISSED'}" if bounds else ""
        return f"{self.name:58s}{self.value:9.4g} {self.unit:7s}{target:20s}{self.note}"


def seconds(job):
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def best_seconds(*jobs, repeats=5):
    """Each job's fastest time, after a run that compiles. Jobs take turns, to share any noise."""
    times = [[seconds(job) for job in jobs] for _ in range(repeats + 1)]
    return [min(column) for column in zip(*times[1:], strict=True)]


def in_new_process(setup, call, times=1, imports="numpy as np, bayesbandit as bb"):
    """The seconds that `call` takes each time, then the process's peak memory in GB (Linux)."""
    script = f"""
import re, time, {imports}
{setup}
for _ in range({times}):
    began = time.perf_counter()
    {call}
    print(time.perf_counter() - began)
# Not getrusage, whose peak is inherited from the parent process.
print(1024e-9 * int(re.search(r"VmHWM:.*?([0-9]+)", open("/proc/self/status").read())[1]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return tuple(map(float, done.stdout.split()[-times - 1 :]))
