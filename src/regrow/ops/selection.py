"""Picks the entries of lowest score. Ties go to the lower index."""

from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from regrow.ops.backend import has_kernel


def lowest(scores: Tensor, count: int) -> Tensor:
    """[S, count] indices of the lowest `scores` [S, W], in no particular order. Scores must not be NaN."""
    if count == 1:  # NumPy's is vectorised.
        return (torch.from_numpy(scores.numpy().argmin(axis=1)) if has_kernel(scores) else scores.argmin(1))[:, None]
    if count == 0:
        return scores.new_empty((len(scores), 0), dtype=torch.long)
    if has_kernel(scores):
        return torch.from_numpy(np.stack([_lowest_of_row(row, count) for row in scores.numpy()]))
    threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    under, tied = scores < threshold, scores == threshold
    return positions(under | (tied & (tied.cumsum(1) <= count - under.sum(1, keepdim=True))))


def _lowest_of_row(scores: npt.NDArray[Any], count: int) -> npt.NDArray[np.intp]:
    threshold = np.partition(scores, count - 1)[count - 1]
    under = np.flatnonzero(scores < threshold)
    return np.concatenate([under, np.flatnonzero(scores == threshold)[: count - len(under)]])


def among(scores: Tensor, eligible: Tensor) -> Tensor:
    """Scores with which every eligible entry, even a diverged one, comes before all others."""
    return scores.nan_to_num().masked_fill_(~eligible, torch.inf)


def lowest_mask(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, lowest(scores, count), True)


def positions(mask: Tensor) -> Tensor:
    """[S, M] indices where `mask` [S, W] is set. Every row must have the same number."""
    if has_kernel(mask):
        return torch.from_numpy(np.stack([np.flatnonzero(row) for row in mask.numpy()]))
    return mask.nonzero()[:, 1].view(len(mask), -1)


def share_of(share: float, total: int) -> int:
    """floor(share * total) for the decimal that was typed: in floats, 0.29 * 100 is under 29."""
    return int(Fraction(str(share)) * total)
