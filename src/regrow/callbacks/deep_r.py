"""A baseline for rewiring, in which a weight's own value decides when it goes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regrow.callbacks.trainer import MethodCallback
from regrow.engine import Method
from regrow.engine.schedules import Periodic, too_late
from regrow.errors import InputError, positive
from regrow.ops import random, selection
from regrow.streams.sparse import SparseWeights
from regrow.views import Field, Network, View
from regrow.views.network import Saved
from regrow.views.state import Fields, States


class DeepR(MethodCallback[SparseWeights]):
    """DEEP-R (Bellec et al., 2018), for the sparse tasks. Each connection has a sign, which its weight must keep.

    A weight is pulled towards 0 and shaken by noise. Once it has the wrong sign it goes, and a random absent connection
    of its layer comes at 0, with a random sign. The source does that at each step. Here the pull and the noise of
    `every` steps come at once, so a weight that crosses 0 and returns between two events stays.

    Args:
        every: Steps between events.
        l1: The pull at each step, as a share of the step size.
        temperature: The noise at each step has a variance of 2 * step size * temperature. It is uniform.

    Example:
        >>> task = MultiMnist([0], steps=200, tasks=2, connections=2000)
        >>> fit(task, deep_r := DeepR(every=50))
        >>> int(task.learner.mask.sum()), bool(deep_r.history["added"].sum() > 0)
        (2000, True)
    """

    def __init__(self, every: int, l1: float = 1e-4, temperature: float = 0.0) -> None:
        super().__init__()
        self.schedule = Periodic(every)
        self.l1, self.temperature = positive("l1", l1, zero=True), positive("temperature", temperature, zero=True)

    def choose(self, network: Network, saved: Saved) -> SparseWeights:
        if not isinstance(part := network.weights(self.choice, saved, True), SparseWeights):
            raise InputError("DeepR works on the sparse tasks alone. Use a WeightPruner with growth.")
        self._first_signs = part.learner.weights.sign()
        return part

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        if any(method is not self and isinstance(method.part, SparseWeights) for method in methods):
            raise InputError("DeepR must be alone in moving the weights, whose signs it keeps. Add growth=none.")

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> Mapping[str, Fields]:
        return {"connections": {"signs": Field(self._first_signs.to(view.device), "none")}}

    def observe(self, state: States, view: View) -> None:
        return

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        learner, signs = self.part.learner, self.state["connections"]["signs"]
        span = learner.network.lr * self.schedule.every
        learner.weights.sub_(signs, alpha=span * self.l1)
        if self.temperature:
            keys = random.keys(view.seeds, f"noise at {view.stop}", view.device)
            learner.weights.add_(random.uniform(keys, 0, signs.shape[1], math.sqrt(6 * span * self.temperature)))
        crossed = (learner.weights * signs < 0) & learner.mask
        learner.weights.mul_(learner.mask.logical_xor_(crossed))
        for place, seed in enumerate(view.seeds):
            counts = [int(own.count_nonzero()) for own in crossed[place].split(list(self.part.slots))]
            keys = random.keys([seed], f"new connections at {view.stop}", view.device)
            coming = _absent(keys, learner.positions(place)[0], self.part.sizes, counts)
            slots = learner.add_to(place, coming, learner.weights.new_zeros(len(coming)))
            signs[place, slots] = random.uniform(keys, -len(slots), len(slots))[0].sign()
            for name, count in zip(self.part.names, counts, strict=True) if place == 0 else ():
                self.events.add_weights(view.stop, name, count, count)

    def shortfall(self, steps: int) -> str | None:
        return too_late(self.schedule.first, steps, "Lower `every`")


def _absent(keys: Tensor, taken: Tensor, sizes: Sequence[int], counts: Sequence[int]) -> Tensor:
    """For each layer, its count of random positions that are not `taken`. A clash is drawn again."""
    used = torch.zeros(sum(sizes), dtype=torch.bool, device=taken.device).index_fill_(0, taken, True)
    found, drawn = [taken[:0]], 0
    for entries, size, count in zip(selection.slices(sizes), sizes, counts, strict=True):
        while count:
            draws = entries.start + random.integers(keys, drawn, count, size)[0].unique()
            found.append(draws[~used[draws]])
            used[draws], drawn, count = True, drawn + count, count - len(found[-1])
    return torch.cat(found)
