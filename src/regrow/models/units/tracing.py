"""Watches real runs of a model, to find its units."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from regrow.models.listening import remove_mode
from regrow.models.running import evaluating, swapped, tensor_leaves
from regrow.models.units.flow import Flows
from regrow.models.units.links import couple


class Trace(TorchFunctionMode):
    """Between `start` and `stop` it sees every torch function of this thread, and changes no result."""

    _running = 0
    _eager = ExitStack()

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.flows, self._started = model, Flows(model), False

    def start(self) -> None:
        if not self._started:
            if not Trace._running:  # Compiled code would hide its functions. Two traces may end in either order.
                Trace._eager.enter_context(torch.compiler.set_stance("force_eager"))
            Trace._running, self._started = Trace._running + 1, True
            self.__enter__()

    def stop(self) -> None:
        if self._started:
            remove_mode(self)
            Trace._running, self._started = Trace._running - 1, False
            if not Trace._running:
                Trace._eager.close()

    def run(self, call: Callable[[], Any]) -> "Trace":
        """Calls the model aside, in evaluation and then in training, where it may take other branches."""
        with evaluating(self.model), swapped((buffer, buffer.clone()) for buffer in self.model.buffers()):
            self._watch(call)
            for module in self.model.modules():
                module.training = not isinstance(module, _NormBase)
            with suppress(Exception):  # Training may need arguments that the call does not give.
                self._watch(call)
        return self

    def _watch(self, call: Callable[[], Any]) -> None:
        self.start()
        try:
            outputs = call()
        finally:
            self.stop()
        for output in tensor_leaves(outputs):
            couple(self.flows.of(output).sources, "the model returns them")

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        with torch.no_grad():
            self.flows.follow(function, arguments, keywords or {}, result)
        return result
