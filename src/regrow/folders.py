"""Writing into the results folder."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regrow.errors import InputError


def writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Set results_dir to a writable folder."
        ) from error
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then becomes `path` at a stroke. The caller holds the folder's lock."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    partial.replace(path)


def slug(text: str) -> str:
    """`text` as a harmless part of a file name."""
    return re.sub(r"[^\w=+.-]+", "_", text).strip("._")[:80]
