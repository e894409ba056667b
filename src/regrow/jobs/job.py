"""One job, from its config to its results folder."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from hydra.utils import get_class
from lightning import Callback, Trainer

from regrow.callbacks import BCAP
from regrow.errors import InputError
from regrow.jobs import identity
from regrow.jobs.config import Config, build, without
from regrow.jobs.fitting import Checkpointer, fit, make_trainer
from regrow.jobs.tracking import Tracker
from regrow.merging.model import groups_of
from regrow.ops import use_kernels
from regrow.ops.regression import blas_threads
from regrow.results.folders import writable
from regrow.results.store import PATHS, Result
from regrow.tasks import Classifier
from regrow.tasks.base import StreamTask, Task
from regrow.tasks.history import History

_DEFAULT_THREADS = min(torch.get_num_threads(), joblib.cpu_count())


class Job:
    """Streaming tasks run all seeds in one fit. Others run them in turn, each with its own checkpoint."""

    def __init__(self, config: Config, name: str) -> None:
        self.config, self.name = config, name
        torch.set_num_threads(config["threads"] or _DEFAULT_THREADS)
        bytes(2**25 - 2**16)  # Once it has freed such a block, glibc stops handing each step's memory back.
        seeds = range(config["seed"], config["seed"] + config["runs"])
        self._callbacks()
        self._logger = build("logger", config["logger"]) if "_target_" in config["logger"] else None
        together = issubclass(get_class(config["task"]["_target_"]), StreamTask)
        self._groups = [list(seeds)] if together else [[seed] for seed in seeds]
        with use_kernels(config["kernels"]):
            self._first_task: Task | None = self._task(self._groups[0])
        self._methods, self._data = identity.method_versions(config), self._first_task.fingerprint
        self.result = Result(Path(config["results_dir"]) / identity.folder_name(config, self._methods, self._data))
        if config["score"]["metric"] not in self._first_task.metrics:
            raise InputError(f"score.metric must be one of {', '.join(self._first_task.metrics)}.")

    def run(self) -> Result:
        if not self.result.finished:
            self._check()
            with self._locked(), use_kernels(self.config["kernels"]), blas_threads(torch.get_num_threads()):
                if not self.result.finished:
                    self._run()
                    return Result(self.result.folder)
        print(f"{self.name}: already finished, in {self.result.folder}", file=sys.stderr)
        return self.result

    def _check(self) -> None:
        """Lets the Callbacks and the Trainer refuse, before the job leaves anything behind."""
        assert self._first_task is not None
        callbacks = self._callbacks()
        trainer = self._trainer(self._first_task, callbacks, self.name)
        self._first_task.check(trainer)
        for callback in callbacks:
            if type(callback).__module__.startswith("regrow."):
                callback.setup(trainer, self._first_task, "fit")
            if isinstance(callback, BCAP) and isinstance(task := self._first_task, Classifier):
                groups_of(task, task.example_batch, callback.merger, callback.layers)
        self._device = trainer.strategy.root_device

    def _run(self) -> None:
        begun = (self.result.folder / "provenance.json").exists()
        identifier = self.result.provenance["run_id"] if begun else secrets.token_hex(6)
        provenance = identity.provenance(self._device) | {"methods": self._methods, "data": self._data}
        provenance["run_id"] = identifier
        self.result.describe(self.config, provenance)
        public = without(self.config, (*PATHS, "logger"))
        with (
            self._logger.run(self.result.folder, identifier, self.name, public)
            if self._logger
            else nullcontext() as run
        ):
            histories, tables, seconds = zip(*(self._fit(seeds, run) for seeds in self._groups), strict=True)
            values, first = np.concatenate([history.values() for history in histories], axis=2), histories[0]
            if run and len(histories) > 1:
                Tracker(run).send(first.metrics, first.steps, values, first.steps[-1])
            spent = zip(
                ("seconds", "cpu_seconds"), torch.stack(seconds).sum(dim=0).round(decimals=2).tolist(), strict=True
            )
            self.result.describe(self.config, provenance | dict(spent))
            rows = {name: pd.DataFrame([row for own in tables for row in own[name]]) for name in tables[0]}
            self.result.finish(_frame(first, [seed for seeds in self._groups for seed in seeds], values), rows)

    def _fit(self, seeds: list[int], run: Any) -> tuple[History, dict[str, Any], torch.Tensor]:
        alone = len(self._groups) == 1
        task, self._first_task = self._first_task or self._task(seeds), None
        path = self.result.folder / ("checkpoint.ckpt" if alone else f"checkpoint-seed-{seeds[0]}.ckpt")
        checkpointer = Checkpointer(path, self.config["checkpoint_seconds"])
        trackers = [Tracker(run, "" if alone else f"seed_{seeds[0]}/")] if run else []
        label = self.name if alone else f"{self.name} seed {seeds[0]}"
        fit(self._trainer(task, [*self._callbacks(), *trackers, checkpointer], label), task, checkpointer)
        return task.history, task.tables, checkpointer.elapsed

    def _task(self, seeds: Sequence[int]) -> Task:
        return build("task", self.config["task"], seeds=seeds, steps=self.config["steps"])

    def _callbacks(self) -> list[Callback]:
        return [build(key, node) for key, node in self.config["callbacks"].items()]

    def _trainer(self, task: Task, callbacks: list[Callback], label: str) -> Trainer:
        label = label if len(label) <= 48 else f"...{label[-45:]}"
        return make_trainer(task, callbacks, label, **without(self.config["trainer"], ("_name_",)))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(writable(self.result.folder) / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"{self.name}: waiting for the process that is running this job", file=sys.stderr)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def _frame(history: History, seeds: list[int], values: Any) -> pd.DataFrame:
    columns = {name: values[:, place].T.ravel() for place, name in enumerate(history.metrics)}
    index = {"seed": np.repeat(seeds, len(history)), "step": np.tile(history.steps, len(seeds))}
    return pd.DataFrame(index | columns | {"diverged": np.isinf(columns[history.metrics[0]])})
