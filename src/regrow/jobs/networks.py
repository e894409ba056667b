"""The cache of trained networks: a folder for each recipe, and in it a file for each seed."""

import json
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from lightning import Trainer
from torch import Tensor

from regrow.errors import InputError
from regrow.jobs.config import results_folder
from regrow.jobs.fitting import Checkpointer, fit, make_trainer
from regrow.jobs.progress import Progress
from regrow.ops.backend import path_name
from regrow.results.folders import digest, replacing, writable
from regrow.results.store import FORMAT
from regrow.tasks import MnistTrain


class NetworkCache:
    def __init__(self, results_dir: str) -> None:
        self.root = results_folder(results_dir) / "networks"

    def store(self, task: MnistTrain) -> None:
        folder = self._folder(task, task.device)
        with FileLock(folder / ".lock", is_singleton=True):
            with replacing(folder / "recipe.json") as path:
                path.write_text(json.dumps(task.recipe, indent=2) + "\n")
            for seed, weights in zip(task.seeds, task.weights.cpu(), strict=True):
                with replacing(folder / f"seed-{seed}.pt") as path:
                    torch.save({"format": FORMAT, "sizes": task.sizes, "weights": weights.clone()}, path)

    def fetch(self, training: Callable[[Sequence[int]], MnistTrain], seeds: Sequence[int], like: Trainer) -> Tensor:
        """[S, W] weights. Missing networks are trained on the device of `like`, while other jobs wait for them."""
        device = like.strategy.root_device
        folder = self._folder(training(seeds[:1]), device)
        with FileLock(folder / ".lock", is_singleton=True):
            if missing := [seed for seed in seeds if not (folder / f"seed-{seed}.pt").exists()]:
                task, checkpointer = training(missing), Checkpointer(folder / f"training-{digest(missing)}.ckpt", 30)
                trainer = make_trainer(
                    [checkpointer],
                    Progress(f"training {len(missing)} networks"),
                    Trainer,
                    **task.trainer_settings(),
                    accelerator=like.accelerator,
                    devices=1 if device.index is None else [device.index],
                    enable_progress_bar=any(isinstance(callback, Progress) for callback in like.callbacks),  # type: ignore[attr-defined]
                )
                task.networks = self
                fit(trainer, task, checkpointer)
                checkpointer.path.unlink()
        return torch.stack([_load(folder / f"seed-{seed}.pt") for seed in seeds])

    def _folder(self, task: MnistTrain, device: torch.device) -> Path:
        # A job's bits must not depend on who filled the cache.
        return writable(self.root / digest([task.recipe, path_name(device)]))


def _load(path: Path) -> Tensor:
    try:
        return torch.load(path, weights_only=True)["weights"]
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged. Delete it to train that network again.") from error
