"""What the command line needs of a task, and the loop that the streaming tasks share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from regrow.data.positions import Positions
from regrow.engine.schedules import Periodic
from regrow.errors import InputError, whole
from regrow.ops.backend import trace_dtype
from regrow.streams.network import Stream
from regrow.tasks.history import History
from regrow.tasks.memory import require_memory

_SHORT_WINDOWS, _BATCH_STEPS = 16, 1000
"""A batch ends after this many windows or steps. Lightning's cost is then small, and a signal is handled soon."""


def require_one_device(trainer: Trainer, name: str) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        raise InputError(
            f"{name} runs on one device. Use trainer.devices=1 and the default strategy, "
            "and fill more devices with a launcher such as hydra/launcher=joblib."
        )


class Task(LightningModule):
    """`position` counts the examples that each seed has seen, out of `steps`."""

    version = 1
    metrics: tuple[str, ...]
    fingerprint = ""
    """Names the data that the task has read."""
    length_keys: tuple[str, ...] = ()
    """The keys that set `steps` in other units."""

    def __init__(self, seeds: Sequence[int], steps: int) -> None:
        super().__init__()
        self.seeds, self.steps, self.position = tuple(seeds), whole("steps", steps), 0
        self.history = History(self.metrics, self.seeds)
        self.tables: dict[str, list[dict[str, Any]]] = {}
        """Rows of any further results, by the name of their file."""

    def trainer_settings(self) -> dict[str, Any]:
        """Arguments with which a Trainer runs the task to its end."""
        raise NotImplementedError

    def check(self, trainer: Trainer) -> None:
        """Refuses a Trainer that cannot run the task."""
        require_one_device(trainer, type(self).__name__)

    def continues_from(self, steps: int) -> bool:
        """Whether a run that ended after `steps` left the state that this longer one has there."""
        return False

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        """The network of a checkpoint's `index`th seed, in torch's own layers. `settings` are the task's arguments."""
        raise InputError("This task does not say how to make a plain network of its state.")

    def setup(self, stage: str) -> None:
        self.check(self.trainer)

    def get_extra_state(self) -> dict[str, Any]:
        return {"position": self.position, "history": self.history.state_dict(), "tables": self.tables}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.position, self.tables = state["position"], state["tables"]
        self.history.load_state_dict(state["history"])


class StreamTask(Task, Stream):
    """Runs all its seeds at once, a window of the stream at a time.

    A window ends at the next row of metrics, at the engine's next event, or after `window` steps. Rows fall every
    `log_every` steps, in phase with `log_start`. A Lightning batch is a window, or several short ones.
    """

    tail = 1000
    """A row measures this many steps before it, or all since the last row if those are fewer."""

    def __init__(
        self, seeds: Sequence[int], steps: int, window: int, log_every: int, log_start: int | None = None
    ) -> None:
        super().__init__(seeds, steps)
        self.automatic_optimization = False
        self.window = whole("window", window)
        grid = Periodic(log_every, log_start)
        self._rows = Periodic(grid.every, grid.first % grid.every)
        self._tail_sums: dict[str, Tensor] = {}
        values = self._rows.count(self.steps) * (len(self.metrics) + 2) * len(self.seeds)
        require_memory(40 * values, "Lower steps or runs, or raise task.log_every.")

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        """Takes the window's steps, and returns [S, len(measured)] values whose means the next row needs."""
        raise NotImplementedError

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        """A row of metrics, before any event at this step."""
        raise NotImplementedError

    def trainer_settings(self) -> dict[str, Any]:
        return {"max_epochs": 1}

    def configure_optimizers(self) -> None:
        return None

    def check(self, trainer: Trainer) -> None:
        super().check(trainer)
        if trainer.precision != "32-true":
            raise InputError(f"{type(self).__name__} computes in float32. Use trainer.precision=32-true.")

    def continues_from(self, steps: int) -> bool:
        """Only from a row's step, where its window would end anyway."""
        return self._rows.due(steps)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["state_dict"]["_extra_state"]["position"] < self.steps:
            checkpoint.pop("loops", None)  # A shorter run has used up the one epoch, and `position` says all.

    def train_dataloader(self) -> Positions:
        return Positions(lambda: self.position, self.steps)

    def transfer_batch_to_device(self, batch: int, device: torch.device, dataloader_idx: int) -> int:
        return batch

    def training_step(self, start: int) -> None:
        for _ in range(_SHORT_WINDOWS):
            self._take(range(self.position, self._next_stop()))
            if self.engine:
                self.engine.observe()
                self.engine.act()
            if self.position >= min(start + _BATCH_STEPS, self.steps):
                return

    def _take(self, window: range) -> None:
        row = min(self._rows.next_event(window.start), self.steps)
        tail_start = max(row - self.tail, self.history.steps[-1] if self.history.steps else 0)
        measured = range(min(max(tail_start, window.start), window.stop), window.stop)
        for name, values in self.advance(window, measured).items():
            total = values.to(trace_dtype(self.device)).sum(dim=1).cpu()
            self._tail_sums[name] = total + self._tail_sums[name] if name in self._tail_sums else total
        self.position = window.stop
        if self.position == row:
            self.history.add(row, **self.measure({name: s / (row - tail_start) for name, s in self._tail_sums.items()}))
            self._tail_sums = {}

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"tail_sums": self._tail_sums}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._tail_sums = dict(state["tail_sums"])

    def _next_stop(self) -> int:
        start = self.position
        events = self.engine.next_events(start) if self.engine else ()
        return min(start + self.window, self._rows.next_event(start), self.steps, *events)
