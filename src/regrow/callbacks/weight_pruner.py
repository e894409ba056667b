"""Greedy pruning, and regrowth, of single weights."""

from itertools import accumulate
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from regrow.callbacks.method import Method, States, checked
from regrow.criteria import Criterion
from regrow.errors import InputError, one_of
from regrow.generators import Growth
from regrow.models import layers as model_layers
from regrow.models.layers import Layer, Selection, Weight
from regrow.ops import selection
from regrow.schedules import Sparsity
from regrow.views import View


class WeightPruner(Method):
    """Every `every` steps, removes the `amount` weights of least utility, up to `sparsity` (Shah 2023, ch. 3).

    The first event is after `start` steps. With `end`, the sparsity follows a cubic to that step instead.
    `scope="layer"` keeps all layers equally sparse. `growth` also swaps weights at each event. Where the wiring is
    known, as in the streaming tasks, weights on no path from input to output go first. Ties go to the lower index.
    """

    def __init__(
        self,
        criterion: Criterion,
        every: int,
        amount: int = 1,
        sparsity: float | None = None,
        start: int | None = None,
        end: int | None = None,
        scope: str = "global",
        growth: Growth | None = None,
        layers: Selection = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(layers, seed)
        self.criterion = checked("weight criterion", criterion, Criterion, "magnitude, gradient or dropout")
        self.schedule = Sparsity(every, start, amount, sparsity, end)
        self.scope = one_of("scope", scope, ("global", "layer"))
        self.growth = growth and checked("growth", growth, Growth, "RandomGrowth() or GradientGrowth()")
        self._gradient: Tensor | None = None

    @property
    def masks(self) -> dict[str, Tensor]:
        """For each watched parameter of a user's model, by name: True where a weight remains."""
        return {w.name: part for w, part in zip(self.host.weights, self.host.shaped(self.host.mask), strict=True)}

    def watched(self, model: LightningModule) -> list[Weight]:
        return model_layers.weights(model, model_layers.selected(model, self.layers, Layer | nn.MultiheadAttention))

    def connect(self, trainer: Trainer) -> None:
        self.require("remove_weights", "weights to prune")
        if self.growth:
            self.require("restore_weights", "weights that could learn again")
        if not self.hooked and self.schedule.target is None:
            prunes, weights = self.schedule.amount * self.schedule.count(self.host.steps), self.host.mask.shape[1]
            if prunes > weights:
                raise InputError(
                    f"The schedule asks for {prunes:,} prunes, but the network has {weights:,} weights. "
                    "Lower steps, or raise schedule.every."
                )

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> States:
        trace = self.criterion.initial(view)
        ages = {"born": torch.zeros_like(view.mask, dtype=torch.int32)} if self.growth and trace is not None else {}
        return {"criterion": {} if trace is None else {"trace": trace} | ages}

    def observe(self, state: States, view: View) -> None:
        if state["criterion"]:
            self.criterion.observe(state["criterion"]["trace"], view)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        if self.growth and self.growth.needs_gradient and self.schedule.due(self.host.position + 1):
            self._gradient = self.host.batch_gradient()
        self.host.hold(gradients=True)  # Before clipping, and before the moments see them.

    def act(self, view: View, trainer: Trainer) -> None:
        if self.hooked:
            self.host.hold()
        if not self.schedule.due(view.stop):
            return
        if self.hooked:
            self.host.require_all_seen()
        scores, state = self._scores(view), self.state["criterion"]
        promise = selection.among(-self.growth.promise(view, self._gradient), ~view.mask) if self.growth else None
        going, coming, self._gradient = [], [], None
        for part, target in self._targets(view):
            size, gone = part.stop - part.start, int((~view.mask[0, part]).sum())
            count = max(0, target - gone)
            swaps = min(gone, selection.share_of(self.growth.share, size - gone - count)) if self.growth else 0
            going.append(part.start + selection.lowest(scores[:, part], count + swaps))
            if promise is not None:
                coming.append(part.start + selection.lowest(promise[:, part], swaps))
        self.host.remove_weights(torch.cat(going, dim=1))
        if coming:
            self.host.restore_weights(grown := torch.cat(coming, dim=1))
            if state:
                state["trace"][..., grown[0]], state["born"][0, grown[0]] = 0, view.stop

    def _scores(self, view: View) -> Tensor:
        state = self.state["criterion"]
        utility = self.criterion.utility(state.get("trace"), view)  # type: ignore[arg-type]
        if utility.shape != view.mask.shape:
            raise InputError(f"{type(self.criterion).__name__} must give scores of shape {tuple(view.mask.shape)}.")
        if "born" in state:
            utility = utility / self.criterion.mass((view.stop - state["born"]).to(utility.dtype), view)
        scores, disconnected = selection.among(utility, view.mask), view.disconnected()
        return scores if disconnected is None else scores.masked_fill_(disconnected, -torch.inf)

    def _targets(self, view: View) -> list[tuple[slice, int]]:
        """The parts that are ranked apart, and how many weights each should have lost by now."""
        total = view.mask.shape[1]
        removed = self.schedule.removed(view.stop, total)
        if self.scope == "global":
            return [(slice(0, total), removed)]
        sizes = [outputs * inputs for outputs, inputs in view.shapes]
        return [
            (slice(end - size, end), round(removed * size / total))
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]
