"""Fits one of our tasks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from regrow.callbacks import BCAP
from regrow.errors import InputError
from regrow.jobs.building import build, locate
from regrow.jobs.config import Config
from regrow.jobs.fitting import Checkpointer, JobTrainer, fit, make_trainer, trainer_arguments
from regrow.jobs.loggers import Run, logging_to, make_loggers
from regrow.jobs.parts import Part
from regrow.jobs.progress import Progress
from regrow.jobs.recording import Tracker
from regrow.jobs.runner import Rows, Runner
from regrow.jobs.sources import sources_of
from regrow.merging.model import groups_of
from regrow.results.score import Score
from regrow.results.settings import targets_in
from regrow.results.store import Result
from regrow.tasks import Classifier
from regrow.tasks.base import StreamTask, Task
from regrow.tasks.history import History


class TaskRunner(Runner):
    """Streaming tasks run their seeds in one fit, and others in turn. The loggers get one run, of means over seeds."""

    def __init__(self, config: Config, label: str) -> None:
        super().__init__(config, label)
        if not (isinstance(kind := locate("task", config["task"]), type) and issubclass(kind, Task)):
            raise InputError("For your own LightningModule, use task=custom and set task.module._target_.")
        self.together, self.length_keys = issubclass(kind, StreamTask), ("steps", *kind.length_keys)
        self._first = self._task(self.seeds if self.together else self.seeds[:1])
        self.fingerprint = self._first.fingerprint
        Score.of(config["score"], self._first.metrics)

    def check(self, run: Run) -> torch.device:
        task, callbacks = self._first, self.callbacks()
        trainer = self._trainer(task, callbacks, self.label)
        task.check(trainer)
        self.set_up(callbacks, trainer, task)
        for callback in callbacks:
            if isinstance(callback, BCAP) and isinstance(task, Classifier):
                groups_of(task, task.example_batch, callback.merger, callback.layers, callback.exclude)
        make_loggers(self.config, run)
        self._device = trainer.strategy.root_device
        return self._device

    def inheritance(self, other: Result, theirs: Part, ours: Part) -> dict[Path, Path]:
        """Only the CPU kernels give a seed the same bits among any others, and a user's code may read the length."""
        nodes = targets_in("", {key: self.config[key] for key in ("task", "callbacks")})
        foreign, length = any(sources_of(locate(key, node)) for key, node in nodes), int(other.metrics.step.max())
        on_kernels = self.together and self.config["kernels"] and self._device.type == "cpu" and not foreign
        same_bits = on_kernels or (self.has_our_threads(other) and (not self.together or theirs.seeds == self.seeds))
        all_wanted = theirs.seeds[0] in self.seeds and theirs.seeds[-1] in self.seeds
        goes_on = length < self._first.steps and all_wanted and not foreign and self._first.continues_from(length)
        return {theirs.checkpoint: ours.checkpoint} if same_bits and (length == self._first.steps or goes_on) else {}

    def run(self, parts: Sequence[Part], run: Run, store: Callable[[Rows], None]) -> None:
        with logging_to(self.config, run) as loggers:
            histories, tables, seconds = zip(*(self._fit(part, loggers) for part in parts), strict=True)
            wanted = [seed in self.seeds for part in parts for seed in part.seeds]
            values, first = np.concatenate([each.values() for each in histories], axis=2)[..., wanted], histories[0]
            rows = {name: pd.DataFrame([row for own in tables for row in own[name]]) for name in tables[0]}
            store(Rows(_frame(first, self.seeds, values), rows, torch.stack(seconds).sum(dim=0)))
            if "wiring" in rows:
                _show_wiring(rows["wiring"][rows["wiring"].seed.isin(self.seeds)], run.folder, loggers)
            if parts[0].seeds != self.seeds:
                Tracker(loggers).send(loggers, first.metrics, first.steps, values, first.steps[-1])

    def _fit(self, part: Part, loggers: Sequence[Logger]) -> tuple[History, dict[str, list], torch.Tensor]:
        if self._first.seeds != tuple(part.seeds):
            del self._first  # Two tasks at once might not fit in memory.
            self._first = self._task(part.seeds)
        task, checkpointer = self._first, Checkpointer(part.checkpoint, self.config["checkpoint_seconds"])
        seeds = part.checkpoint.stem.removeprefix("checkpoint").replace("-", " ", 2).strip()
        tracker = Tracker(loggers, seeds and f"{seeds.replace(' ', '_')}/")
        callbacks = [*self.callbacks(), *[tracker] * bool(loggers), checkpointer]
        fit(self._trainer(task, callbacks, f"{self.label} {seeds}".strip()), task, checkpointer)
        tracker.catch_up(task.history, task.steps)
        return task.history, task.tables, checkpointer.elapsed

    def _task(self, seeds: Sequence[int]) -> Task:
        self.free_earlier_fits()
        return build("task", self.config["task"], seeds=list(seeds), steps=self.config["steps"])

    def _trainer(self, task: Task, callbacks: list[Callback], label: str) -> Trainer:
        settings = task.trainer_settings() | trainer_arguments(self.config)
        return make_trainer(callbacks, Progress(label), JobTrainer, **settings)


def _show_wiring(table: pd.DataFrame, folder: Path, loggers: Sequence[Logger]) -> None:
    from regrow.figures import rewiring, style  # Matplotlib is slow to load.

    path = style.save(rewiring.wiring(table), folder / "wiring", ("png",))
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image("wiring", [str(path)])


def _frame(history: History, seeds: Sequence[int], values: np.ndarray) -> pd.DataFrame:
    columns = {name: values[:, place].T.ravel() for place, name in enumerate(history.metrics)}
    index = {"seed": np.repeat(seeds, len(history)), "step": np.tile(history.steps, len(seeds))}
    return pd.DataFrame(index | columns | {"diverged": np.isinf(columns[history.metrics[0]])})
