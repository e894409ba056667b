"""Records what a model's layers meet in training.

A forward pass counts for a weight only once a backward pass has given that weight a gradient, and only while that
gradient is kept. So the order in which a loop runs its passes, and whatever else it runs, make no difference.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regrow.driver.gradients import NO_BACKWARD, backward_id, on_gradient
from regrow.driver.runs import Arrivals, Run, Runs
from regrow.models.layers import Layer, Weight
from regrow.models.running import unfrozen
from regrow.models.taps import Tap
from regrow.views import Needs

_UNRECORDED = torch.empty(0)


@dataclass(eq=False)
class Call:
    """One use of a layer. Its tensors have the examples first, and are empty unless they are needed."""

    layer: Layer
    examples: int
    inputs: Tensor = _UNRECORDED
    gradient: Tensor = _UNRECORDED


@dataclass
class Pass:
    """One weight's share of one backward pass. `scale` turns its gradients into those of the batch's mean loss."""

    calls: list[Call] = field(default_factory=list)
    weight_gradient: Tensor | None = None
    arrivals: Arrivals = field(default_factory=dict)
    scale: float = 1.0
    differentiated: bool = True


class Probe:
    """Listens to one weight. `count` is of its passes since its gradient was cleared; `passes` may hold fewer."""

    def __init__(self, weight: Weight, recorder: "Recorder", frozen: bool) -> None:
        self.weight, self._recorder, self._frozen = weight, recorder, frozen
        self.needs, self.count, self.ran, self.seen, self.differentiated = Needs.NOTHING, 0, False, False, False
        self.passes: list[Pass] = []
        self._arrived: list[Call] = []
        self._backward, self._stamp = NO_BACKWARD, (0, 0)
        with unfrozen([weight.parameter]):
            self.handles = [
                weight.parameter.register_hook(self._complete),
                weight.parameter.register_post_accumulate_grad_hook(self._note_gradient),
            ]
        self.hears_calls = False

    @property
    def edited(self) -> bool:
        """Whether the weight's gradient is other than the last backward pass left it."""
        gradient = self.weight.parameter.grad
        return gradient is None or (gradient.data_ptr(), gradient._version) != self._stamp

    def ask(self, needs: Needs) -> None:
        self.needs = needs
        self._keeps = [flag in needs for flag in (Needs.INPUTS, Needs.GRADIENTS, Needs.WEIGHT_GRADIENTS)]
        if needs & ~Needs.WEIGHT_GRADIENTS and not self.hears_calls:
            layers = (owner for owner in self.weight.owners if isinstance(owner, Layer))
            self.handles += [layer.register_forward_hook(Tap(self._record)) for layer in layers]
            self.hears_calls = True

    def clear(self) -> None:
        self.passes, self.count = [], 0

    def _record(self, layer: Layer, arguments: tuple[Any, ...], output: Tensor) -> Tensor | None:
        self.ran, recorder, learns = True, self._recorder, self.weight.parameter.requires_grad
        if not (torch.is_grad_enabled() and arguments and self.needs and (learns or self._frozen)):
            return None
        recorder.make_room()
        order = partial(_examples_first, layer in recorder.sequence_first, layer.weight.dim() <= output.dim())
        inputs = order(arguments[0].detach())
        call = Call(layer, len(inputs))
        if self._keeps[0]:  # A loop may fill the same tensor with its next batch before the step ends.
            call.inputs = inputs if arguments[0].requires_grad else inputs.clone()
        if not learns:
            self._add_frozen(call)
            return None
        return on_gradient(output, partial(self._arrive, call, order)) if output.requires_grad else None

    def _add_frozen(self, call: Call) -> None:
        """No backward pass will come, so all calls of a step make one pass."""
        self.passes, self.seen, runs = self.passes or [Pass(differentiated=False)], True, self._recorder.runs
        self.passes[-1].calls.append(call)
        if runs and runs.current:
            self.passes[-1].arrivals.setdefault(runs.current, [])
        self._recorder.held += call.inputs.nbytes

    def _arrive(self, call: Call, order: Callable[[Tensor], Tensor], gradient: Tensor) -> None:
        if (backward := backward_id()) != self._backward:
            self._arrived, self._backward = [], backward
        if call.examples:
            self._recorder.finished.add(call)
            self._arrived.append(
                Call(call.layer, call.examples, call.inputs, order(gradient) if self._keeps[1] else _UNRECORDED)
            )

    def _complete(self, gradient: Tensor | None) -> None:
        calls, self._arrived = self._arrived[::-1] if self._backward == backward_id() else [], []
        if gradient is None or not self.needs:
            return
        if self.count and self._was_cleared():
            self.clear()
        runs, self.seen, self.differentiated = self._recorder.runs, self.seen or bool(calls), True
        # Autograd may make this very memory the weight's `grad`, which is then masked, summed and clipped in place.
        self.passes.append(
            Pass(calls, gradient.detach().clone() if self._keeps[2] else None, runs.arrivals if runs else {})
        )
        self.count += 1
        self._recorder.held += self._keeps[2] * gradient.nbytes + sum(
            c.inputs.nbytes + c.gradient.nbytes for c in calls
        )

    def _note_gradient(self, parameter: Tensor) -> None:
        self._stamp = parameter.grad.data_ptr(), parameter.grad._version  # type: ignore[union-attr]

    def _was_cleared(self) -> bool:
        """A gradient may also be zero by itself."""
        gradient = self.weight.parameter.grad
        return gradient is None or (self.edited and not gradient.any())


class Recorder:
    """`probes` has one for each parameter's id that anyone has asked about.

    `spill` is called, as a forward pass begins, once more than `ROOM` bytes of earlier passes are held.
    """

    ROOM = 2**28

    def __init__(self, model: nn.Module, spill: Callable[[], None]) -> None:
        self.model, self._spill, self.held = model, spill, 0
        self.probes: dict[int, Probe] = {}
        self.runs: Runs | None = None
        self.finished: WeakSet[Call] = WeakSet()
        self.replays_exactly: bool | None = None
        self.sequence_first = {
            layer
            for module in model.modules()
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
            for layer in (module.linear1, module.linear2)
            if not module.self_attn.batch_first
        }
        self._replaying = False

    def ask(self, wanted: Mapping[int, tuple[Weight, Needs, bool]]) -> None:
        """For each parameter's id: the weight, what to record for it from now on, and whether it is frozen."""
        hooks, everything = self._hook_count(), Needs.NOTHING
        for key, (weight, needs, frozen) in wanted.items():
            if needs and key not in self.probes:
                self.probes[key] = Probe(weight, self, frozen)
            if key in self.probes:
                self.probes[key].ask(needs)
            everything |= needs
        if everything & (Needs.OUTPUTS | Needs.REPLAY):
            self.runs = self.runs or Runs(self.model)
            self.runs.replayable = Needs.REPLAY in everything
        if self._hook_count() > hooks and _is_compiled(self.model):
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
            call.examples, call.inputs = 0, _UNRECORDED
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
        handles: list[RemovableHandle] = [handle for probe in self.probes.values() for handle in probe.handles]
        for handle in handles:
            handle.remove()
        if self.runs:
            self.runs.detach()
        self.probes, self.runs = {}, None

    def _hook_count(self) -> int:
        return sum(probe.hears_calls for probe in self.probes.values()) + bool(self.runs)


def runs_of(recorded: Pass, weight: Weight) -> list[Run]:
    return [run for run in recorded.arrivals if id(weight.parameter) in run.parameters]


def _examples_first(sequence_first: bool, batched: bool, tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1) if sequence_first and tensor.dim() == 3 else tensor if batched else tensor[None]


def _is_compiled(model: nn.Module) -> bool:
    wrappers = (hasattr(module, "_orig_mod") or module._compiled_call_impl for module in model.modules())
    return bool(getattr(model, "_compiler_ctx", None)) or any(wrappers)
