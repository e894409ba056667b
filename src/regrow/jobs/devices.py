"""Gives the jobs that share a machine different GPUs."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from regrow.results.folders import writable

_SEATS = ContextVar[Path | None]("seats", default=None)


@contextmanager
def sharing_gpus(seats: Path) -> Iterator[None]:
    """The processes that name the same folder take the visible GPUs in turn."""
    token = _SEATS.set(seats)
    try:
        yield
    finally:
        _SEATS.reset(token)


def placed(settings: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's arguments, with this process's GPU where they ask for any one. Lightning would take the first."""
    import torch

    any_gpu = settings.get("accelerator", "auto") in ("auto", "gpu", "cuda") and settings.get("devices") == 1
    if (seats := _SEATS.get()) and any_gpu and (count := torch.cuda.device_count()) > 1:
        return settings | {"devices": [_seat(seats)[0] % count]}
    return settings


@lru_cache(maxsize=1)
def _seat(seats: Path) -> tuple[int, BaseFileLock]:
    """The lowest number that no other process holds. The cache keeps its lock, so a worker stays on one GPU."""
    for number in itertools.count():
        with suppress(Timeout):
            (lock := FileLock(writable(seats) / f"{number}.lock")).acquire(blocking=False)
            break
    return number, lock
