"""Learns of steps from the optimizers' own hooks, which every training loop sets off."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

from torch.amp import GradScaler
from torch.optim import Optimizer

from regrow.models.layers import parameters_of
from regrow.models.taps import Tap

_SCALER_STEP = GradScaler.step.__code__
PATIENCE = 100
"""Updates of the others, after which an optimizer that has never stepped is no longer waited for."""


class Listener(Protocol):
    def before_update(self, optimizer: Optimizer, loss_scale: float, ends_step: bool) -> None:
        """The gradients are complete, and the optimizer's weights are as the examples met them."""

    def after_update(self, optimizer: Optimizer, ends_step: bool) -> None: ...

    def stop_waiting(self, optimizer: Optimizer) -> None: ...


class Steps:
    """A step ends once each optimizer that trains a `watched` parameter has stepped, and has not overflowed.

    One is not waited for while another repeats its work, as when LBFGS takes over from Adam.
    """

    def __init__(self, optimizers: Sequence[Optimizer], watched: set[int], listener: Listener) -> None:
        self._listener = listener
        self._optimizers = optimizers
        self.watch(watched)
        self.updates = 0
        """Since the last step ended."""
        self._stepped: set[Optimizer] = set()
        self._ever: set[Optimizer] = set()
        self._resting: set[Optimizer] = set()
        self._updating: dict[Optimizer, bool] = {}
        self._handles = [optimizer.register_step_pre_hook(Tap(self._enter)) for optimizer in optimizers]
        self._handles += [optimizer.register_step_post_hook(Tap(self._leave)) for optimizer in optimizers]

    def watch(self, watched: set[int]) -> None:
        held = {optimizer: watched & set(map(id, parameters_of(optimizer))) for optimizer in self._optimizers}
        self.awaited = {optimizer: ids for optimizer, ids in held.items() if ids} or held

    def missing(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.awaited if optimizer not in self._stepped | self._resting]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # A subclass's step may call its parent's, and so set off the hooks twice.
        if optimizer in self._updating or bool(getattr(optimizer, "found_inf", False)):
            return None
        closure: Callable[..., Any] | None = keywords.get("closure", arguments[1] if arguments[1:] else None)
        loss_scale = _loss_scale()
        if not callable(closure):
            self._ready(optimizer, loss_scale)
            return None

        def closure_then_ready(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            if optimizer not in self._updating:  # A line search calls it again, on other weights.
                self._ready(optimizer, loss_scale)
            return loss

        if "closure" in keywords:
            return arguments, keywords | {"closure": closure_then_ready}
        return (arguments[0], closure_then_ready, *arguments[2:]), keywords

    def _ready(self, optimizer: Optimizer, loss_scale: float) -> None:
        ends_step = optimizer in self.awaited and self._completes_step(optimizer)
        self._listener.before_update(optimizer, loss_scale, ends_step)
        self._updating[optimizer] = ends_step

    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._listener.after_update(optimizer, self._updating.pop(optimizer, False))

    def _completes_step(self, optimizer: Optimizer) -> bool:
        repeats = optimizer in self._stepped
        self._stepped.add(optimizer)
        self._ever.add(optimizer)
        self._resting.discard(optimizer)
        if repeats:
            covered = set().union(*(self.awaited[each] for each in self._stepped))
            self._resting.update(each for each in self.missing() if self.awaited[each] <= covered)
        if self.updates >= PATIENCE:
            for late in (each for each in self.missing() if each not in self._ever):
                self._resting.add(late)
                self._listener.stop_waiting(late)
        if self.missing():
            self.updates += 1
            return False
        self._stepped, self.updates = set(), 0
        return True


def _loss_scale() -> float:
    """That of the GradScaler that is calling `optimizer.step`. It has no hook, and a loop need not hand it to us."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _SCALER_STEP:
        frame = frame.f_back
    return frame.f_locals["self"].get_scale() if frame else 1.0
