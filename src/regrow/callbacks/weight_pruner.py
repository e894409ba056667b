"""Greedy pruning, and regrowth, of single weights."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from regrow.callbacks.trainer import MethodCallback
from regrow.criteria import Criterion
from regrow.engine import Method
from regrow.engine.ranking import Ranking, Swaps, Tally, scores_at_event, swap_count
from regrow.engine.schedules import Sparsity, too_late
from regrow.errors import InputError, checked, flag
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
        amount: Weights that go at each event. By default 1, or with a `pattern` all at the first event.
            With 0, `growth` only swaps them.
        sparsity: The share of the weights at which pruning stops.
        start: The step of the first event. By default, `every`.
        end: The step by which a cubic reaches `sparsity`.
        scope: "global" ranks all weights together, "layer" keeps the layers equally sparse, and "row" each
            output unit's incoming weights. With growth, "adaptive" lets the layers' shares drift: one ranking of
            utility less upkeep says how many each loses, and they regrow in proportion to their sizes.
        growth: Also swaps weights at each event, at constant sparsity.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of its random draws. By default, torch's initial seed.
        keep_zeros: Whether the zeros of a model that was pruned before stay pruned.
        exclude: Names, patterns or types of layers to leave alone.
        anchor: Whether to rank by the criterion's anchored form, which is safe for any amount, or by its formula as
            published. By default it is anchored, except on the sparse tasks and at the thesis's small amounts.
        pattern: Such as "2:4". In the end at most N remain of a unit's weights from each M consecutive inputs, or
            input channels. The sparsity is then 1 - N / M.
        guard: Whether a global or adaptive ranking leaves each layer a fifth of the overall density, and each unit
            its best incoming weight. The total is exact either way. The streaming tasks are never guarded.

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
        amount: int | None = None,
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
        pattern: str | None = None,
        guard: bool = True,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.criterion = checked("weight criterion", criterion, Criterion, "magnitude, gradient or dropout")
        self.ranking = Ranking(scope, pattern, guard)
        if self.ranking.pattern and growth:
            raise InputError(f"Growth would break the pattern {pattern}. Leave out `growth` or `pattern`.")
        sparsity = self.ranking.pattern.sparsity(sparsity) if self.ranking.pattern else sparsity
        self.schedule = Sparsity(every, start, amount, sparsity, end, at_once=pattern is not None)
        self.growth = growth and checked("growth", growth, Growth, "RandomGrowth() or GradientGrowth()")
        if not growth and (scope == "adaptive" or amount == 0):
            raise InputError(f"{'amount=0' if amount == 0 else 'An adaptive scope'} is for swaps. Give a `growth` too.")
        if growth and growth.steps > self.schedule.every:
            raise InputError(f"Growth sums {growth.steps} steps, but events are {every} apart. Lower growth.steps.")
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
        self.ranking.check(self.part)
        if self.growth and not self.part.learns:
            raise InputError("This task's weights are fixed, so none could grow back. Use no growth, or another task.")
        if network.steps and self.schedule.target is None:
            prunes = self.schedule.amount * self.schedule.count(network.steps)
            weights = sum(self.part.sizes) - (self._absent_at_start() if self.part.is_sparse else 0)
            if prunes > weights:
                raise InputError(
                    f"The schedule asks for {prunes:,} prunes, but the network has {weights:,} weights. "
                    "Lower steps, or raise schedule.every."
                )

    def needs(self, step: int) -> Needs:
        return self.criterion.needs | (
            self.growth.needs if self.growth and self._growth_observes(step) else Needs.NOTHING
        )

    def next_event(self, step: int) -> int:
        return self.schedule.next_event(step)

    def initial(self, view: View) -> Mapping[str, Fields]:
        if not (self.schedule.amount or any(self.part.pruned())):  # In `check`, a model's zeros are not yet read.
            raise InputError(
                "No weight is absent, so none can be swapped. Start from a sparse network, prune too, or use no growth."
            )
        self._form = self._choose_form()
        growth = self.growth.initial(view) if self.growth else {}
        if (trace := self._form.initial(view)) is None:
            return {"criterion": {}, "growth": growth}
        ages = {"born": Field(torch.zeros_like(view.mask, dtype=torch.int32), "none")} if self.growth else {}
        return {"criterion": {"trace": trace, **ages}, "growth": growth}

    def begin(self, view: View) -> None:
        if self.growth and self._growth_observes(view.stop):  # Only until the event: they are as large as the model.
            if "products" not in self.state["growth"]:
                self.state["growth"] |= self.growth.sums(view)
            for name in self.state["growth"]:
                self.reductions.setdefault(("growth", name), "mean")

    def observe(self, state: States, view: View) -> None:
        if ("criterion", "trace") in self.reductions:
            self._form.observe(state["criterion"]["trace"], view)
        if self.growth and self._growth_observes(view.stop):
            self.growth.observe(state["growth"], view, self.schedule.next_event(view.stop - 1) - self.growth.steps)

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        self.part.require_observed()
        changeable = self._changeable(view)
        _, total, gone = tally = Tally.of(self.part)
        own = self.counts.setdefault("removed", self._own(gone))
        removed = self.schedule.removed(view.stop, self._most(total, gone), gone, own) if self.schedule.amount else 0
        going = max(0, removed - gone)
        if self.growth:
            quota = partial(swap_count, self.growth.share, self.schedule.count(view.stop))
            scores = self._scores(view, changeable, going + quota(gone, total - gone - going))
            swaps = Swaps(quota, *self._swaps(self.growth, view, changeable, scores))
        else:
            scores, swaps = self._scores(view, changeable, going), None
        if chosen := self.ranking.choose(self.part, scores, tally, removed, swaps):
            self._rewire(*chosen, view)

    def shortfall(self, steps: int) -> str | None:
        schedule, (_, total, gone) = self.schedule, Tally.of(self.part)
        if not total:
            return "pruned nothing, since none of its layers is trained."
        most = self._most(total, gone)
        reached = max(gone, schedule.removed(steps, most, gone, self._own(gone)))
        if schedule.target is not None and reached < most:
            advice = (
                "Lower `every` or `start`"
                if schedule.at_once
                else "Raise `amount`, lower `every`, or give `end` instead"
            )
            advice = "Lower `end`" if schedule.end else advice
            return (
                f"reaches only {reached / total:.1%} sparsity in this run's {steps:,} steps, "
                f"not the {most / total if self.ranking.pattern else schedule.target:.1%} asked for. {advice}."
            )
        if not schedule.count(steps) and (schedule.target is None or self.growth):
            return too_late(schedule.first, steps, "Lower `every` or `start`")
        if self.criterion.switch and reached / total <= self.criterion.switch:
            return f"never switches its criterion, since it ends at {reached / total:.1%} sparsity. Lower `switch`."
        return None

    def _choose_form(self) -> Criterion:
        """A run that is under way keeps the form whose trace it has. In format 1 that is the published one."""
        if "trace" not in self.state.get("criterion", {}):
            on_streams = self.criterion.anchored_on_streams(self.schedule.amount, self.schedule.end)
            usual = not self.part.is_sparse and (self.part.learns or on_streams)
            self.counts["anchored"] = int(usual if self.anchor is None else self.anchor)
        return self.criterion.anchored() if self.counts.get("anchored") else self.criterion

    def _growth_observes(self, step: int) -> bool:
        """Whether the window that ends at `step` has any of the steps that growth needs for the next event."""
        if self.growth is None or not self.growth.needs:
            return False
        return self.schedule.is_among_last(step, self.growth.steps)

    def _absent_at_start(self) -> int:
        return sum(self.part.pruned()) - self.counts.get("removed", 0)

    def _swaps(self, growth: Growth, view: View, changeable: Tensor | bool, utilities: Tensor) -> tuple[Tensor, Tensor]:
        """The growth's ranks, and the balances."""
        scores, state = growth.at_event(self.state["growth"], view), self.state["criterion"]
        for name in [name for name in self.state["growth"] if self.reductions.get(("growth", name)) != "none"]:
            del self.state["growth"][name]
            self.reductions.pop(("growth", name), None)
        if scores.shape != (wanted := (len(view.seeds), sum(self.part.sizes))):
            raise InputError(f"{type(growth).__name__} must give scores of shape {wanted}: see `view.matrix_shapes`.")
        ranks = view.among_absent(-scores)
        ranks = ranks.masked_fill_(~changeable, torch.inf) if isinstance(changeable, Tensor) else ranks
        upkeep = self._form.upkeep(state.get("trace"), view) if self.ranking.scope == "adaptive" else None  # type: ignore[arg-type]
        return ranks, utilities if upkeep is None else utilities - upkeep.nan_to_num()

    def _changeable(self, view: View) -> Tensor | bool:
        """[W], unless all weights are."""
        if all(changeable := self.part.changeable):
            return True
        return torch.tensor(changeable).repeat_interleave(torch.tensor(self.part.sizes)).to(view.device)

    def _scores(self, view: View, changeable: Tensor | bool, going: int) -> Tensor:
        state = self.state["criterion"]
        utility = scores_at_event(self._form, state.get("trace"), view, going)
        if "born" in state:
            utility = utility / self._form.mass((view.stop - state["born"]).to(utility.dtype), view)
        scores = selection.among(utility, view.mask if changeable is True else view.mask & changeable)
        disconnected = view.disconnected()
        return scores if disconnected is None else scores.masked_fill_(disconnected, -torch.inf)

    def _own(self, gone: int) -> int:
        """How many weights it has pruned itself. Format 1 has no count, and there it pruned all that are `gone`."""
        return self.counts.get("removed", gone)

    def _most(self, total: int, gone: int) -> int:
        """How many weights are gone in the end. Earlier zeros that lie outside a pattern add to them."""
        excess = self.ranking.excess(self.part)
        return self.schedule.most(total) if excess is None else gone + sum(excess)

    def _rewire(self, going: Tensor, coming: Tensor | None, view: View) -> None:
        self.part.remove(going)
        removed, added = self._counts(_layers(going, self.part.slots)), [0] * len(self.part.names)
        if self.growth and coming is not None:
            layers, state = _layers(coming, self.part.sizes), self.state["criterion"]
            median = "born" in state and self.growth.newborn == "median"
            starts = _medians(state["trace"], view, layers) if median else 0
            places, added = self.part.restore(coming, self.growth.draw(view, layers)), self._counts(layers)
            if "born" in state:
                seeds = torch.arange(len(places), device=places.device)[:, None]
                state["trace"][..., seeds, places], state["born"][seeds, places] = starts, 0 if median else view.stop
        self.counts["removed"] += sum(removed) - sum(added)
        for name, went, came in zip(self.part.names, removed, added, strict=True):
            self.events.add_weights(view.stop, name, went, came)

    def _counts(self, layers: Tensor) -> list[int]:
        """For each layer, in the first seed's network."""
        return np.bincount(layers[0].cpu().numpy(), minlength=len(self.part.names)).tolist()


def _layers(positions: Tensor, sizes: Sequence[int]) -> Tensor:
    return torch.bucketize(positions.contiguous(), positions.new_tensor(sizes).cumsum(dim=0), right=True)


def _medians(trace: Tensor, view: View, layers: Tensor) -> Tensor:
    """[..., S, count]: for each new weight, the trace's median over those that remain in its layer."""
    found = trace.new_zeros((*trace.shape[:-1], len(view.shapes)))
    for layer, where in enumerate(selection.slices([math.prod(shape) for shape in view.shapes])):
        for seed, mask in enumerate(view.mask[:, where]):
            if (places := selection.positions(mask[None])[0]).numel():
                found[..., seed, layer] = selection.median(trace[..., seed, where].index_select(-1, places))
    return found.gather(-1, layers.expand(*trace.shape[:-1], -1))
