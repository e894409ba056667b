"""Writes files whole or not at all, and notices damage in those that are read."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from regrow.errors import Damaged, InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then becomes `path` at a stroke. If that fails, `path` stays as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())  # A network file system may report a full disk only now.
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror or error}). What was stored is whole. "
            "Make room or allow it, and the same command carries on."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, content: str | bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def reading(path: Path, advice: str) -> Iterator[BinaryIO]:
    """Whatever fails in here means that the file is damaged, since parsers raise all kinds of error on such bytes."""
    try:
        file = path.open("rb")
    except FileNotFoundError as error:
        raise Damaged(path, advice, "missing") from error
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from error
    with file:
        try:
            yield file
        except MemoryError:
            raise
        except Exception as error:
            raise Damaged(path, advice) from error


def set_aside(damage: Damaged) -> None:
    """For a file that is about to be made again."""
    print(f"{damage.path} is {damage.state}, so it is made again.", file=sys.stderr)
    back_up(damage.path)


def back_up(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.replace(path.with_name(f"{path.name}.bak"))
