"""Merging of hidden units during or after training."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim import LBFGS
from torch.utils.hooks import RemovableHandle

from regrow.callbacks import lightning
from regrow.callbacks.feeding import Feeding
from regrow.callbacks.trainer import MethodCallback, while_layers_shrink
from regrow.engine.events import Events
from regrow.engine.schedules import Periodic
from regrow.errors import InputError, SettingWarning, checked, whole
from regrow.merging import LeastSquares, Merged, Merger
from regrow.merging.applying import Merging
from regrow.merging.calibration import Calibration
from regrow.merging.model import mergeable, runner
from regrow.merging.stages import Shrinking
from regrow.models.averages import averages_of
from regrow.models.batches import copy_of
from regrow.models.coverage import Coverage
from regrow.models.layers import Selection, selected
from regrow.models.products import is_layer
from regrow.models.running import Forward, call_on_inputs
from regrow.models.surgery import resize_like
from regrow.models.taps import Tap
from regrow.models.units.groups import UnitGroup
from regrow.models.units.tracing import Trace

if TYPE_CHECKING:
    import pandas as pd

_TRANSIENT = "_resizing", "_trace", "_feeding", "_batch"


class BCAP(Callback):
    """Shrinks hidden layers by merging units (Brantley 2016), after one more pass over the data.

    A removed unit j is taken to be a combination h_j = sum_i a_ji * h_i of those that stay, which then gain
    a_ji times its outgoing weights. With neither `every` nor `start`, it acts once, as training ends.
    `merges` lists each layer's widths and errors, and `history` the units that went.

    Args:
        merger: Chooses the units and the factors a. By default `LeastSquares()`. `Grouped()` is Brantley's search.
        every: Epochs between merges.
        start: The epochs before the first merge. Alone, it asks for one merge.
        layers: Names, patterns or types. By default, all hidden layers that an optimizer trains, as for `merge_units`.
        forward: `forward(model, batch)` runs a batch. By default that is `model(batch[0])`, or `training_step` in
            evaluation mode if the first step feeds the model anything else. Manual optimization must then give one.
        exclude: Names, patterns or types of layers whose units stay.

    Example:
        >>> bcap = BCAP(LeastSquares(widths=[9]))
        >>> fit(model, bcap)
        >>> model[0].out_features, bcap.merges[0].before
        (9, 16)
    """

    version = 1

    def __init__(
        self,
        merger: Merger | None = None,
        every: int | None = None,
        start: int | None = None,
        layers: Selection = None,
        forward: Forward | None = None,
        exclude: Selection = None,
    ) -> None:
        self.merger = checked("merger", merger or LeastSquares(), Merger, "bcap or least_squares")
        self.layers, self.exclude, self.forward = layers, exclude, forward
        self.coverage: dict[str, str] = {}
        self._trace: Trace | None = None
        self._feeding: Feeding | None = None
        self._groups: list[UnitGroup] = []
        self.start = None if start is None else max(1, whole("start", start, least=0))
        self.schedule = None if every is None else Periodic(every, self.start)
        self.merges: list[Merged] = []
        self.events, self._merged_at, self._epoch_length = Events(), -1, 0
        self._resizing: RemovableHandle | None = None

    @property
    def history(self) -> "pd.DataFrame":
        """As the other Callbacks have it. Steps are the Trainer's `global_step`."""
        return self.events.table()

    @property
    def _first_epoch(self) -> int:
        """The epochs before the first merge, or 0 if it merges only as training ends."""
        return self.schedule.first if self.schedule else self.start or 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_resizing()
        # A checkpoint's weights are loaded before any Callback hears of it.
        self._resizing = pl_module.register_load_state_dict_pre_hook(Tap(partial(_resize_with_averages, trainer)))
        if stage != "fit":
            return
        lightning.require_whole_model(trainer, "BCAP")
        first = self._first_epoch
        spawned = getattr(trainer.strategy, "_start_method", "popen") != "popen"
        if not isinstance(trainer.strategy, SingleDeviceStrategy) and (first or spawned):
            raise InputError(
                "Several processes cannot go on training, or hand back, a model that has shrunk. "
                "Use devices=1, or strategy='ddp' with BCAP at the end of training (no `every` or `start`)."
            )
        if first and lightning.callbacks(trainer, MethodCallback):
            raise InputError(
                f"{type(lightning.callbacks(trainer, MethodCallback)[0]).__name__} cannot follow layers that shrink. "
                "Let BCAP act at the end of training (no `every` or `start`)."
            )
        if first > (trainer.max_epochs or -1) > 0:
            raise InputError(
                f"The first merge is after epoch {first}, but training has {trainer.max_epochs}. Lower start."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_resizing()
        selected(pl_module, self.layers, self.exclude, is_layer)
        if self._first_epoch and any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise InputError("LBFGS cannot follow layers that shrink. Use another optimizer, or merge at the end.")
        self._groups, self._epoch_length = [], 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._epoch_length = max(self._epoch_length, batch_idx + 1)
        if self._groups or self._trace:
            return
        self._merged_at, self._batch, self._trace = -1, copy_of(batch), Trace(pl_module)
        self._feed: Forward = self.forward or call_on_inputs
        self._feeding = None if self.forward else Feeding(pl_module, batch)
        if not (self._feeding and self._feeding.failure):
            self._find_groups(trainer, self._trace.run(self._runner(trainer)))  # Refuse now, before any training.
        if self._feeding:
            self._feeding.start()
        self._trace.start()  # The training step may show more readers.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Before the last validation and checkpoint, which come after it in the list of Callbacks."""
        if self._trace:
            self._learn_from_first_step(trainer, self._trace)
        last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if not self._first_epoch and (last_epoch or 0 <= trainer.max_steps <= trainer.global_step):
            self._merge(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if self.schedule.due(epoch) if self.schedule else epoch == (self.start or trainer.max_epochs):
            self._merge(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._first_epoch:
            late = self._merge(trainer)  # The end was not foreseen, as after early stopping.
            for saver in lightning.callbacks(trainer, ModelCheckpoint) if self._epoch_length else ():
                if late or saver._last_global_step_saved < trainer.global_step:
                    _save_merged(trainer, saver)
        elif not self.merges:
            message = f"BCAP never acts: its first merge is after epoch {self._first_epoch}, and training ended before."
            warnings.warn(f"{message} Lower `start` or `every`.", SettingWarning, stacklevel=1)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop_watching()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_resizing()

    def state_dict(self) -> dict[str, Any]:
        return {
            "merges": [list(merged) for merged in self.merges],
            "merged_at": self._merged_at,
            "events": self.events.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.merges, self._merged_at = [Merged(*merged) for merged in state_dict["merges"]], state_dict["merged_at"]
        self.events.load_state_dict(state_dict.get("events", []))

    def __getstate__(self) -> dict[str, Any]:
        return lightning.without_loggers(vars(self)) | dict.fromkeys(_TRANSIENT) | {"_groups": []}

    def _learn_from_first_step(self, trainer: Trainer, trace: Trace) -> None:
        trace.stop()
        if self._feeding and (feed := self._feeding.forward()) is not self._feed:
            self._feed = feed
            trace.run(self._runner(trainer))
        self._find_groups(trainer, trace).announce("BCAP")
        self._stop_watching()

    def _find_groups(self, trainer: Trainer, trace: Trace) -> Coverage:
        choice = self.layers, self.exclude
        self._groups, coverage = mergeable(trace, self._runner(trainer), choice, self.merger, trainer.optimizers)
        self.coverage = coverage.as_dict()
        return coverage

    def _runner(self, trainer: Trainer) -> Callable[[], object]:
        return runner(trainer.lightning_module, self._batch, self._forward(trainer))

    def _stop_watching(self) -> None:
        for watcher in self._trace, self._feeding:
            if watcher:
                watcher.stop()
        self._trace = self._feeding = self._batch = None

    def _merge(self, trainer: Trainer) -> bool:
        if self._merged_at == trainer.global_step or not self._epoch_length:
            return False
        model, on_merge = trainer.lightning_module, partial(self.events.add_units, trainer.global_step, replaced=False)
        first_widths = {merged.layer: merged.before for merged in reversed(self.merges)}
        with while_layers_shrink(trainer):
            self.merges += Shrinking(
                Calibration(model, self._forward(trainer), self._groups),
                Merging(self._groups, self.merger, trainer.optimizers, first_widths, on_merge),
                partial(self._batches, trainer),
                averages_of(model, lightning.averages(trainer)),
                distributed=trainer.world_size > 1,
            ).carry_out()
        self._merged_at = trainer.global_step
        self._log(trainer)
        return True

    def _batches(self, trainer: Trainer) -> Iterator[Any]:
        """The epoch's length also ends an endless loader, and honours `limit_train_batches`."""
        model = trainer.lightning_module
        for batch in itertools.islice(trainer.train_dataloader, self._epoch_length):  # type: ignore[arg-type]
            batch = model._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            yield trainer.strategy.batch_to_device(batch, model.device)

    def _log(self, trainer: Trainer) -> None:
        if not lightning.callbacks(trainer, MethodCallback):  # Their engine counts the parameters.
            count = sum(parameter.numel() for parameter in trainer.lightning_module.parameters())
            lightning.log(trainer, {"regrow/parameters": count})

    def _forward(self, trainer: Trainer) -> Forward:
        def forward(model: nn.Module, batch: Any) -> object:
            with trainer.precision_plugin.forward_context():
                return self._feed(model, batch)

        return forward

    def _stop_resizing(self) -> None:
        if self._resizing:
            self._resizing.remove()
            self._resizing = None


def _resize_with_averages(
    trainer: Trainer, model: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    for module in model, *lightning.averages(trainer):
        resize_like(module, state_dict, prefix)


def _save_merged(trainer: Trainer, saver: ModelCheckpoint) -> None:
    """Rewrites the checkpoints that stand for the latest state. One that a score has chosen stays as it was scored."""
    latest = saver.monitor is None and saver._last_global_step_saved == trainer.global_step
    paths = [path for path in (saver.best_model_path if latest else "", saver.last_model_path) if path]
    for path in paths or ([f"{saver.dirpath}/merged.ckpt"] if saver.save_top_k else []):
        trainer.save_checkpoint(path, saver.save_weights_only)
