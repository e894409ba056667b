"""Decorators that compile kernels, and call them on torch tensors."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy.typing as npt
import platformdirs
import torch

from regrow.ops.kernels.cache import CheckedCache

Array = npt.NDArray[Any]
prange: Callable[[int], range] = numba.prange

# Numba's cache watches one file a function, and would miss a change in a helper that it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE = platformdirs.user_cache_path("regrow") / "kernels" / hashlib.sha256(_SOURCES).hexdigest()[:16]


def helper(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    """Compiles a function that only kernels call."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that makes no arrays, and so can skip the atomic reference counts on those that it is given."""
    return helper(function, _nrt=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """An `inner` helper that is too small to be worth a call."""
    return helper(function, _nrt=False, forceinline=True)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles a loop over seeds. It takes CPU tensors, writes in place, and uses torch's thread count."""
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    compiled: Any = numba.njit(function, parallel=True, error_model="numpy")
    compiled._cache = CheckedCache(function)
    numba.config.CACHE_DIR = previous

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        _follow_torch(torch.get_num_threads())
        compiled(*(_array(value) if isinstance(value, torch.Tensor) else value for value in arguments))

    return call


@functools.lru_cache(maxsize=1)
def _follow_torch(threads: int) -> None:
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Starting numba's pool resets the OpenMP count that torch shares.


def _array(tensor: torch.Tensor) -> Array:
    if not tensor.is_contiguous():
        raise ValueError("Kernels address memory directly and need contiguous tensors.")
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
