"""The checkpoints and networks that jobs store."""

import io
from pathlib import Path
from typing import Any

import torch

from regrow import files
from regrow.errors import Damaged
from regrow.models.loading import verify_archive

ADVICE = "Delete that job's metrics.parquet, and run the job again."


def save(path: Path, content: dict[str, Any]) -> None:
    """Through memory, since torch's own writer reports a full disk as an internal error."""
    torch.save(content, buffer := io.BytesIO())
    files.write(path, buffer.getbuffer())


def read(path: Path, weights_only: bool = True) -> dict[str, Any]:
    verify_archive(path, ADVICE)
    return read_verified(path, weights_only)


def read_verified(path: Path, weights_only: bool = True) -> dict[str, Any]:
    """For a file that was just found `usable`."""
    return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)


def usable(path: Path) -> bool:
    """Whether it is there and whole. A damaged one is set aside, for the caller to make again."""
    try:
        if exists := path.exists():
            verify_archive(path, ADVICE)
    except Damaged as damage:
        files.set_aside(damage)
        return False
    return exists
