"""The dropout pruner."""

import torch
from torch import Tensor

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
        if not view.remaining.numel():
            return
        keys, size = random.keys(view.seeds, "dropout", view.device), self._size(view)
        most = at_once(len(keys) * self.k * (size + _ROOM_FOR_A_PASS), view.device)
        for first in range(0, view.steps, most):
            steps = min(most, view.steps - first)
            dropped = random.subsets(keys, (view.start + first) * self.k, steps * self.k, size, view.remaining)
            change = view.output_change(dropped.unflatten(1, (steps, self.k)), first)
            traces.update_chosen(trace, dropped, change.flatten(1), self.decay)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace

    def mass(self, ages: Tensor, view: View) -> Tensor:
        chance = self._size(view) / max(1, view.remaining.shape[1])
        return 1 - (1 - chance * (1 - self.decay)) ** (ages * self.k)

    def _size(self, view: View) -> int:
        return max(1, share_of(self.p, view.remaining.shape[1]))
