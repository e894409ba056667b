"""The time and memory of one call. Linux only."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path


def cost_of(call: Callable[[], object]) -> tuple[float, float]:
    """Seconds of processor time, and the whole process's peak memory meanwhile, in GB."""
    ctypes.CDLL(None).malloc_trim(0)  # What loading has freed would otherwise hide the call's own memory.
    Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
    began = time.process_time()
    call()
    seconds = time.process_time() - began
    return seconds, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
