"""The three data sets of the BCAP experiments, each with a fixed validation split."""

import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from regrow.data.files import data_folder, provide
from regrow.data.mnist import load_digits, pixel_statistics
from regrow.errors import InputError, fraction, whole
from regrow.ops import random

Split = tuple[Tensor, Tensor]

_THYROID_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/thyroid-disease/"
_THYROID_ROWS = {"ann-train.data": 3772, "ann-test.data": 3428}


@dataclass
class Batches:
    """Slices tensors in memory, many times faster than a DataLoader collates them."""

    split: Split
    size: int
    shuffle: bool = False

    def __len__(self) -> int:
        return -(-len(self.split[1]) // self.size)

    def __iter__(self) -> Iterator[Split]:
        inputs, labels = self.split
        for rows in (torch.randperm if self.shuffle else torch.arange)(len(labels)).split(self.size):
            yield inputs.index_select(0, rows), labels.index_select(0, rows)


class InMemory(LightningDataModule):
    version = 1

    def __init__(self, train: Split, test: Split, batch_size: int, validation: float, standardise: bool) -> None:
        super().__init__()
        self.batch_size = whole("batch_size", batch_size)
        splits = [*_hold_out(train, fraction("validation", validation), "validation"), test]
        if standardise:
            deviation, mean = torch.std_mean(splits[0][0], dim=0)
            splits = [((inputs - mean) / deviation.where(deviation > 0, 1), labels) for inputs, labels in splits]
        self.train, self.validation, self.test = ((inputs.float(), labels.long()) for inputs, labels in splits)

    def train_dataloader(self) -> Batches:
        return Batches(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> Batches:
        return Batches(self.validation, 4096)

    def test_dataloader(self) -> Batches:
        return Batches(self.test, 4096)


class Mnist(InMemory):
    """Standardised by the mean and deviation of all training pixels, without augmentation."""

    def __init__(
        self, data_dir: str | None = None, batch_size: int = 256, validation: float = 0.08, dataset: str = "MNIST"
    ) -> None:
        digits = load_digits(data_dir, dataset)
        mean, deviation = pixel_statistics(digits.train_images)
        train, test = (((images - mean) / deviation, labels) for images, labels in (digits[:2], digits[2:]))
        super().__init__(train, test, batch_size, validation, standardise=False)


class Thyroid(InMemory):
    """The "ann" split of the UCI Thyroid Disease data (Garavan Institute)."""

    def __init__(self, data_dir: str | None = None, batch_size: int = 4096, validation: float = 0.2) -> None:
        def download(scratch: Path) -> Path:
            for name in _THYROID_ROWS:
                urllib.request.urlretrieve(_THYROID_URL + name, scratch / name)
            return scratch

        train, test = map(_read_thyroid, provide(data_folder(data_dir) / "thyroid", list(_THYROID_ROWS), download))
        super().__init__(train, test, batch_size, validation, standardise=True)


class Iris(InMemory):
    """Fisher's 150 flowers, from scikit-learn. A third are the test set."""

    def __init__(self, batch_size: int = 128, validation: float = 0.25) -> None:
        from sklearn.datasets import load_iris  # Slow to import.

        inputs, labels = map(torch.from_numpy, load_iris(return_X_y=True))
        super().__init__(*_hold_out((inputs, labels), 1 / 3, "test"), batch_size, validation, standardise=True)


def _hold_out(split: Split, share: float, purpose: str) -> tuple[Split, Split]:
    """The rest, and the same share of each class. No seed changes it."""
    inputs, labels = split
    order, held = (
        random.permutation(random.keys([0], purpose), len(labels))[0],
        torch.zeros(len(labels), dtype=torch.bool),
    )
    for label in labels.unique():
        members = order[labels[order] == label]
        held[members[: round(share * len(members))]] = True
    if held.all() or not held.any():
        raise InputError(f"{purpose}={share} leaves one side of the split empty. Use a share nearer 0.2.")
    return (inputs[~held], labels[~held]), (inputs[held], labels[held])


def _read_thyroid(path: Path) -> Split:
    advice = f"It should have {_THYROID_ROWS[path.name]} rows of 22 numbers and spaces. Delete it to download it again."
    try:
        table = np.loadtxt(path, encoding="utf-8-sig", ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {str(error).split(';')[0].rstrip('.')}. {advice}") from error
    if table.shape != (_THYROID_ROWS[path.name], 22):
        raise InputError(f"{path} has {len(table)} rows of {table.shape[1]} numbers. {advice}")
    if len(wrong := np.flatnonzero(~(np.isin(table[:, -1], (1, 2, 3)) & np.isfinite(table).all(axis=1)))):
        raise InputError(f"Row {wrong[0] + 1} of {path} has a missing value, or a class other than 1 to 3. {advice}")
    return torch.from_numpy(table[:, :-1]), torch.from_numpy(table[:, -1]) - 1
