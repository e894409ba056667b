"""The methods in a plain PyTorch loop."""

from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from regrow.driver import Driver
from regrow.engine import Method, events
from regrow.engine.engine import kind_of
from regrow.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


class Attachment:
    """What `attach` returns. Leaving its `with` block, or `detach`, ends the run.

    Example:
        >>> run = regrow.attach(model, optimizer, WeightPruner(Magnitude(), every=1, amount=16))
        >>> model(torch.ones(8, 8)).sum().backward()
        >>> optimizer.step()
        >>> run.detach()
        >>> run.metrics()["regrow/sparsity"], int(run.history.removed.sum())
        (0.1, 16)
    """

    def __init__(self, start: Callable[[Mapping[str, Any] | None], Driver]) -> None:
        self._start, self._driver, self._attached = start, start(None), True

    def metrics(self) -> dict[str, float]:
        """The `regrow/...` values as they are now, for any logger."""
        return self._driver.engine.metrics() if self._attached else dict(self._last_metrics)

    @property
    def history(self) -> "pd.DataFrame":
        """The latest events of all the Callbacks, as one table."""
        return events.table(row for method in self._driver.engine.methods for row in method.events.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Masks, traces, ages and counts. As with a module's, its tensors are the live ones until they are saved."""
        return self._driver.engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carries on from `state_dict`. Load the model's and the optimizer's states first."""
        if not self._attached:
            raise InputError("This run has ended. Load the state inside the `with` block.")
        kinds = {type(method).__name__ for method in self._driver.engine.methods}
        if not kinds & set(map(kind_of, state_dict)):
            raise InputError(f"This is no state of a {' or '.join(sorted(kinds))}. Pass what `run.state_dict()` gave.")
        self._driver.detach()
        try:
            self._driver = self._start(state_dict)
        except InputError:
            self._driver = self._start(None)
            raise

    def detach(self) -> None:
        """Removes all hooks, and warns of anything that the run was too short for."""
        self._end(finished=True)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._end(finished=error is None)

    def _end(self, finished: bool) -> None:
        if self._attached:
            self._last_metrics, self._attached = self.metrics(), False
            try:
                if finished:
                    self._driver.finish()
            finally:
                self._driver.detach()


def attach(
    model: nn.Module,
    optimizers: Optimizer | Sequence[Optimizer],
    *callbacks: Method,
    averages: nn.Module | Sequence[nn.Module] = (),
) -> Attachment:
    """Runs Callbacks on a model that any loop trains. They give the same weights as in a Trainer.

    The loop needs no other change: AMP, gradient accumulation and DDP are noticed. Call it once the model is on its
    device and has its weights, and under DDP on every rank.

    Args:
        model: Holds all the layers. Put several networks in an `nn.ModuleDict`.
        optimizers: One, or a list. A step ends once each that trains a chosen layer has stepped.
        callbacks: Any of `WeightPruner`, `GenerateAndTest`, `Decorrelator`, `Reinitializer` and `regrow.optimizers`.
        averages: Copies of the model or of its modules, such as an EMA, which follow each change.

    Example:
        >>> pruner = WeightPruner(Gradient(decay=0.9), every=1, sparsity=0.8, end=4)
        >>> with regrow.attach(model, optimizer, pruner) as run:
        ...     for inputs, targets in loader:
        ...         optimizer.zero_grad()
        ...         nn.functional.mse_loss(model(inputs), targets).backward()
        ...         optimizer.step()
        >>> run.metrics()["regrow/sparsity"]
        0.8
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model must be one nn.Module, not a {type(model).__name__}. Put several in an nn.ModuleDict."
        )
    if not callbacks:
        raise InputError("attach needs a Callback, as in attach(model, optimizer, WeightPruner(...)).")
    if wrong := [type(callback).__name__ for callback in callbacks if not isinstance(callback, Method)]:
        raise InputError(
            f"attach takes regrow's Callbacks, such as WeightPruner, each as an argument, and no {wrong[0]}. "
            "In place of BCAP, call merge_units after the run."
        )
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    if sharded or any(isinstance(module, DataParallel | FullyShardedDataParallel) for module in model.modules()):
        raise InputError("The Callbacks need whole weights in one place. Use DistributedDataParallel.")
    unwrapped = [_unwrapped(each) for each in (optimizers if isinstance(optimizers, Sequence) else [optimizers])]
    if not unwrapped:
        raise InputError("attach needs an optimizer, whose updates are the steps.")

    def start(saved: Mapping[str, Any] | None) -> Driver:
        driver = Driver(model, unwrapped, callbacks, saved, averages, _ranks(model))
        driver.begin()
        return driver

    return Attachment(start)


def _unwrapped(optimizer: Any) -> Optimizer:
    """Lightning, Fabric and Accelerate each wrap the optimizer that really steps."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"{type(optimizer).__name__} is no torch optimizer. Call attach(model, optimizer, callback).")
    return optimizer


def _ranks(model: nn.Module) -> torch.distributed.ProcessGroup | None:
    if not torch.distributed.is_initialized():
        return None
    wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
    group = next((wrapper.process_group for wrapper in wrappers), torch.distributed.group.WORLD)
    return group if group and group.size() > 1 else None
