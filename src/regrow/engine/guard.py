"""Keeps a global ranking from emptying a layer, or cutting the network in two."""

import math

import torch
from torch import Tensor

from regrow.ops import selection
from regrow.views.network import Weights

LEAST_DENSITY = 0.2
"""Of a layer, as a share of the whole network's density."""

_ORDINARY, _BEST_OF_UNIT, _BEST_OF_LAYER, _INELIGIBLE = range(4)


def guarded_lowest(part: Weights, scores: Tensor, count: int, density: float) -> Tensor:
    """[S, count] positions of the lowest `scores` [S, W], which are infinite where a weight may not go.

    Each layer's best weights, up to `LEAST_DENSITY * density` of it, are spared. So is each unit's best incoming
    weight, through which every output stays connected to the inputs. If nothing else is left, the latter go first.
    """
    return selection.lowest_by_tier(scores, _tiers(part, scores, density), count)


def spared(part: Weights, scores: Tensor, density: float) -> Tensor:
    """[S, W]: the weights that `guarded_lowest` takes last."""
    return (_tiers(part, scores, density) > _ORDINARY) & (scores < torch.inf)


def _tiers(part: Weights, scores: Tensor, density: float) -> Tensor:
    tiers = torch.full_like(scores, _ORDINARY, dtype=torch.int8)
    layers = zip(scores.split(list(part.sizes), 1), tiers.split(list(part.sizes), 1), strict=True)
    for (own, tier), shape in zip(layers, part.view.shapes, strict=True):
        eligible = own < torch.inf
        tier.masked_fill_(_best_of_rows(own.unflatten(1, shape)).flatten(1), _BEST_OF_UNIT)
        spare = int(eligible[0].count_nonzero()) - math.ceil(LEAST_DENSITY * density * own.shape[1])
        tier.masked_fill_(~selection.lowest_mask(own, max(0, spare)), _BEST_OF_LAYER)
        tier.masked_fill_(~eligible, _INELIGIBLE)
    return tiers


def _best_of_rows(scores: Tensor) -> Tensor:
    """Of equal ones the last, which would also be the last to go."""
    from_end = scores.nan_to_num(posinf=-torch.inf).flip(2).argmax(dim=2, keepdim=True)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(2, scores.shape[2] - 1 - from_end, True)
