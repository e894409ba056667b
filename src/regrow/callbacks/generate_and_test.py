"""Replacement of hidden units."""

import torch
from lightning import Trainer
from torch import Tensor

from regrow.callbacks.decorrelator import Decorrelator
from regrow.callbacks.method import Method, checked, others
from regrow.criteria import Criterion
from regrow.errors import InputError, fraction, one_of, whole
from regrow.generators import Generator
from regrow.ops import random, selection
from regrow.schedules import Periodic
from regrow.views import Units, View
from regrow.views.units import State, rows


class GenerateAndTest(Method):
    """Every `every` steps, replaces floor(share * d) of a layer's d units with new ones (Shah 2023, ch. 5).

    A unit's utility is the criterion's, summed over its outgoing weights. Only units older than `maturity`
    steps can go. A new unit's trace starts at 0 and is corrected for its age, or with `newborn="median"`
    starts at the layer's median utility, as in the thesis's experiments.
    """

    takes_decorrelator = True

    def __init__(
        self,
        criterion: Criterion,
        generator: Generator | None = None,
        every: int = 20_000,
        share: float = 0.2,
        start: int | None = None,
        maturity: int = 0,
        newborn: str = "corrected",
    ) -> None:
        super().__init__()
        self.criterion = checked("unit criterion", criterion, Criterion, "activation, magnitude or random")
        self.generator = checked("generator", generator or Generator(), Generator, "random")
        self.schedule, self.share = Periodic(every, start), fraction("share", share, one=True)
        self.maturity = whole("maturity", maturity, least=0)
        self.newborn = one_of("newborn", newborn, ("corrected", "median"))

    def connect(self, trainer: Trainer) -> None:
        self.require("units", "units to replace")
        self._decorrelator = next(iter(others(trainer, Decorrelator)), None)
        for units in self.host.units:
            if not selection.share_of(self.share, units.count):
                raise InputError(
                    f"A share of {self.share} of the {units.count} features of {units.name} rounds to none. "
                    "Raise the share, or use more features."
                )

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> dict[str, State]:
        trace = self.criterion.initial(view)
        state: dict[str, State] = {"criterion": {} if trace is None else {"trace": trace}, "born": {}}
        for units in self.host.units:
            state["born"][units.name] = torch.zeros(len(units.seeds), units.count, dtype=torch.long, device=view.device)
            state[f"generator of {units.name}"] = self.generator.initial(units, view)
        return state

    def observe(self, state: dict[str, State], view: View) -> None:
        if state["criterion"]:
            self.criterion.observe(state["criterion"]["trace"], view)
        for units in self.host.units:
            self.generator.observe(state[f"generator of {units.name}"], units, view)

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        if self._decorrelator:
            self._decorrelator.catch_up()
        per_weight = self.criterion.utility(self.state["criterion"].get("trace"), view)
        for units, utility in [(units, units.total(per_weight)) for units in self.host.units]:
            self._replace(units, utility, selection.share_of(self.share, units.count), view)

    def _replace(self, units: Units, utility: Tensor, count: int, view: View) -> None:
        born = self.state["born"][units.name]
        ages = view.stop - born
        if self.newborn == "corrected":
            utility = utility / self.criterion.mass(ages.to(utility.dtype), view)
        chosen, slots = self._choose(units, utility, ages > self.maturity, count, view.stop)
        if not chosen.numel():
            return
        keys = random.keys(units.seeds, f"new units of {units.name} at {view.stop}", view.device)
        incoming = self.generator.generate(self.state[f"generator of {units.name}"], units, chosen, keys)
        units.replace(chosen, incoming[rows(slots), slots])
        born.scatter_(1, chosen, view.stop)
        if self.state["criterion"]:
            start = utility.quantile(0.5, dim=1) if self.newborn == "median" else torch.zeros_like(utility[:, 0])
            units.fill(self.state["criterion"]["trace"], chosen, start)
        if self._decorrelator:
            self._decorrelator.forget(units, chosen)

    def _choose(self, units: Units, utility: Tensor, mature: Tensor, count: int, step: int) -> tuple[Tensor, Tensor]:
        """The units to replace, and which new unit each gets. A seed with fewer than others repeats one."""
        scores, available = selection.among(utility, mature), int(mature.sum(dim=1).min())
        count, optional = min(count, available), 0
        if count and self._decorrelator and self._decorrelator.active(step):
            extra = self._decorrelator.extra
            quota = min(self._decorrelator.quota(units), available - count if extra else count)
            own, optional = (count, quota) if extra else (count - quota, 0)
            first = torch.zeros_like(mature).scatter_(1, selection.lowest(scores, own), True)
            removed, spared = self._decorrelator.choose(units, scores, mature & ~first, quota, step)
            scores = scores.masked_fill(spared, torch.finfo(scores.dtype).max).masked_fill(first | removed, -torch.inf)
        chosen = selection.lowest(scores, count + optional)
        slots = torch.arange(count + optional, device=chosen.device).expand_as(chosen)
        if optional:
            wanted = scores.gather(1, chosen) == -torch.inf
            slots = slots.where(wanted, wanted.int().argmax(dim=1, keepdim=True))
        return chosen.gather(1, slots), slots
