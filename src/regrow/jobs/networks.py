"""The cache of trained networks: a folder for each recipe, and in it a file for each seed."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from lightning import Trainer
from torch import Tensor

from regrow import files
from regrow.jobs import archives
from regrow.jobs.config import results_folder
from regrow.jobs.fitting import Checkpointer, JobTrainer, fit, make_trainer
from regrow.jobs.progress import Progress
from regrow.ops.backend import path_name
from regrow.results.folders import digest, writable
from regrow.results.store import FORMAT
from regrow.tasks import MnistTrain


class NetworkCache:
    def __init__(self, results_dir: str) -> None:
        self.root = results_folder(results_dir) / "networks"

    def store(self, task: MnistTrain) -> None:
        folder = self._folder(task, task.device)
        with FileLock(folder / ".lock", is_singleton=True):
            files.write(folder / "recipe.json", json.dumps(task.recipe, indent=2) + "\n")
            for seed, weights in zip(task.seeds, task.weights.cpu(), strict=True):
                network = {"format": FORMAT, "sizes": task.sizes, "weights": weights.clone()}
                archives.save(folder / f"seed-{seed}.pt", network)

    def fetch(self, training: Callable[[Sequence[int]], MnistTrain], seeds: Sequence[int], like: Trainer) -> Tensor:
        """[S, W] weights. Missing or damaged networks are trained on the device of `like`, while other jobs wait."""
        device = like.strategy.root_device
        folder = self._folder(training(seeds[:1]), device)
        with FileLock(folder / ".lock", is_singleton=True):
            if missing := [seed for seed in seeds if not archives.usable(folder / f"seed-{seed}.pt")]:
                task, checkpointer = training(missing), Checkpointer(folder / f"training-{digest(missing)}.ckpt", 30)
                trainer = make_trainer(
                    [checkpointer],
                    Progress(f"training {len(missing)} networks"),
                    JobTrainer,
                    **task.trainer_settings(),
                    accelerator=like.accelerator,
                    devices=1 if device.index is None else [device.index],
                    enable_progress_bar=any(isinstance(callback, Progress) for callback in like.callbacks),  # type: ignore[attr-defined]
                )
                task.networks = self
                fit(trainer, task, checkpointer)
                checkpointer.path.unlink()
            return torch.stack([archives.read(folder / f"seed-{seed}.pt")["weights"] for seed in seeds])

    def _folder(self, task: MnistTrain, device: torch.device) -> Path:
        # A job's bits must not depend on who filled the cache.
        return writable(self.root / digest([task.recipe, path_name(device)]))
