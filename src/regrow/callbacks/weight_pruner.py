"""Greedy pruning, and regrowth, of single weights."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, compress

import numpy as np
import torch
from torch import Tensor

from regrow.callbacks.trainer import MethodCallback
from regrow.criteria import Criterion
from regrow.engine import Method
from regrow.engine.schedules import Sparsity
from regrow.errors import InputError, checked, flag, one_of
from regrow.generators import Growth
from regrow.models.layers import Selection
from regrow.ops import selection
from regrow.views import Field, Needs, Network, View
from regrow.views.network import Saved, Weights
from regrow.views.state import Fields, States


class WeightPruner(MethodCallback[Weights]):
    """At each event, removes the weights of least utility (Shah 2023, ch. 3).

    After n events, `amount` * n weights are gone. With `end`, the sparsity instead follows the cubic
    `sparsity * (1 - (1 - n / events)^3)` (Zhu and Gupta, 2017). Both carry on from the weights that were pruned before.
    In the streaming tasks, weights on no path from input to output go first. Ties go to the lower index.

    Args:
        criterion: Gives each weight its utility.
        every: Steps between events.
        amount: Weights that go at each event.
        sparsity: The share of the weights at which pruning stops.
        start: The step of the first event. By default, `every`.
        end: The step by which a cubic reaches `sparsity`.
        scope: "global" ranks all weights together, and "layer" keeps the layers equally sparse.
        growth: Also swaps weights at each event, at constant sparsity.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of its random draws. By default, torch's initial seed.
        keep_zeros: Whether the zeros of a model that was pruned before stay pruned.
        exclude: Names, patterns or types of layers to leave alone.
        anchor: Whether to rank by the criterion's anchored form, which is safe for any amount, or by its formula as
            published. By default it is anchored, except on the streaming tasks at the thesis's small amounts.

    Example:
        >>> pruner = WeightPruner(Gradient(decay=0.9), every=5, sparsity=0.8, end=20)
        >>> train(model, pruner)["regrow/sparsity"]
        0.8
        >>> torch.equal(pruner.masks["0.weight"], model[0].weight != 0)
        True
    """

    prunes = True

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
        keep_zeros: bool = True,
        exclude: Selection = None,
        anchor: bool | None = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.criterion = checked("weight criterion", criterion, Criterion, "magnitude, gradient or dropout")
        self.schedule = Sparsity(every, start, amount, sparsity, end)
        self.scope = one_of("scope", scope, ("global", "layer"))
        self.growth = growth and checked("growth", growth, Growth, "RandomGrowth() or GradientGrowth()")
        self.keep_zeros = flag("keep_zeros", keep_zeros)
        self.anchor = None if anchor is None else flag("anchor", anchor)
        self._form = self.criterion
        self.counts["removed"] = 0

    @property
    def masks(self) -> dict[str, Tensor]:
        """For each chosen parameter of a torch model, by name: True where a weight remains."""
        return dict(self._part_state().get("masks", {}))

    def choose(self, network: Network, saved: Saved) -> Weights:
        return network.weights(self.choice, saved, self.keep_zeros)

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        if self.growth and not self.part.learns:
            raise InputError("This task's weights are fixed, so none could grow back. Use no growth, or another task.")
        if network.steps and self.schedule.target is None:
            prunes, weights = self.schedule.amount * self.schedule.count(network.steps), sum(self.part.sizes)
            if prunes > weights:
                raise InputError(
                    f"The schedule asks for {prunes:,} prunes, but the network has {weights:,} weights. "
                    "Lower steps, or raise schedule.every."
                )

    def needs(self, step: int) -> Needs:
        return self.criterion.needs | (Needs.WEIGHT_GRADIENTS if self._grows_by_gradient(step) else Needs.NOTHING)

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> Mapping[str, Fields]:
        self._form = self._choose_form()
        if (trace := self._form.initial(view)) is None:
            return {"criterion": {}, "growth": {}}
        ages = {"born": Field(torch.zeros_like(view.mask, dtype=torch.int32), "none")} if self.growth else {}
        return {"criterion": {"trace": trace, **ages}, "growth": {}}

    def begin(self, view: View) -> None:
        if self._grows_by_gradient(view.stop):  # For this step alone, since it is as large as the model.
            self.state["growth"]["gradient"] = torch.zeros_like(view.mask, dtype=torch.float32)
            self.reductions["growth", "gradient"] = "mean"

    def observe(self, state: States, view: View) -> None:
        if ("criterion", "trace") in self.reductions:
            self._form.observe(state["criterion"]["trace"], view)
        if self._grows_by_gradient(view.stop):
            state["growth"]["gradient"] = view.gradient()

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        self.part.require_observed()
        self.reductions.pop(("growth", "gradient"), None)
        gradient, changeable = self.state["growth"].pop("gradient", None), self._changeable(view)
        scores = self._scores(view, changeable)
        if self.growth:
            growth_ranks = selection.among(-self.growth.scores(view, gradient), ~view.mask & changeable)
        going, coming = [], []
        for span, size, gone, target in self._targets(view.stop):
            count = max(0, target - gone)
            swaps = min(gone, selection.share_of(self.growth.share, size - gone - count)) if self.growth else 0
            going.append(span.start + selection.lowest(scores[:, span], count + swaps))
            if self.growth:
                coming.append(span.start + selection.lowest(growth_ranks[:, span], swaps))
        if going:
            self._rewire(torch.cat(going, dim=1), torch.cat(coming, dim=1) if coming else None, view.stop)

    def shortfall(self, steps: int) -> str | None:
        schedule, (total, gone) = self.schedule, self._totals(self.part.pruned())
        if not total:
            return "pruned nothing, since none of its layers is trained."
        reached = max(gone, schedule.removed(steps, total, gone, self._own(gone)))
        if schedule.target is not None and reached < schedule.most(total):
            advice = "Lower `end`" if schedule.end else "Raise `amount`, lower `every`, or give `end` instead"
            return (
                f"reaches only {reached / total:.1%} sparsity in this run's {steps:,} steps, "
                f"not the {schedule.target:.1%} asked for. {advice}."
            )
        if not schedule.count(steps) and (schedule.target is None or self.growth):
            return f"never acts: its first event is at step {schedule.first:,} of {steps:,}. Lower `every` or `start`."
        if self.criterion.switch and reached / total <= self.criterion.switch:
            return f"never switches its criterion, since it ends at {reached / total:.1%} sparsity. Lower `switch`."
        return None

    def _choose_form(self) -> Criterion:
        """A run that is under way keeps the form whose trace it has. In format 1 that is the published one."""
        if "trace" not in self.state.get("criterion", {}):
            usual = self.part.learns or self.criterion.anchored_on_streams(self.schedule.amount, self.schedule.end)
            self.counts["anchored"] = int(usual if self.anchor is None else self.anchor)
        return self.criterion.anchored() if self.counts.get("anchored") else self.criterion

    def _going(self, step: int) -> int:
        """About how many weights the event removes, swaps included."""
        total, gone = self._totals(self.part.pruned())
        count = max(0, self.schedule.removed(step, total, gone, self._own(gone)) - gone)
        return count + (min(gone, selection.share_of(self.growth.share, total - gone - count)) if self.growth else 0)

    def _grows_by_gradient(self, step: int) -> bool:
        return self.growth is not None and self.growth.needs_gradient and self.schedule.due(step)

    def _changeable(self, view: View) -> Tensor | bool:
        """[W], unless all weights are."""
        if all(changeable := self.part.changeable):
            return True
        return torch.tensor(changeable).repeat_interleave(torch.tensor(self.part.sizes)).to(view.device)

    def _scores(self, view: View, changeable: Tensor | bool) -> Tensor:
        state = self.state["criterion"]
        utility = self._form.at_event(state.get("trace"), view, self._going(view.stop))  # type: ignore[arg-type]
        if utility.shape != view.mask.shape:
            raise InputError(f"{type(self.criterion).__name__} must give scores of shape {tuple(view.mask.shape)}.")
        if "born" in state:
            utility = utility / self._form.mass((view.stop - state["born"]).to(utility.dtype), view)
        scores = selection.among(utility, view.mask if changeable is True else view.mask & changeable)
        disconnected = view.disconnected()
        return scores if disconnected is None else scores.masked_fill_(disconnected, -torch.inf)

    def _own(self, gone: int) -> int:
        """How many weights it has pruned itself. Format 1 has no count, and there it pruned all that are `gone`."""
        return self.counts.get("removed", gone)

    def _totals(self, pruned: Sequence[int]) -> tuple[int, int]:
        """The weights of the layers that may change, and how many of them are gone."""
        changeable = self.part.changeable
        return sum(compress(self.part.sizes, changeable)), sum(compress(pruned, changeable))

    def _targets(self, step: int) -> list[tuple[slice, int, int, int]]:
        """The spans that are ranked apart. Each has its size, the weights that it has lost, and should have by now."""
        sizes, pruned = self.part.sizes, self.part.pruned()
        total, gone = self._totals(pruned)
        removed = self.schedule.removed(step, total, gone, self.counts.setdefault("removed", self._own(gone)))
        if self.scope == "global":
            return [(slice(0, sum(sizes)), total, gone, removed)]
        layers = compress(zip(accumulate(sizes), sizes, pruned, strict=True), self.part.changeable)
        return [(slice(end - size, end), size, lost, round(removed * size / total)) for end, size, lost in layers]

    def _rewire(self, going: Tensor, coming: Tensor | None, step: int) -> None:
        self.part.remove(going)
        removed, added = self._by_layer(going), [0] * len(self.part.names)
        if coming is not None:
            self.part.restore(coming)
            added, state = self._by_layer(coming), self.state["criterion"]
            if "born" in state:
                state["trace"][..., coming[0]], state["born"][0, coming[0]] = 0, step
        self.counts["removed"] += sum(removed) - sum(added)
        for name, went, came in zip(self.part.names, removed, added, strict=True):
            self.events.add_weights(step, name, went, came)

    def _by_layer(self, positions: Tensor) -> list[int]:
        layers = np.cumsum(self.part.sizes).searchsorted(positions[0].cpu().numpy(), side="right")
        return np.bincount(layers, minlength=len(self.part.sizes)).tolist()
