"""Merging of hidden units during or after training."""

import itertools
from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.optim import LBFGS
from torch.utils.hooks import RemovableHandle

from regrow.callbacks.method import Method, checked, detached, others, require_whole_model
from regrow.errors import InputError, whole
from regrow.merging import Grouped, Merged, Merger
from regrow.merging.model import Forward, call_on_inputs, measure, merge, mergeable
from regrow.models.layers import Selection
from regrow.models.surgery import resize_like
from regrow.schedules import Periodic


class BCAP(Callback):
    """Shrinks fully connected hidden layers (Brantley 2016), after one more pass over the training data.

    It acts after `start` epochs and then every `every` epochs. With `start` alone it acts once, and with
    neither when training ends. `merger` defaults to the slides' grouped search. `forward(model, batch)` runs a
    batch that is not of the form (inputs, ...). `merges` lists what it did.
    """

    version = 1

    def __init__(
        self,
        merger: Merger | None = None,
        every: int | None = None,
        start: int | None = None,
        layers: Selection = None,
        forward: Forward = call_on_inputs,
    ) -> None:
        self.merger = checked("merger", merger or Grouped(), Merger, "bcap or least_squares")
        self.layers, self.forward = layers, forward
        self.start = None if start is None else max(1, whole("start", start, least=0))
        self.schedule = None if every is None else Periodic(every, self.start)
        self.merges: list[Merged] = []
        self._merged_at, self._epoch_length = -1, 0
        self._resizing: RemovableHandle | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_resizing()
        # A checkpoint's weights are loaded before any Callback hears of it.
        self._resizing = pl_module.register_load_state_dict_pre_hook(resize_like)
        if stage != "fit":
            return
        require_whole_model(trainer, "BCAP")
        during = self.schedule or self.start
        spawned = getattr(trainer.strategy, "_start_method", "popen") != "popen"
        if not isinstance(trainer.strategy, SingleDeviceStrategy) and (during or spawned):
            raise InputError(
                "Several processes cannot go on training, or hand back, a model that has shrunk. "
                "Use devices=1, or strategy='ddp' with BCAP at the end of training (no `every` or `start`)."
            )
        if during and others(trainer, Method):
            raise InputError(
                f"{type(others(trainer, Method)[0]).__name__} cannot follow layers that shrink. "
                "Let BCAP act at the end of training (no `every` or `start`)."
            )
        first = self.schedule.first if self.schedule else self.start or 0
        if first > (trainer.max_epochs or -1) > 0:
            raise InputError(
                f"The first merge is after epoch {first}, but training has {trainer.max_epochs}. Lower start."
            )
        if any(isinstance(module, nn.Linear) for module in pl_module.modules()):  # Else `configure_model` is to come.
            mergeable(pl_module, self.layers, self.merger)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_resizing()
        mergeable(pl_module, self.layers, self.merger)
        if (self.schedule or self.start) and any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise InputError("LBFGS cannot follow layers that shrink. Use another optimizer, or merge at the end.")
        self._runs_batches, self._epoch_length = False, 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._epoch_length = max(self._epoch_length, batch_idx + 1)
        if not self._runs_batches:  # Find out now, and not after the last epoch.
            self._runs_batches, self._merged_at = True, -1
            try:
                measure(pl_module, mergeable(pl_module, self.layers, self.merger), [batch], self._forward(trainer))
            except (NotImplementedError, TypeError) as error:
                advice = "Give the model a forward method, or pass forward=lambda model, batch: ..."
                raise InputError(f"BCAP cannot run a batch ({error}). {advice}") from error

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if self.schedule.due(epoch) if self.schedule else epoch == (self.start or trainer.max_epochs):
            self._merge(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self.schedule or self.start):  # After early stopping, or a limit on steps.
            self._merge(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_resizing()

    def state_dict(self) -> dict[str, Any]:
        return {"merges": [list(merged) for merged in self.merges], "merged_at": self._merged_at}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.merges, self._merged_at = [Merged(*merged) for merged in state_dict["merges"]], state_dict["merged_at"]

    def __getstate__(self) -> dict[str, Any]:
        return detached(self, "_resizing")

    def _merge(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._merged_at == trainer.global_step or not self._epoch_length:
            return
        coupled, device = mergeable(pl_module, self.layers, self.merger), pl_module.device

        def batches() -> Any:
            # The epoch's length also ends an endless loader, and honours `limit_train_batches`.
            for batch in itertools.islice(trainer.train_dataloader, self._epoch_length):  # type: ignore[arg-type]
                batch = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
                yield trainer.strategy.batch_to_device(batch, device)

        statistics = measure(pl_module, coupled, batches(), self._forward(trainer), trainer.world_size > 1)
        first_widths = {merged.layer: merged.before for merged in reversed(self.merges)}
        self.merges += merge(coupled, statistics, self.merger, trainer.optimizers, first_widths)
        self._merged_at = trainer.global_step

    def _forward(self, trainer: Trainer) -> Forward:
        def forward(model: nn.Module, batch: Any) -> object:
            with trainer.precision_plugin.forward_context():
                return self.forward(model, batch)

        return forward

    def _stop_resizing(self) -> None:
        if self._resizing:
            self._resizing.remove()
            self._resizing = None
