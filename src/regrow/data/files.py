"""Where data sets live, and how they are fetched."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock
from torch import Tensor

from regrow.errors import InputError


def data_folder(data_dir: str | None) -> Path:
    chosen = data_dir or os.environ.get("REGROW_DATA_DIR")
    return Path(str(chosen)).expanduser() if chosen else platformdirs.user_cache_path("regrow") / "data"


def provide(folder: Path, names: Sequence[str], download: Callable[[Path], Path]) -> list[Path]:
    """The files `names` in `folder`. If any is missing, `download(scratch)` makes a folder that has them."""
    paths = [folder / name for name in names]
    if all(path.is_file() for path in paths):
        return paths
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if missing := [path for path in paths if not path.is_file()]:
                fetched = download(Path(scratch))
                for path in missing:
                    (fetched / path.name).replace(path)
    except (OSError, RuntimeError) as error:
        absent = next(path for path in paths if not os.path.isfile(path))  # noqa: PTH113 (Path.is_file can raise)
        raise InputError(
            f"{absent} is missing and could not be downloaded ({str(error).splitlines()[0].rstrip(':')}). "
            "Set data_dir to a folder that holds the data, or to a writable one on a machine that is online."
        ) from error
    return paths


def fingerprint(*tensors: Tensor) -> str:
    """Names the data, so that results from other data are never mistaken for these."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]
