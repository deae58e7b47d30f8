"""Measuring time and memory."""

import resource
import subprocess
import sys
import time
from pathlib import Path


def time_call(function, *arguments):
    """Return the duration of `function(*arguments)` in seconds, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_interleaved(*calls, repeat_count=4):
    """Return the minimum duration of each of `calls`. They are interleaved, since the machine's speed drifts."""
    return list(map(min, zip(*([time_call(call)[0] for call in calls] for _ in range(repeat_count)), strict=True)))


def run_python(*arguments):
    """Run Python with `arguments` in a new process, and return its standard output."""
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def get_peak_megabytes():
    """Return this process's peak memory. On Linux, `ru_maxrss` would start from the parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
