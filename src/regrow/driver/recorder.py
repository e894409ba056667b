"""Records what a model's layers meet in training.

A forward pass counts for a weight only once a backward pass has given that weight a gradient, and only while that
gradient is kept. So the order in which a loop runs its passes, and whatever else it runs, make no difference.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import nn

from regrow.driver.calls import Calls
from regrow.driver.gradients import NO_BACKWARD, backward_id
from regrow.driver.passes import UNRECORDED, Call, Pass
from regrow.driver.probe import Probe
from regrow.driver.runs import Runs
from regrow.models.weights import Weight
from regrow.views import Needs


class Recorder:
    """`probes` has one for each parameter's id that anyone has asked about.

    `spill` is called, as a forward pass begins, once more than `ROOM` bytes of earlier passes are held.
    """

    ROOM = 2**28

    def __init__(self, model: nn.Module, spill: Callable[[], None]) -> None:
        self.model, self._spill, self.held = model, spill, 0
        self.probes: dict[int, Probe] = {}
        self.runs: Runs | None = None
        self.needs_grad_mode = True
        """Whether passes under `no_grad` count for nothing, as in training."""
        self.finished: WeakSet[Call] = WeakSet()
        self.replays_exactly: bool | None = None
        self._calls, self._replaying = Calls(self), False

    def ask(self, wanted: Mapping[int, tuple[Weight, Needs, bool]]) -> None:
        """For each parameter's id: the weight, what to record for it from now on, and whether it is frozen."""
        hooked, everything = {*self._calls.handles, self.runs}, Needs.NOTHING
        for key in self.probes.keys() - wanted.keys():
            for handle in self.probes.pop(key).handles:
                handle.remove()
        for key, (weight, needs, frozen) in wanted.items():
            if needs and key not in self.probes:
                self.probes[key] = Probe(weight, self, frozen)
            if key in self.probes:
                self.probes[key].ask(needs)
            everything |= needs
        called = (probe.weight for probe in self.probes.values() if probe.needs & ~Needs.WEIGHT_GRADIENTS)
        self._calls.listen_to([owner for weight in called for owner in weight.owners])
        if everything & (Needs.OUTPUTS | Needs.REPLAY):
            self.runs = self.runs or Runs(self.model)
            self.runs.replayable = Needs.REPLAY in everything
        if not {*self._calls.handles, self.runs} <= hooked and torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            torch.compiler.reset()  # A graph that was compiled earlier would ignore the new hooks.

    def make_room(self) -> None:
        recorded = self.runs.held if self.runs else 0
        if self.held + recorded > self.ROOM and not self._replaying and backward_id() == NO_BACKWARD:
            self._spill()

    def thin_out(self) -> None:
        """Keeps only each weight's latest pass."""
        for probe in self.probes.values():
            del probe.passes[:-1]
        self.held = 0
        if self.runs:
            self.runs.held = 0

    def release(self) -> None:
        """Lets go of finished passes. A loss that the user keeps would hold on to their inputs."""
        for call in self.finished:
            call.examples, call.inputs = 0, UNRECORDED
        self.finished, self.held = WeakSet(), 0
        if self.runs:
            self.runs.release()

    @contextmanager
    def replaying(self, weights: Iterable[Weight], needs: Needs) -> Iterator[list[list[Pass]]]:
        """Sets the recording aside. Yields lists that gather each weight's passes meanwhile."""
        kept = {probe: (probe.needs, probe.passes, probe.count) for probe in self.probes.values()}
        chosen, held, self._replaying = [self.probes[id(weight.parameter)] for weight in weights], self.held, True
        for probe in kept:
            probe.clear()
            probe.ask(needs if probe in chosen else Needs.NOTHING)
        try:
            if self.runs:
                self.runs.listening = False
            yield [probe.passes for probe in chosen]
        finally:
            for probe, (own, probe.passes, probe.count) in kept.items():
                probe.ask(own)
            self.held, self._replaying = held, False
            if self.runs:
                self.runs.listening = True

    def detach(self) -> None:
        self.release()
        self.ask({})
        if self.runs:
            self.runs.detach()
        self.runs = None
