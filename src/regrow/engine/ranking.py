"""Chooses the weights that go, and those that come back, given their scores."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from regrow.criteria import Criterion
from regrow.engine.adaptive import adaptive_swaps
from regrow.engine.guard import guarded_lowest, spared
from regrow.engine.patterns import Pattern
from regrow.errors import InputError, flag, one_of
from regrow.ops import selection
from regrow.views import View
from regrow.views.network import Weights


class Swaps(NamedTuple):
    """`quota(gone, remaining)` weights go as well, and as many of the lowest `scores` [S, D] come back.

    `balances` [S, W] are the remaining weights' utilities less their upkeep.
    """

    quota: Callable[[int, int], int]
    scores: Tensor
    balances: Tensor


def swap_count(share: float, event: int, gone: int, remaining: int) -> int:
    """A share of less than one weight is saved up over the events."""
    return min(gone, selection.share_of(share, remaining) or selection.carried_share(share, remaining, event))


class Tally(NamedTuple):
    """What each layer has lost. `total` and `gone` count only the layers that may change."""

    pruned: list[int]
    total: int
    gone: int

    @classmethod
    def of(cls, part: Weights) -> "Tally":
        pruned, changeable = part.pruned(), part.changeable
        return cls(pruned, sum(compress(part.sizes, changeable)), sum(compress(pruned, changeable)))


class _Span(NamedTuple):
    """Weights that are ranked apart: one `layer`, or all. Of the `size` that may change, `going` more are to go.

    `where` is its part of the view's weights, and `entries` that of the matrices.
    """

    layer: int | None
    where: slice
    entries: slice
    size: int
    gone: int
    going: int


class Ranking:
    """`WeightPruner` describes the arguments. Scores are infinite where a weight is not eligible."""

    def __init__(self, scope: str, pattern: str | None, guard: bool) -> None:
        self.scope = one_of("scope", scope, ("global", "layer", "row", "adaptive"))
        self.pattern = None if pattern is None else Pattern(pattern)
        self.guard = flag("guard", guard)

    @property
    def apart(self) -> bool:
        """Whether a layer's fate does not depend on the others' scores."""
        return self.scope in ("layer", "row") or self.pattern is not None

    def check(self, part: Weights) -> None:
        if part.is_sparse and (self.pattern or self.scope == "row"):
            raise InputError("A sparse task has no rows to rank apart. Use another scope, and no pattern.")
        if self.pattern:
            layers = zip(part.names, part.view.shapes, part.kernel_sizes, strict=True)
            self.pattern.check({name: shape[1] // kernel_size for name, shape, kernel_size in layers})

    def excess(self, part: Weights) -> list[int] | None:
        """With a pattern, how many more weights each layer must lose."""
        if not self.pattern:
            return None
        layers = zip(part.view.split(part.view.mask), part.kernel_sizes, part.changeable, strict=True)
        return [self.pattern.excess(mask, kernel_size) if free else 0 for mask, kernel_size, free in layers]

    def choose(
        self, part: Weights, scores: Tensor, tally: Tally, removed: int, swaps: Swaps | None = None
    ) -> tuple[Tensor, Tensor | None] | None:
        """The positions that go and come, so that `removed` weights are gone. None if no layer may change."""
        if self.pattern:
            layers = zip(part.view.split(scores), part.view.split(part.view.mask), part.kernel_sizes, strict=True)
            scores = torch.cat([self.pattern.among_excess(*layer).flatten(1) for layer in layers], dim=1)
        if swaps and self.scope == "adaptive":
            return self._adaptive(part, scores, tally, max(0, removed - tally.gone), swaps)
        going, coming = [], []
        for layer, where, entries, size, gone, count in self._spans(part, tally, removed):
            swapped = swaps.quota(gone, size - gone - count) if swaps else 0
            if layer is not None and self.scope == "row":
                mask, shape = part.view.mask[:, where], part.view.shapes[layer]
                lost = _level_rows(scores[:, where], ~mask, shape, count + swapped)
                if swaps:
                    left = mask.scatter(1, lost, False)
                    coming.append(where.start + _level_rows(swaps.scores[:, where], left, shape, swapped))
            else:
                if layer is None and part.guarded and self.guard and not self.pattern and count + swapped:
                    lost = guarded_lowest(part, scores, count + swapped, 1 - (gone + count) / size)
                else:
                    lost = selection.lowest(scores[:, where], count + swapped)
                if swaps:
                    coming.append(entries.start + selection.lowest(swaps.scores[:, entries], swapped))
            going.append(where.start + lost)
        return (torch.cat(going, dim=1), torch.cat(coming, dim=1) if coming else None) if going else None

    def _adaptive(self, part: Weights, scores: Tensor, tally: Tally, count: int, swaps: Swaps) -> tuple[Tensor, Tensor]:
        left, balances = tally.total - tally.gone - count, swaps.balances
        if part.guarded and self.guard and tally.total:
            last = spared(part, scores, left / tally.total)
            scores, balances = (each.masked_fill(last, torch.finfo(each.dtype).max) for each in (scores, balances))
        swapped = swaps.quota(tally.gone, left)
        return adaptive_swaps(part, scores, balances, swaps.scores, count + swapped, swapped)

    def _spans(self, part: Weights, tally: Tally, removed: int) -> Iterator[_Span]:
        if self.scope == "global":
            everything = slice(0, sum(part.slots)), slice(0, sum(part.sizes))
            yield _Span(None, *everything, tally.total, tally.gone, max(0, removed - tally.gone))
            return
        layers = enumerate(zip(*map(selection.slices, (part.slots, part.sizes)), part.sizes, tally.pruned, strict=True))
        excess = self.excess(part)
        for layer, (where, entries, size, lost) in compress(layers, part.changeable):
            count = max(0, round(removed * size / tally.total) - lost)
            if excess:  # Earlier zeros may leave a layer with more to lose than its share, or less.
                count = excess[layer] if removed >= tally.gone + sum(excess) else min(count, excess[layer])
            yield _Span(layer, where, entries, size, lost, count)


def scores_at_event(criterion: Criterion, trace: Tensor | None, view: View, count: int) -> Tensor:
    """[S, W], when about `count` weights are to go."""
    utility = criterion.at_event(trace, view, count)  # type: ignore[arg-type]
    if utility.shape != view.mask.shape:
        raise InputError(f"{type(criterion).__name__} must give scores of shape {tuple(view.mask.shape)}.")
    return utility


def _level_rows(scores: Tensor, taken: Tensor, shape: tuple[int, int], count: int) -> Tensor:
    """Takes `count` more of a layer's entries, each the lowest in one of the rows that have had the fewest taken."""
    if count and not (count % shape[0] or taken.any()):  # No row needs sorting.
        columns = selection.lowest(scores.reshape(-1, shape[1]), count // shape[0]).unflatten(0, (-1, shape[0]))
        return columns.add_(shape[1] * torch.arange(shape[0], device=scores.device)[:, None]).flatten(1)
    places = selection.places(scores.unflatten(1, shape), taken.unflatten(1, shape))
    return selection.lowest_by_tier(scores, places.flatten(1), count)
