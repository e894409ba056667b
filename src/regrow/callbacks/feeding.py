"""Runs a LightningModule on a batch as its training does, which may not be as `model(batch[0])`."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.models.batches import copy_of
from regrow.models.running import Forward, call_on_inputs, evaluating, swapped, tensor_leaves
from regrow.models.taps import Tap

_ADVICE = (
    "Pass forward=lambda model, batch: ..., or in a config "
    "+callbacks.pruner.forward={_target_:MODULE.FUNCTION,_partial_:true}."
)


class Feeding:
    """Compares what `model(batch[0])` gives the submodules with what they get in the training step that follows."""

    def __init__(self, model: LightningModule, batch: Any) -> None:
        self._model, self._plain, self._real = model, _Inputs(outermost=False), _Inputs(outermost=True)
        self.failure = ""
        try:
            with self._plain.watch(model), evaluating(model), model.trainer.precision_plugin.forward_context():
                call_on_inputs(model, copy_of(batch))
        except Exception as error:
            self.failure = f"model(batch[0]) fails ({error})"

    def start(self) -> None:
        self._real.watch(self._model)

    def stop(self) -> None:
        self._real.hooks.close()

    def forward(self) -> Forward:
        """After the step: the plain call if it feeds the model as the step did, or else the step itself."""
        self.stop()
        real, plain = self._real.first, self._plain.first
        alike = real.keys() <= plain.keys() and all(_equal(real[each], plain[each]) for each in list(real)[:1])
        if alike and not self.failure:
            return call_on_inputs
        if not self._model.automatic_optimization:
            cause = self.failure or "training_step feeds the model otherwise than model(batch[0])"
            raise InputError(f"BCAP cannot run a batch, since {cause}. {_ADVICE}")
        return training_step


def training_step(model: LightningModule, batch: Any) -> object:
    """It logs nothing, and leaves the modules' attributes and buffers as they were."""
    arguments = model.trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), copy_of(batch), 0)
    with _restoring(model), swapped((buffer, buffer.clone()) for buffer in model.buffers()):
        vars(model)["log"] = lambda *_, **__: None
        return model.training_step(*arguments.values())


class _Inputs:
    """The tensors of the `first` call of each submodule that has parameters, until its `hooks` are closed."""

    def __init__(self, outermost: bool) -> None:
        self.first: dict[nn.Module, list[Tensor]] = {}
        self.hooks, self._depth, self._outermost = ExitStack(), 0, outermost

    def watch(self, model: nn.Module) -> ExitStack:
        for module in list(model.modules())[1:]:
            if any(True for _ in module.parameters()) and not isinstance(module, torch.jit.ScriptModule):
                self.hooks.enter_context(module.register_forward_pre_hook(Tap(self._enter), with_kwargs=True))
                self.hooks.enter_context(module.register_forward_hook(Tap(self._leave), always_call=True))
        return self.hooks

    def _enter(self, module: nn.Module, *arguments: Any) -> None:
        if module not in self.first and not (self._outermost and self._depth):
            tensors = tensor_leaves(arguments)
            self.first[module] = copy_of(tensors) if self._outermost else tensors
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth -= 1


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    same = partial(torch.allclose, equal_nan=True)
    return len(first) == len(second) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and same(a.to_dense(), b.to_dense())
        for a, b in zip(first, second, strict=True)
    )


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """The step works on copies of the tensors and lists in which it counts, as torchmetrics do."""
    saved = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module, attributes in saved.items():
            for name, value in attributes.items():
                if not name.startswith("_") and (type(value) is list or type(value) is Tensor):
                    vars(module)[name] = value.clone() if isinstance(value, Tensor) else list(value)
        yield
    finally:
        for module, attributes in saved.items():
            vars(module).clear()
            vars(module).update(attributes)
