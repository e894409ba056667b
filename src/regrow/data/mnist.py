"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), in torchvision's layout."""

import math
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.data.files import data_folder, fingerprint, provide
from regrow.errors import InputError, SettingWarning, one_of
from regrow.ops.mlp import Examples

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_CHECKSUMS = {
    "MNIST": (0xE9F4D8B3, 0xE0CB4AD2, 0x91373BDF, 0x4AB9EFF9),
    "FashionMNIST": (0xB4F29F28, 0x741A4657, 0x678FE0B1, 0x80142C1F),
}
"""The published files' CRC-32."""


class Digits(NamedTuple):
    """Images [count, 28, 28] and labels [count], as bytes."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load_digits(data_dir: str | None, dataset: str = "MNIST") -> Digits:
    def download(scratch: Path) -> Path:
        import torchvision  # Slow to import, and needed once.

        return Path(getattr(torchvision.datasets, dataset)(scratch, download=True).raw_folder)

    paths = provide(data_folder(data_dir) / one_of("dataset", dataset, _CHECKSUMS) / "raw", _FILES, download)
    digits = Digits(*map(_read_idx, paths, _CHECKSUMS[dataset]))
    for images, labels, path in zip(digits[::2], digits[1::2], paths[1::2], strict=True):
        if len(images) != len(labels) or labels.max() > 9:
            raise InputError(f"{path} does not hold one digit for each image. Delete it to download it again.")
    return digits


def _read_idx(path: Path, checksum: int) -> Tensor:
    """A file of the published size may have been edited on purpose, but not into a kilobyte of zeros."""
    item_shape = (28, 28) if "images" in path.name else ()
    raw, header_size = np.fromfile(path, np.uint8), 8 + 4 * len(item_shape)
    count, spare = divmod(len(raw) - header_size, math.prod(item_shape))
    header = [0x801 + len(item_shape), count, *item_shape]
    edited = count == (60_000 if "train" in path.name else 10_000) and zlib.crc32(raw.data) != checksum
    if count < 1 or spare or raw[:header_size].view(">u4").tolist() != header or (edited and bytes(1024) in bytes(raw)):
        raise InputError(f"{path} is truncated or damaged. Delete it to download it again, or set data_dir.")
    if edited:
        message = f"{path} is not the published file, so its jobs are kept apart. If it is damaged, delete it."
        warnings.warn(message, SettingWarning, stacklevel=1)
    return torch.from_numpy(raw[header_size:]).view(count, *item_shape)


class EvenOdd:
    """14x14 images, standardised by the training set's statistics. The label is 1 for an odd class.

    `shrink` is "resize" (bilinear, as the thesis's experiments ran) or "crop" (as its text says).
    """

    version = 1

    def __init__(self, data_dir: str | None = None, shrink: str = "resize", dataset: str = "MNIST") -> None:
        one_of("shrink", shrink, ("resize", "crop"))
        digits = load_digits(data_dir, dataset)
        train, test = (_shrink(images, shrink).flatten(1) for images in digits[::2])
        mean, deviation = pixel_statistics(train)
        self.train = Examples(train, digits.train_labels % 2.0, 1 / deviation, -mean / deviation)
        self.test = Examples(test, digits.test_labels % 2.0, 1 / deviation, -mean / deviation)
        self.fingerprint = fingerprint(train, digits.train_labels, test, digits.test_labels)


def pixel_statistics(pixels: Tensor) -> tuple[float, float]:
    """Mean and standard deviation of whole numbers, from exact counts so that threads cannot change them."""
    counts = torch.bincount(pixels.flatten()).numpy()
    mean = np.average(np.arange(len(counts)), weights=counts)
    return float(mean), math.sqrt(np.average((np.arange(len(counts)) - mean) ** 2, weights=counts))


def _shrink(images: Tensor, how: str) -> Tensor:
    if how == "crop":
        return images[:, 7:21, 7:21]
    # Halving bilinearly, without antialiasing, averages each 2x2 block. Standardising removes the factor 4.
    rows = images[:, ::2].short() + images[:, 1::2]
    return rows[:, :, ::2] + rows[:, :, 1::2]
