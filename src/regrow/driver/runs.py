"""Follows the outermost module calls of a model. What they return are the network's outputs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from regrow.driver.gradients import NO_BACKWARD, backward_id, on_gradient
from regrow.driver.replay import Recording
from regrow.models.running import floating
from regrow.models.taps import Tap

_KEY = "regrow run"


@dataclass(eq=False)
class Run:
    """One call, with gradients enabled, of a module that has parameters and is not inside another call."""

    network: nn.Module
    parameters: frozenset[int]
    recording: Recording | None
    followers: WeakSet["Run"] = field(default_factory=WeakSet)
    """The runs that read its outputs."""


Arrivals = dict[Run, list[Tensor]]
"""The runs that one backward pass reached. Each has its outputs' squared gradients, summed past the first two axes."""


class Runs:
    def __init__(self, model: nn.Module) -> None:
        self.listening, self.replayable = True, False
        self.held = 0
        """The bytes that recordings have taken since `release`."""
        self._skipped: nn.Module | None = None
        self.arrivals: Arrivals = {}
        self.current: Run | None = None
        self._backward, self._latest = NO_BACKWARD, list[Tensor]()
        self._finished: WeakSet[Run] = WeakSet()
        self._parameters = {module: frozenset(map(id, module.parameters())) for module in model.modules()}
        self._handles = []
        for module, held in self._parameters.items():
            # To call DDP again would reach other ranks, and Fabric's wrapper would refuse our backward pass.
            if held and not (isinstance(module, DistributedDataParallel) or "_forward_module" in module._modules):
                self._handles.append(module.register_forward_pre_hook(Tap(self._enter), with_kwargs=True))
                self._handles.append(module.register_forward_hook(Tap(self._leave), always_call=True))

    def skip_next_call(self, module: nn.Module) -> None:
        self._skipped = module

    def release(self) -> None:
        """A loss that the user keeps holds on to its runs."""
        for run in self._finished:
            run.recording = None
        self.arrivals, self.held = {}, 0

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, network: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if network is self._skipped:
            self._skipped = None
        elif self.listening and not self.current and torch.is_grad_enabled() and backward_id() == NO_BACKWARD:
            recording = Recording(network, arguments, keywords) if self.replayable else None
            self.current = Run(network, self._parameters[network], recording)
            for source in _sources(floating((arguments, keywords))):
                source.followers.add(self.current)

    def _leave(self, network: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if not (self.listening and (run := self.current)):
            return
        tensors = [tensor for tensor in floating(output) if tensor.grad_fn]
        # A network may return only its loss, or a distribution. Its last layer's outputs then stand in.
        self._latest = [tensor for tensor in tensors if tensor.dim()] or self._latest
        if network is not run.network:
            return
        outputs, self.current, self._latest = self._latest, None, []
        if run.recording:
            run.recording.keep(output)
            self.held += run.recording.nbytes
        for tensor in outputs:
            on_gradient(tensor, partial(self._arrive, run), may_copy=False)
        for tensor in *outputs, *tensors:
            tensor.grad_fn.metadata[_KEY] = run  # type: ignore[union-attr, index]

    def _arrive(self, run: Run, gradient: Tensor) -> None:
        if (backward := backward_id()) != self._backward:
            self.arrivals, self._backward = {}, backward
        squares = gradient.float().square()
        self._finished.add(run)
        self.arrivals.setdefault(run, []).append(squares.flatten(2).sum(dim=2) if squares.dim() > 2 else squares)


def downstream(runs: Collection[Run]) -> set[Run]:
    """All that read their outputs, directly or through other runs."""
    found: set[Run] = set()
    open_runs = list(runs)
    while open_runs:
        fresh = [run for run in open_runs.pop().followers if run not in found]
        found.update(fresh)
        open_runs += fresh
    return found


def gradient_lengths(runs: Collection[Run], arrivals: Arrivals, examples: int) -> Tensor | None:
    """[examples]: |dL/df| over the outputs f in which `runs` end. None if no gradient reached any."""
    # A layer that reentrant checkpointing runs again inside the backward pass is in no run.
    reached = (downstream(runs) & arrivals.keys()).union(runs or arrivals)
    last = [run for run in arrivals if run in reached and reached.isdisjoint(run.followers)]
    parts = [_by_example(squares, examples) for run in last for squares in arrivals[run]]
    return torch.stack(parts).sum(dim=0).sqrt() if parts else None


def _by_example(squares: Tensor, examples: int) -> Tensor:
    """The outputs may have the sequence first, or have joined or split the examples' axis."""
    if len(squares) != examples and squares.shape[1:] == (examples,):
        return squares.sum(dim=0)
    if len(squares) % examples == 0:
        return squares.reshape(examples, -1).sum(dim=1)
    if examples % len(squares) == 0:
        return squares.reshape(len(squares), -1).sum(dim=1).repeat_interleave(examples // len(squares))
    return (squares.sum() / examples).expand(examples)


def _sources(tensors: list[Tensor]) -> Iterator[Run]:
    """The runs from whose outputs the tensors were computed."""
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if _KEY in node.metadata:
                yield node.metadata[_KEY]
            else:
                nodes += [earlier for earlier, _ in node.next_functions]
