"""Fits anyone's LightningModule, a seed at a time."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden

from regrow.errors import InputError, SettingWarning
from regrow.files import back_up
from regrow.jobs import archives
from regrow.jobs.building import build
from regrow.jobs.config import Config
from regrow.jobs.epochs import EpochCheckpointer, EpochTrainer
from regrow.jobs.fitting import guarded, make_trainer, trainer_arguments
from regrow.jobs.identity import custom_fingerprint
from regrow.jobs.loggers import Run, logging_to, make_loggers
from regrow.jobs.pacing import pacing
from regrow.jobs.parts import Part
from regrow.jobs.progress import ModuleProgress
from regrow.jobs.recording import Recorder, frame_of, replay
from regrow.jobs.runner import Rows, Runner
from regrow.results.store import FORMAT, Result
from regrow.tasks.base import require_one_device


class _Built(NamedTuple):
    data: LightningDataModule | None
    module: LightningModule
    callbacks: list[Callback]
    generators: dict[str, Any]


class _Validated(Callback):
    """Remembers the last validation. If training or merging has come after it, the final network gets one more."""

    state: tuple[int, int] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state = _state_of(trainer)


def _state_of(trainer: Trainer) -> tuple[int, int]:
    return trainer.global_step, sum(parameter.numel() for parameter in trainer.lightning_module.parameters())


class ModuleRunner(Runner):
    """A seed's fit is that of a script which calls `seed_everything`, builds the data and then the module, and fits.

    Each seed has its own loggers. It ends with `network-seed-N.pt`, which holds its final weights and all it logged.
    """

    length_keys = ("trainer.max_epochs", "trainer.max_steps")

    def __init__(self, config: Config, label: str) -> None:
        super().__init__(config, label)
        self.fingerprint = custom_fingerprint(config["task"])
        self._built: dict[int, _Built] = {}
        self._inherited: set[Path] = set()

    def check(self, run: Run) -> torch.device:
        built = self._built[self.seeds[0]] = self._build(self.seeds[0])
        trainer = self._trainer(built.callbacks, make_loggers(self.config, run._replace(seed=0)), run.folder, "")
        require_one_device(trainer, "A job")
        self.set_up(built.callbacks, trainer, built.module)
        return trainer.strategy.root_device

    def inheritance(self, other: Result, theirs: Part, ours: Part) -> dict[Path, Path]:
        if not (self.has_our_threads(other) and theirs.network.exists()):
            return {}
        limits = [self.config["trainer"].get(key) for key in ("max_epochs", "max_steps")]
        if limits == [other.config["trainer"].get(key) for key in ("max_epochs", "max_steps")]:
            self._inherited.add(ours.network)
            return {theirs.network: ours.network, theirs.checkpoint: ours.checkpoint}
        reached = archives.read(theirs.network, weights_only=False)["goes_on_from"]
        longer = reached and all(limit in (None, -1) or limit > at for limit, at in zip(limits, reached, strict=True))
        return {theirs.checkpoint: ours.checkpoint} if longer else {}

    def run(self, parts: Sequence[Part], run: Run, store: Callable[[Rows], None]) -> None:
        frames, seconds = [], torch.zeros(2, dtype=torch.float64)
        for part in parts:
            own = run._replace(seed=part.seeds[0])
            if part.network.exists() and part.checkpoint.exists() and not archives.usable(part.checkpoint):
                back_up(part.network)  # Only a new fit makes the checkpoint again.
            if not archives.usable(part.network):
                with logging_to(self.config, own) as loggers:
                    self._fit(part, loggers)
                self._inherited.discard(part.network)  # The loggers have its rows from the fit.
            stored = archives.read(part.network, weights_only=False)
            if part.network in self._inherited:
                with logging_to(self.config, own) as loggers:
                    replay(stored["logged"], loggers)
            frames.append(frame_of(part.seeds[0], stored["logged"]))
            seconds += stored["seconds"]
        metrics = pd.concat(frames, ignore_index=True)
        store(Rows(metrics[[*metrics.columns.drop("diverged"), "diverged"]], {}, seconds))

    def _fit(self, part: Part, loggers: Sequence[Logger]) -> None:
        seed, folder = part.seeds[0], part.checkpoint.parent / f"seed_{part.seeds[0]}"
        data, module, callbacks, generators = self._built.pop(seed) if seed in self._built else self._build(seed)
        recorder, validated = Recorder(folder), _Validated()
        checkpointer = EpochCheckpointer(part.checkpoint, self.config["checkpoint_seconds"], recorder)
        # The first is the module's `self.logger`. What is sent to that alone is no row, whichever logger it is.
        all_loggers = [*(loggers or [Recorder(folder)]), recorder]
        trainer = self._trainer(
            [*pacing(self.config, callbacks), *callbacks, validated, checkpointer], all_loggers, folder, f"seed {seed}"
        )
        checkpointer.install(trainer)
        resume = checkpointer.resumable()
        with _seeded(seed), guarded(checkpointer):
            _set_rng_states(generators)
            trainer.fit(module, datamodule=data, ckpt_path=part.checkpoint if resume else None, weights_only=False)
            reached = [trainer.current_epoch, trainer.global_step] if checkpointer.can_go_on else None
            if trainer.enable_validation and validated.state != _state_of(trainer):
                trainer.validate(module, datamodule=data, verbose=False)
            if self.config["task"]["test"] and _has_test(module, data):
                recorder.begin_test()
                trainer.test(module, datamodule=data, verbose=False)
            if not (checkpointer.pending.exists() and recorder.has_own_metrics):
                message = (
                    f"{type(module).__name__} has logged nothing in {trainer.global_step} steps. Call self.log in a "
                    "validation step or with on_epoch=True, or lower trainer.log_every_n_steps."
                )
                if not (checkpointer.pending.exists() and recorder.logged):
                    raise InputError(message)
                warnings.warn(message, SettingWarning, stacklevel=1)  # The `regrow/...` metrics may be all it is for.
            record = {"logged": recorder.logged, "seconds": checkpointer.elapsed, "goes_on_from": reached}
            archives.save(part.network, {"format": FORMAT, "state_dict": module.state_dict()} | record)
            checkpointer.pending.replace(part.checkpoint)

    def _build(self, seed: int) -> _Built:
        self.free_earlier_fits()
        with _seeded(seed):
            node = self.config["task"]["data"]
            data = _of_kind("data", node, LightningDataModule) if "_target_" in node else None
            module = _of_kind("task.module", self.config["task"]["module"], LightningModule)
        if not any(is_overridden("train_dataloader", source) for source in (data, module)):
            raise InputError(f"{type(module).__name__} has no train_dataloader. Add data=custom data._target_=CLASS.")
        return _Built(data, module, self.callbacks(), _collect_rng_states(include_cuda=torch.cuda.is_initialized()))

    def _trainer(self, callbacks: list[Callback], loggers: Sequence[Logger], folder: Path, note: str) -> EpochTrainer:
        settings = {"default_root_dir": folder} | trainer_arguments(self.config)
        settings.pop("enable_checkpointing", None)  # Ours is always there, and Lightning then adds no other.
        return make_trainer(callbacks, ModuleProgress(f"{self.label} {note}"), EpochTrainer, loggers, **settings)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    seed_everything(seed, workers=True, verbose=False)
    try:
        yield
    finally:
        for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":  # They would seed whatever this process runs next.
            os.environ.pop(name, None)


def _of_kind(key: str, node: Config, kind: type) -> Any:
    if not isinstance(built := build(key, node), kind):
        raise InputError(f"{key}: {node['_target_']} does not give a {kind.__name__} of the package lightning.")
    return built


def _has_test(module: LightningModule, data: LightningDataModule | None) -> bool:
    return is_overridden("test_step", module) and any(is_overridden("test_dataloader", each) for each in (data, module))
