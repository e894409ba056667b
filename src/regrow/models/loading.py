"""Loads a model whose layers have shrunk."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.files import reading
from regrow.models.perceptron import perceptron
from regrow.models.pretrained import load_folder, restate_widths
from regrow.models.surgery import resize_like


def load(path: str | Path, model: nn.Module | None = None) -> nn.Module:
    """Loads stored weights into `model`, at whatever widths they have, and returns it in evaluation mode.

    Args:
        path: A Lightning checkpoint, a saved state dict, or a folder that `save_pretrained` wrote.
        model: The same architecture at any widths, which is resized in place. A folder takes none. A checkpoint of
            one of the `bcap_*` tasks needs none, and gives the task's network.

    Example:
        >>> _ = merge_units(model, loader, LeastSquares(widths=[9]))
        >>> torch.save(model.state_dict(), "merged.pt")
        >>> load("merged.pt", nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)))[0]
        Linear(in_features=8, out_features=9, bias=True)
    """
    if (path := Path(path).expanduser()).is_dir():
        if model is not None:
            raise InputError(f"{path} is a folder, whose config says which model to build. Leave `model` out.")
        return load_folder(path)
    with path.open("rb") as file:
        if file.read(1) != pickle.PROTO:  # Torch's first format is a plain pickle, with no checksum.
            verify_archive(path, "Restore it, or save the model again.")
    stored = torch.load(path, map_location="cpu", weights_only=True)
    state = stored.get("state_dict", stored)
    if model is None:
        if "perceptron" not in stored:
            raise InputError(f"{path} does not describe its network. Pass one of any width: load(path, MyModel()).")
        return load_resized(perceptron(**stored["perceptron"]), state, "network.")
    return load_resized(model, state)


def load_resized(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> nn.Module:
    """Loads the entries of `state` that begin with `prefix`."""
    if prefix:
        state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    resize_like(model, state)
    model.load_state_dict(state)
    restate_widths(model)
    return model.eval()


def verify_archive(path: Path, advice: str) -> None:
    """`torch.save` writes a zip archive with checksums, which `torch.load` ignores."""
    with reading(path, advice) as file, zipfile.ZipFile(file) as archive:
        reader = torch._C.PyTorchFileReader(str(path))  # It has to agree on where each member is.
        for member in archive.infolist():
            archive.open(member).close()  # Checks its name against the directory's.
            content = reader.get_record(member.filename.partition("/")[2])
            if member.CRC not in (0, zlib.crc32(content)):  # It is 0 if torch was told to skip them.
                raise zipfile.BadZipFile(member.filename)
