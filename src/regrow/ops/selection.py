"""Picks the entries of lowest score. Ties go to the lower index."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from regrow.ops.backend import has_kernel

_SHORT_ROW, _LONG_ROW, _SAMPLED = 128, 2**16, 61


def lowest(scores: Tensor, count: int) -> Tensor:
    """[S, count] indices of the lowest `scores` [S, W], in no particular order. Scores must not be NaN."""
    if count == 1:  # NumPy's is vectorised.
        return (torch.from_numpy(scores.numpy().argmin(axis=1)) if has_kernel(scores) else scores.argmin(1))[:, None]
    if count == 0:
        return scores.new_empty((len(scores), 0), dtype=torch.long)
    if has_kernel(scores):
        found = np.empty((len(scores), count), np.intp)
        for row, own in zip(scores.numpy(), found, strict=True):
            _lowest_of_row(row, own)
        return torch.from_numpy(found)
    threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    under, tied = scores < threshold, scores == threshold
    return positions(under | (tied & (tied.cumsum(1) <= count - under.sum(1, keepdim=True))))


def _lowest_of_row(scores: npt.NDArray[Any], found: npt.NDArray[np.intp]) -> None:
    if len(scores) >= _LONG_ROW and 16 * len(found) < len(scores):  # A sample shows where nearly all the others are.
        sample = scores[::_SAMPLED]
        place = 2 * len(found) // _SAMPLED + 16
        (near,) = (scores <= np.partition(sample, place)[place]).nonzero()
        if len(found) <= len(near) < len(scores) // 2:
            _lowest_of_row(scores[near], found)
            found[:] = near[found]
            return
    threshold = np.partition(scores, len(found) - 1)[len(found) - 1]
    (under,), (tied,) = (scores < threshold).nonzero(), (scores == threshold).nonzero()
    found[: len(under)], found[len(under) :] = under, tied[: len(found) - len(under)]


def among(scores: Tensor, eligible: Tensor) -> Tensor:
    """Scores with which every eligible entry, even a diverged one, comes before all others."""
    return scores.nan_to_num().masked_fill_(~eligible, torch.inf)


def lowest_mask(scores: Tensor, count: int) -> Tensor:
    if has_kernel(scores) and scores.shape[1] <= _SHORT_ROW:  # One sort of all rows is quicker than a call for each.
        mask = np.zeros(scores.shape, bool)
        mask[np.arange(len(mask))[:, None], scores.numpy().argsort(kind="stable")[:, :count]] = True
        return torch.from_numpy(mask)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, lowest(scores, count), True)


def lowest_by_tier(scores: Tensor, tiers: Tensor, count: int) -> Tensor:
    """As `lowest`, but the whole numbers `tiers` [S, W] decide first, and the scores only within a tier."""
    if count == 0:
        return lowest(scores, 0)
    last = tiers.gather(1, lowest(tiers, count)).amax(dim=1, keepdim=True)
    return lowest(among(scores, tiers <= last).masked_fill_(tiers < last, -torch.inf), count)


def places(scores: Tensor, taken: Tensor) -> Tensor:
    """Each entry's place in the order of its row, the last axis, counted on from the entries already `taken` there.

    An infinite score gets the row's length, which is past all places.
    """
    length = scores.shape[-1]
    counted = taken.sum(dim=-1, keepdim=True, dtype=torch.int32) + torch.arange(length, device=scores.device).int()
    found = torch.empty_like(counted).scatter_(-1, scores.argsort(dim=-1, stable=True), counted)
    return found.masked_fill_(scores == torch.inf, length)


def positions(mask: Tensor) -> Tensor:
    """[S, M] indices where `mask` [S, W] is set. Every row must have the same number."""
    if has_kernel(mask):
        return torch.from_numpy(np.stack([np.flatnonzero(row) for row in mask.numpy()]))
    return mask.nonzero()[:, 1].view(len(mask), -1)


def share_of(share: float, total: int) -> int:
    """floor(share * total) for the decimal that was typed: in floats, 0.29 * 100 is under 29."""
    numerator, denominator = Decimal(str(share)).as_integer_ratio()
    return numerator * total // denominator


def carried_share(share: float, total: int, event: int) -> int:
    """As `share_of` at the event of this number, from 1, where each event passes its fraction on to the next."""
    return share_of(share, event * total) - share_of(share, (event - 1) * total)


def slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate([0, *sizes]))]


def apportion(total: int, weights: Sequence[int], most: Sequence[int]) -> list[int]:
    """Whole shares of `total`, in proportion to `weights` but none above its entry of `most`."""
    shares, left = [0] * len(weights), sum(weights)
    for place in sorted(
        range(len(weights)), key=lambda place: Fraction(most[place], weights[place] or 1) if weights[place] else -1
    ):
        shares[place] = min(most[place], round(Fraction(total * weights[place], left or 1)))
        total, left = total - shares[place], left - weights[place]
    return shares


def median(values: Tensor) -> Tensor:
    """The lower one, along the last axis."""
    middle = (values.shape[-1] - 1) // 2
    if has_kernel(values):
        return torch.from_numpy(np.partition(values.numpy(), middle)[..., middle].copy())
    return values.sort().values[..., middle]  # On CUDA, `median` has no deterministic form.
