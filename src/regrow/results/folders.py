"""Naming and writing files in the results folder."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from regrow.errors import InputError


def writable(folder: Path, key: str = "results_dir") -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}). Set {key} to a writable folder.") from error
    return folder


def slug(text: str) -> str:
    """`text` as a harmless part of a file name."""
    return re.sub(r"[^\w=+.-]+", "_", text).strip("._")[:80]


def digest(description: Any) -> str:
    """Numbers are compared by value: 0 and 0.0 are the same setting."""
    numbers_as_floats = json.loads(json.dumps(description), parse_int=lambda text: _number(int(text)))
    return hashlib.sha256(json.dumps(numbers_as_floats, sort_keys=True).encode()).hexdigest()[:12]


def _number(value: int) -> int | float:
    return float(value) if float(value) == value else value
