"""Removal of features that duplicate others."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from regrow.callbacks.method import Method, States, checked, others
from regrow.errors import InputError, flag, fraction, whole
from regrow.estimators import Estimator
from regrow.models.layers import Weight
from regrow.ops import random
from regrow.ops.selection import share_of
from regrow.views import Units, View

_STATISTICS = ("mass", "mean", "variance")


class Decorrelator(Method):
    """Shah 2023, Alg. 3. At each event of a `GenerateAndTest`, picks up to max(1, floor(share * d)) units.

    It visits the correlated pairs in shuffled order, takes the member of lower utility and spares the other.
    Its picks count towards the event's share, as in the thesis's experiments, or come on top with
    `extra=True`, as in its text. It is off after step `stop`. It works on the layers of the `GenerateAndTest`.
    """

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

    def watched(self, model: LightningModule) -> list[Weight]:
        return self._replacer(model.trainer).watched(model)

    def connect(self, trainer: Trainer) -> None:
        self._replacer(trainer).provide_units(self, trainer)
        for units in self.host.units:
            self.estimator.check(units)

    @staticmethod
    def _replacer(trainer: Trainer) -> Any:
        replacers = [method for method in others(trainer, Method) if hasattr(method, "provide_units")]
        if len(replacers) != 1:
            raise InputError(
                "A Decorrelator needs one GenerateAndTest to replace what it removes. "
                "Use a pruner such as activation, or estimator=none."
            )
        return replacers[0]

    def active(self, step: int) -> bool:
        return self.stop is None or step <= self.stop

    def next_event(self, step: int) -> int | None:
        return self.estimator.next_event(step) if self.active(step + 1) else None

    def quota(self, units: Units) -> int:
        return max(1, share_of(self.share, units.count))

    def initial(self, view: View) -> States:
        return {
            units.name: self.estimator.initial(units, view.device) | units.zeros(view.device, *_STATISTICS)
            for units in self.host.units
        }

    def begin(self, step: int) -> None:
        for units in self.host.units if step and self.active(step + 1) else ():
            self.estimator.refresh(self.state[units.name], units, step)

    def observe(self, state: States, view: View) -> None:
        for units in self.host.units if self.active(view.stop) else ():
            own = state[units.name]
            self.estimator.observe(own, units.normalised(own, self.estimator.decay), view.steps)

    def choose(self, units: Units, utility: Tensor, eligible: Tensor, quota: int, step: int) -> tuple[Tensor, Tensor]:
        """Masks [S, d] of the units to remove, all of them `eligible`, and of their spared partners."""
        seeds, first, second = self.estimator.correlated(self.state[units.name]).unbind(1)
        in_order = utility[seeds, first] <= utility[seeds, second]
        pairs = torch.stack([first.where(in_order, second), second.where(in_order, first)], dim=1)
        open_pairs = eligible[seeds, first] & eligible[seeds, second]
        keys = random.keys(units.seeds, f"order of the pairs of {units.name} at {step}", utility.device)
        order = random.at(keys[seeds], first * units.count + second).argsort()
        order = order[open_pairs[order]]
        order = order[seeds[order].argsort(stable=True)]
        counts = seeds[order].bincount(minlength=len(keys)).tolist()
        removed, spared = (torch.zeros(eligible.shape, dtype=torch.bool) for _ in range(2))
        for visits, gone, safe in zip(pairs[order].cpu().split(counts), removed.numpy(), spared.numpy(), strict=True):
            left = quota
            for lower, higher in visits.numpy():
                if not left:
                    break
                if not (gone[lower] or gone[higher] or safe[lower]):
                    gone[lower], safe[higher], left = True, True, left - 1
        return removed.to(utility.device), spared.to(utility.device)

    def forget(self, units: Units, chosen: Tensor) -> None:
        self.estimator.forget(self.state[units.name], chosen)
        for name in _STATISTICS:
            self.state[units.name][name].masked_fill_(chosen, 0)
