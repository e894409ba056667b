"""Removal of features that duplicate others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from regrow.callbacks.trainer import MethodCallback
from regrow.engine import Method
from regrow.errors import InputError, checked, flag, fraction, whole
from regrow.estimators import Estimator
from regrow.ops import random
from regrow.ops.selection import carried_share, lowest_mask
from regrow.views import Needs, Network, Part, Units, View
from regrow.views.network import Saved
from regrow.views.state import Fields, States

_STATISTICS = ("mass", "mean", "variance")


class Decorrelator(MethodCallback[Part]):
    """At each event of a `GenerateAndTest`, picks up to max(1, share * d) of its d units (Shah 2023, Alg. 3).

    It visits the correlated pairs in shuffled order, takes the member of lower utility and spares the other.
    A fraction carries over to the next event, so 2.5 means 2 and 3 in turn.

    Args:
        estimator: Tracks the correlations of the units' normalised activations.
        share: Of each layer's units, the most that it picks at an event.
        extra: Whether its picks come on top of the event's share, as in the thesis's text. By default they count
            towards it, as in the thesis's experiments.
        stop: The last step at which it acts.
        seed: Of its random draws. By default, torch's initial seed.

    Example:
        >>> replacer = GenerateAndTest(Activation(decay=0.9), every=10, share=0.25)
        >>> train(model, replacer, Decorrelator(AllPairs(decay=0.9)))["regrow/replaced"]
        8
    """

    version = 2
    announces = False

    def __init__(
        self,
        estimator: Estimator,
        share: float = 0.05,
        extra: bool = False,
        stop: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed=seed)
        self.estimator = checked("estimator", estimator, Estimator, "ideal or random")
        self.share, self.extra = fraction("share", share), flag("extra", extra)
        self.stop = None if stop is None else whole("stop", stop, least=0)
        self._first_event = 0

    def serve(self, replacer: Method, first_event: int) -> None:
        """It works on the layers of the `GenerateAndTest`, which calls this."""
        self.choice, self._first_event = replace(replacer.choice, seed=self.choice.seed), first_event

    def meet(self, methods: Sequence[Method]) -> None:
        if not any(method.replaces for method in methods):
            raise InputError(
                "A Decorrelator needs one GenerateAndTest to replace what it removes. "
                "Use a pruner such as activation, or estimator=none."
            )

    def choose(self, network: Network, saved: Saved) -> Part:
        return network.units(self.choice, saved)

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        for units in self.part.units:
            self.estimator.check(units)

    def needs(self, step: int) -> Needs:
        return Needs.INPUTS if self.active(step) else Needs.NOTHING

    def shortfall(self, steps: int) -> str | None:
        if self.active(self._first_event):
            return None
        return f"never acts: it stops at step {self.stop:,}, before the first event at {self._first_event:,}."

    def active(self, step: int) -> bool:
        return self.stop is None or step <= self.stop

    def next_event(self, step: int) -> int | None:
        return self.estimator.next_event(step) if self.active(step + 1) else None

    def initial(self, view: View) -> Mapping[str, Fields]:
        return {
            units.name: self.estimator.initial(units, view.device) | units.zeros(view.device, *_STATISTICS)
            for units in self.part.units
        }

    def begin(self, view: View) -> None:
        for units in self.part.units if view.start and self.active(view.start + 1) else ():
            self.estimator.refresh(self.state[units.name], units, view.start)

    def observe(self, state: States, view: View) -> None:
        for units in self.part.units if self.active(view.stop) else ():
            own = state[units.name]
            self.estimator.observe(own, units.normalised(own, self.estimator.decay), view.steps)

    def offer(
        self, units: Units, scores: Tensor, mature: Tensor, count: int, step: int, event: int
    ) -> tuple[Tensor, int]:
        """The mask [S, d] of the units that may go when `count` are due, and the most that any seed offers."""
        quota = max(1, carried_share(self.share, units.count, event))
        least_useful = lowest_mask(scores, count if self.extra else max(0, count - quota)) & mature
        picks = quota if self.extra else min(quota, count)
        removed, spared = self._pick(units, scores, mature & ~least_useful, picks, step)
        if self.extra:
            return least_useful | removed, count + quota
        scores = scores.masked_fill(spared, torch.finfo(scores.dtype).max)
        return lowest_mask(scores.masked_fill(least_useful | removed, -torch.inf), count) & mature, count

    def _pick(self, units: Units, utility: Tensor, eligible: Tensor, quota: int, step: int) -> tuple[Tensor, Tensor]:
        """Masks [S, d] of the units to remove, all of them `eligible`, and of their spared partners."""
        pairs, free = self.estimator.correlated(self.state[units.name]).cpu().numpy(), eligible.cpu().numpy()
        seeds, first, second = pairs[free[pairs[:, 0], pairs[:, 1]] & free[pairs[:, 0], pairs[:, 2]]].T
        keys = random.keys(units.seeds, f"order of the pairs of {units.draw_name} at {step}").numpy()
        order = np.lexsort((random.at(keys[seeds], first * units.count + second), seeds))
        scores, (removed, spared) = utility.cpu().numpy(), np.zeros((2, *free.shape), bool)
        visits = np.where(scores[seeds, first] <= scores[seeds, second], (first, second), (second, first)).T[order]
        bounds = pairwise(np.searchsorted(seeds[order], np.arange(len(keys) + 1)))
        for (start, stop), gone, safe in zip(bounds, removed, spared, strict=True):
            left = quota
            for lower, higher in visits[start:stop]:
                if not left:
                    break
                if not (gone[lower] or gone[higher] or safe[lower]):
                    gone[lower], safe[higher], left = True, True, left - 1
        return torch.from_numpy(removed).to(utility.device), torch.from_numpy(spared).to(utility.device)

    def forget(self, units: Units, chosen: Tensor) -> None:
        self.estimator.forget(self.state[units.name], chosen)
        for name in _STATISTICS:
            self.state[units.name][name].masked_fill_(chosen, 0)
