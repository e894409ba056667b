"""Chooses between a primitive's torch definition and its CPU kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_KERNELS = ContextVar("kernels", default=True)


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """With `enabled=False` the CPU runs the torch definitions, as an accelerator does."""
    token = _KERNELS.set(enabled)
    try:
        yield
    finally:
        _KERNELS.reset(token)


def has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu and _KERNELS.get()


def path_name(device: torch.device) -> str:
    """Names the code that computes on `device`. Each path rounds in its own way."""
    return "kernels" if has_kernel(torch.empty(0, device=device)) else device.type


def trace_dtype(device: torch.device) -> torch.dtype:
    """Slow decays need float64, which Apple's GPUs lack."""
    return torch.float32 if device.type == "mps" else torch.float64


def at_once(size: int, device: torch.device) -> int:
    """How many items of `size` numbers to work on together: a CPU wants its cache, and an accelerator few launches."""
    return max(1, (2**22 if device.type == "cpu" else 2**27) // size)
