"""The dropout pruner."""

from collections.abc import Iterator

import torch
from torch import Tensor

from regrow.criteria.anchored import Anchored
from regrow.criteria.base import Criterion
from regrow.errors import fraction, whole
from regrow.ops import random, traces
from regrow.ops.backend import at_once
from regrow.ops.selection import share_of
from regrow.views import Needs, View

_ROOM_FOR_A_PASS = 8
"""Its activations take about as much memory as this many draws."""


class Dropout(Criterion):
    """Shah 2023, Alg. 2. `k` times a step, drop max(1, floor(p * remaining)) weights, drawn across all layers.

    With z = |f - f'|, the dropped weights alone take `u <- decay * u + (1 - decay) * z`, where f are the
    network's outputs and f' those without the dropped weights.

    Args:
        p: The share of the remaining weights that a pass drops.
        decay: Of the trace, for each time that a weight is dropped.
        k: Extra forward passes a step.

    Example:
        >>> train(model, WeightPruner(Dropout(p=0.1), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    needs = Needs.REPLAY

    def __init__(self, p: float = 0.01, decay: float = 0.999, k: int = 1) -> None:
        self.p, self.decay, self.k = fraction("p", p), fraction("decay", decay), whole("k", k)

    def initial(self, view: View) -> Tensor:
        return torch.zeros_like(view.mask, dtype=view.trace_dtype(self.decay))

    def observe(self, trace: Tensor, view: View) -> None:
        for dropped, changes in self.passes(view):
            traces.update_chosen(trace, dropped, changes, self.decay)

    def passes(self, view: View) -> Iterator[tuple[Tensor, Tensor]]:
        """The window's passes, some at a time: the positions [S, passes, m] that each drops, and its z [S, passes]."""
        if not view.remaining.numel():
            return
        keys, size = random.keys(view.seeds, "dropout", view.device), self.size(view)
        most = at_once(len(keys) * self.k * (size + _ROOM_FOR_A_PASS), view.device)
        for first in range(0, view.steps, most):
            steps = min(most, view.steps - first)
            dropped = random.subsets(keys, (view.start + first) * self.k, steps * self.k, size, view.remaining)
            change = view.output_change(dropped.unflatten(1, (steps, self.k)), first)
            yield dropped, change.flatten(1)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace

    def mass(self, ages: Tensor, view: View) -> Tensor:
        chance = self.size(view) / max(1, view.remaining.shape[1])
        return 1 - (1 - chance * (1 - self.decay)) ** (ages * self.k)

    def size(self, view: View) -> int:
        """The m weights that a pass drops."""
        return max(1, share_of(self.p, view.remaining.shape[1]))

    def anchored(self) -> Criterion:
        return AnchoredDropout(self)


class AnchoredDropout(Anchored):
    """Its trace [2, S, W] has that of z and that of 1, whose ratio is a weight's mean z however often it was drawn.

    A weight causes about 1 / m of a pass's z, so its relative size is 1 + m * (its mean z / the mean z of all - 1).
    After n draws the noise in that is about m / sqrt(n), so it counts n / (n + m^2), and the relative |w| the rest.
    """

    criterion: Dropout

    def initial(self, view: View) -> Tensor:
        return torch.stack([self.criterion.initial(view)] * 2)

    def observe(self, trace: Tensor, view: View) -> None:
        for dropped, changes in self.criterion.passes(view):
            traces.update_chosen(trace[0], dropped, changes, self.criterion.decay)
            traces.update_chosen(trace[1], dropped, torch.ones_like(changes), self.criterion.decay)

    def sizes(self, trace: Tensor, view: View) -> Tensor:
        (changes, masses), size, magnitudes = trace * view.mask, self.criterion.size(view), view.weights.abs()
        overall = changes.sum(dim=1, keepdim=True) / masses.sum(dim=1, keepdim=True)
        measured = 1 + size * (changes / masses / overall - 1).nan_to_num_(0)
        prior = magnitudes * (view.remaining.shape[1] / magnitudes.sum(dim=1, keepdim=True))
        draws = masses / (1 - self.criterion.decay)
        return prior.to(trace.dtype).lerp_(measured.clamp_(min=0), draws / (draws + size**2))

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return torch.ones_like(ages)
