"""Selective weight reinitialisation."""

from collections.abc import Mapping

from regrow.callbacks.trainer import MethodCallback
from regrow.criteria import Criterion, Saliency
from regrow.engine.ranking import scores_at_event
from regrow.engine.schedules import Periodic, too_late
from regrow.errors import InputError, checked, positive, whole
from regrow.models.layers import Selection
from regrow.ops import random, traces
from regrow.views import Field, Needs, Network, View
from regrow.views.network import Layers, Saved
from regrow.views.state import Fields, States


class Reinitializer(MethodCallback[Layers]):
    """At each event, redraws the weights whose utility is at most `threshold` times their layer's mean.

    This is selective weight reinitialisation (Hernandez-Garcia, Dohare, Luo and Sutton, 2025). Biases and pruned
    weights stay. In a torch model the new values have PyTorch's default distribution.

    Args:
        criterion: Gives each weight its utility. By default `Saliency`, as published.
        every: Steps between events.
        threshold: Of the mean utility.
        steps: How many steps before an event the criterion observes. At batch size 1 they stand for the batch.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of its random draws. By default, torch's initial seed.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> _ = train(model, reinitializer := Reinitializer(every=10, threshold=0.1))
        >>> reinitializer.history[["step", "layer"]].values.tolist()
        [[10, '0'], [10, '2'], [20, '0'], [20, '2']]
    """

    def __init__(
        self,
        criterion: Criterion | None = None,
        every: int = 2048,
        threshold: float = 1e-4,
        steps: int = 1,
        layers: Selection = None,
        seed: int | None = None,
        exclude: Selection = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.criterion = checked("weight criterion", criterion or Saliency(), Criterion, "Saliency() or Magnitude()")
        if self.criterion.switch:
            raise InputError("Mixed switches at a sparsity, and redrawing prunes no weights. Use gradient or dropout.")
        self.schedule, self.steps = Periodic(every), whole("steps", steps)
        self.threshold = positive("threshold", threshold, zero=True)
        if self.steps > self.schedule.every:
            raise InputError(f"It would observe {steps} steps, but events are {every} apart. Lower `steps`.")

    def choose(self, network: Network, saved: Saved) -> Layers:
        return network.layers(self.choice, saved)

    def needs(self, step: int) -> Needs:
        return self.criterion.needs if self.schedule.is_among_last(step, self.steps) else Needs.NOTHING

    def next_event(self, step: int) -> int:
        event = self.schedule.next_event(step)
        return event if event - self.steps <= step else event - self.steps

    def initial(self, view: View) -> Mapping[str, Fields]:
        trace = self.criterion.initial(view)
        return {"criterion": {} if trace is None else {"trace": trace}}

    def observe(self, state: States, view: View) -> None:
        if "trace" in state["criterion"] and self.schedule.is_among_last(view.stop, self.steps):
            self.criterion.observe(state["criterion"]["trace"], view)

    def act(self, view: View) -> None:
        if not self.schedule.due(view.stop):
            return
        self.part.require_observed()
        trace, mask = self.state["criterion"].get("trace"), view.mask
        utility, chosen = scores_at_event(self.criterion, trace, view, 0) * mask, mask.clone()
        layers = zip(self.part.names, self.part.changeable, view.split(chosen), view.split(utility), strict=True)
        for name, changeable, own, scores in layers:
            mean = (traces.sum_of_rows(scores).sum(dim=1) / own.sum(dim=(1, 2)))[:, None, None]
            own &= (scores <= self.threshold * mean) & (mean > 0) & changeable  # A mean of 0 has shown nothing.
            self.events.add_weights(view.stop, name, *[int(own[0].count_nonzero())] * 2)
        keys = random.keys(view.seeds, f"new weights at {view.stop}", view.device)
        self.part.redraw(chosen, random.uniform(keys, 0, chosen.shape[1]))
        if (first := self.criterion.initial(view)) is not None:
            self.state["criterion"]["trace"] = Field.of(first).initial

    def shortfall(self, steps: int) -> str | None:
        return too_late(self.schedule.first, steps, "Lower `every`")
