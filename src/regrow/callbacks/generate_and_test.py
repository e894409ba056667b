"""Replacement of hidden units."""

import numpy as np
import numpy.typing as npt
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from regrow.callbacks.decorrelator import Decorrelator
from regrow.callbacks.method import Method, States, checked, others
from regrow.criteria import Criterion, Refit, UnitCriterion
from regrow.errors import InputError, fraction, one_of, whole
from regrow.generators import Generator
from regrow.models import layers as model_layers
from regrow.models.coupling import Coupling, couplings
from regrow.models.layers import Layer, Selection, Weight
from regrow.ops import random, regression, selection
from regrow.schedules import Periodic, Rate
from regrow.views import Units, View
from regrow.views.hooked_units import HookedUnits


class GenerateAndTest(Method):
    """Every `every` steps, replaces floor(share * d) of each layer's d units with new ones (Shah 2023, ch. 5).

    With `rate`, each mature unit instead earns that much of a replacement at every step, as in continual backprop.
    Only units older than `maturity` steps can go. A weight criterion is summed over a unit's outgoing weights.
    A new unit's trace starts at 0 and is corrected for its age, or with `newborn="median"` starts at the layer's
    median utility, as in the thesis's experiments.
    """

    def __init__(
        self,
        criterion: Criterion | UnitCriterion,
        generator: Generator | None = None,
        every: int = 20_000,
        share: float = 0.2,
        start: int | None = None,
        rate: float | None = None,
        maturity: int = 0,
        newborn: str = "corrected",
        layers: Selection = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(layers, seed)
        self.criterion = criterion
        if not isinstance(criterion, UnitCriterion):
            checked("unit criterion", criterion, Criterion, "activation, magnitude or refit")
        self.generator = checked("generator", generator or Generator(), Generator, "random or screened")
        self.schedule, self.share = Periodic(every, start), fraction("share", share, one=True)
        self.rate = None if rate is None else Rate(rate)
        self.maturity = whole("maturity", maturity, least=0)
        self.newborn = one_of("newborn", newborn, ("corrected", "median"))

    @property
    def listens(self) -> bool:
        return super().listens or self.generator.looks_back

    def watched(self, model: LightningModule) -> list[Weight]:
        names = {module: name for name, module in model_layers.named_modules(model).items()}
        return model_layers.weights(
            model, {names[layer]: layer for own in self._couplings(model) for layer in own.consumers}
        )

    def provide_units(self, method: Method, trainer: Trainer) -> None:
        """Makes sure that the host of `method` has this Callback's units."""
        method.require("units", "units to replace")
        if method.hooked:
            coupled = self._couplings(method.host.model)
            method.host.units = [HookedUnits(method.host, coupling, trainer.world_size > 1) for coupling in coupled]

    def connect(self, trainer: Trainer) -> None:
        self.provide_units(self, trainer)
        self._decorrelator = next(iter(others(trainer, Decorrelator)), None)
        self._masked = [method for method in others(trainer, Method) if hasattr(type(method), "masks")]
        if self._decorrelator and isinstance(self.criterion, Refit):
            raise InputError("Refit already removes redundant units, and takes no Decorrelator. Use estimator=none.")
        if (
            self.rate
            and len(self.host.seeds) > 1
            and (self.generator.looks_back or (self._decorrelator and self._decorrelator.extra))
        ):
            raise InputError(
                "With a rate, seeds that run together must replace alike, which a screened generator or a "
                "decorrelator's extra share would break. Use runs=1 and sweep over seed, or use schedule=rounds."
            )
        for units in self.host.units:
            if not (self.rate or selection.share_of(self.share, units.count)):
                raise InputError(
                    f"A share of {self.share} of the {units.count} features of {units.name} rounds to none. "
                    "Raise the share, or use more features."
                )
            self.generator.prepare(units, 1 if self.rate else selection.share_of(self.share, units.count))

    def next_event(self, step: int) -> int:
        if not self.rate:
            return self.schedule.next_event(step)
        if not self.state:
            return 1  # Nothing is known before the first window.
        return min(
            self.rate.next_event(self._matures(units), int(self.state["credit"][units.name]), step)
            for units in self.host.units
        )

    def initial(self, view: View) -> States:
        trace = self.criterion.initial(view) if isinstance(self.criterion, Criterion) else None
        state: States = {"criterion": {} if trace is None else {"trace": trace}, "born": {}, "credit": {}}
        for units in self.host.units:
            state["born"][units.name] = torch.zeros(len(units.seeds), units.count, dtype=torch.long, device=view.device)
            state["credit"][units.name] = torch.tensor(0, device=view.device)
            state[f"generator of {units.name}"] = {}
            if isinstance(self.criterion, UnitCriterion):
                state[f"criterion of {units.name}"] = self.criterion.initial(units, view.device)
        return state

    def observe(self, state: States, view: View) -> None:
        if isinstance(self.criterion, Criterion) and state["criterion"]:
            self.criterion.observe(state["criterion"]["trace"], view)
        for units in self.host.units:
            if isinstance(self.criterion, UnitCriterion):
                self.criterion.observe(state[f"criterion of {units.name}"], units)
            self.generator.observe(self.state[f"generator of {units.name}"], units)

    def act(self, view: View, trainer: Trainer) -> None:
        if due := [(units, count) for units in self.host.units if (count := self._count(units, view))]:
            with regression.blas_threads(1):
                self._renew(due, view, trainer)

    def _renew(self, due: list[tuple[Units, int]], view: View, trainer: Trainer) -> None:
        if self.hooked:
            self.host.require_all_seen()
        if self._decorrelator:
            self._decorrelator.catch_up(trainer)
        plans: list[tuple[Units, Tensor, Tensor, Tensor]] = []  # All layers are judged before any changes.
        for units, count in due:
            utility, offered, most = self._judge(units, count, view)
            keys = random.keys(units.seeds, f"new units of {units.name} at {view.stop}", view.device)
            generated = self.generator.generate(self.state[f"generator of {units.name}"], units, offered, most, keys)
            chosen, incoming = units.agree(*generated)
            plans.append((units, chosen, incoming, utility))
        for units, chosen, *_ in plans:
            if isinstance(self.criterion, UnitCriterion):
                self.criterion.hand_over(self.state[f"criterion of {units.name}"], units, chosen)
        # Last first, or a later layer's new weights would read an earlier one's new units.
        for plan in reversed(plans):
            self._replace(*plan, view.stop)
        for method in self._masked:
            method.host.hold()

    def _couplings(self, model: LightningModule) -> list[Coupling]:
        return couplings(model, self.layers, Layer, "replaced")

    def _matures(self, units: Units) -> npt.NDArray[np.int64]:
        """The first seed stands for all: each replaces as many mature units at the same steps."""
        return self.state["born"][units.name][0].cpu().numpy() + self.maturity

    def _count(self, units: Units, view: View) -> int:
        if not self.rate:
            return selection.share_of(self.share, units.count) if self.schedule.due(view.stop) else 0
        credit = self.state["credit"][units.name]
        before = self.rate.owed(int(credit))
        return self.rate.owed(int(credit.add_(self.rate.earned(self._matures(units), view.start, view.stop)))) - before

    def _judge(self, units: Units, count: int, view: View) -> tuple[Tensor, Tensor, int]:
        """Each unit's utility, the mask of those that may go, and the most that any seed can offer."""
        ages = view.stop - self.state["born"][units.name]
        mature = ages > self.maturity
        if isinstance(self.criterion, UnitCriterion):
            utility = self.criterion.utility(self.state[f"criterion of {units.name}"], units, mature, count)
        else:
            utility = units.total(self.criterion.utility(self.state["criterion"].get("trace"), view))  # type: ignore[arg-type]
            if self.newborn == "corrected":
                utility = utility / self.criterion.mass(ages.to(utility.dtype), view)
        scores = selection.among(utility, mature)
        if not (self._decorrelator and self._decorrelator.active(view.stop)):
            return utility, selection.lowest_mask(scores, count) & mature, count
        extra, quota = self._decorrelator.extra, self._decorrelator.quota(units)
        first = selection.lowest_mask(scores, count if extra else max(0, count - quota)) & mature
        removed, spared = self._decorrelator.choose(
            units, scores, mature & ~first, quota if extra else min(quota, count), view.stop
        )
        if extra:
            return utility, first | removed, count + quota
        scores = scores.masked_fill(spared, torch.finfo(scores.dtype).max).masked_fill(first | removed, -torch.inf)
        return utility, selection.lowest_mask(scores, count) & mature, count

    def _replace(self, units: Units, chosen: Tensor, incoming: Tensor, utility: Tensor, step: int) -> None:
        if isinstance(self.criterion, UnitCriterion):
            self.criterion.forget(self.state[f"criterion of {units.name}"], chosen)
        elif self.state["criterion"]:
            first = utility.quantile(0.5, dim=1) if self.newborn == "median" else torch.zeros_like(utility[:, 0])
            trace = self.state["criterion"]["trace"]
            for part in trace.view(-1, *trace.shape[-2:]):
                units.fill(part, chosen, first)
        units.replace(chosen, incoming)
        self.state["born"][units.name].masked_fill_(chosen, step)
        if self._decorrelator:
            self._decorrelator.forget(units, chosen)
