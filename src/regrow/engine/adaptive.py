"""Swaps weights so that the layers' shares of the budget can drift."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regrow.ops import selection
from regrow.views.network import Weights

_FASTEST_LOSS = 4
"""A layer loses at most this many times its share of all that go, so that none is emptied before it has learned."""


def adaptive_swaps(
    part: Weights, utilities: Tensor, balances: Tensor, growth_ranks: Tensor, going: int, coming: int
) -> tuple[Tensor, Tensor]:
    """The positions that go and come. Scores are infinite where a weight is not eligible.

    One ranking of the balances says how many weights each layer loses, and its utilities say which. The layers gain in
    proportion to the weights that they have.
    """
    lost, gained = [], []
    for seed in range(len(utilities)):
        own, own_balances = (each[seed, None].split(list(part.slots), dim=1) for each in (utilities, balances))
        live = [int((each < torch.inf).count_nonzero()) for each in own]
        most = [min(count, math.ceil(_FASTEST_LOSS * going * count / max(1, sum(live)))) for count in live]
        worst = [each.gather(1, selection.lowest(each, count)) for each, count in zip(own_balances, most, strict=True)]
        losses = [int(each.sum()) for each in selection.lowest_mask(torch.cat(worst, dim=1), going).split(most, dim=1)]
        free = [
            (size - count) * changes for size, count, changes in zip(part.sizes, live, part.changeable, strict=True)
        ]
        gains = selection.apportion(coming, [max(1, count) for count in live], free)
        lost.append(_lowest_by_layer(utilities[seed, None], part.slots, losses))
        gained.append(_lowest_by_layer(growth_ranks[seed, None], part.sizes, gains))
    return torch.cat(lost), torch.cat(gained)


def _lowest_by_layer(scores: Tensor, sizes: Sequence[int], counts: Sequence[int]) -> Tensor:
    layers = zip(selection.slices(sizes), counts, strict=True)
    return torch.cat([where.start + selection.lowest(scores[:, where], count) for where, count in layers], dim=1)
