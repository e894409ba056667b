"""Standard normal noise for every weight at every step, at the price of one draw a row.

Each row is a run of a circular table, from a random place. The table has a flat spectrum and random phases. So its
values are normal with mean 0 and variance 1, and any two entries of the noise are exactly uncorrelated.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from regrow.ops import random

_SHORTEST = 2**13


def period(width: int) -> int:
    """Of the table for rows of `width` entries."""
    return max(_SHORTEST, 2 ** (2 * width).bit_length())


@lru_cache(maxsize=8)
def table(seeds: tuple[int, ...], length: int, device: torch.device) -> Tensor:
    """[S, 2 * length]: two periods, so that a run may start anywhere in the first."""
    phases = random.uniform(random.keys(seeds, "phases of the noise"), 0, length // 2 + 1, math.pi).double().numpy()
    spectrum = np.exp(1j * phases)
    spectrum[:, 0], spectrum[:, -1] = 0, 1
    values = np.fft.irfft(spectrum, norm="ortho") * math.sqrt(length / (length - 1))
    return torch.from_numpy(np.tile(values, 2)).float().to(device)


@lru_cache(maxsize=1024)  # A graph cannot copy them to the device.
def keys(seeds: tuple[int, ...], layer: int, device: torch.device | str = "cpu") -> Tensor:
    return random.keys(seeds, f"noise of layer {layer}", device)


def normal_like(weights: Tensor, seeds: tuple[int, ...], layer: int, step: int | Tensor) -> Tensor:
    """For `weights` [S, outputs, inputs]. An input's weights are one row."""
    (_, width, rows), device = weights.shape, weights.device
    starts = random.integers(keys(seeds, layer, device), step * rows, rows, period(width))
    runs = table(seeds, period(width), device).unfold(1, width, 1)
    return runs[torch.arange(len(seeds), device=device)[:, None], starts].mT
