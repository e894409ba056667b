"""`task=custom` beside the same fit in a plain Lightning script."""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.commands import Bench, Table
from regrow.callbacks import WeightPruner
from regrow.cli.run import launch
from regrow.criteria import Magnitude

_EPOCHS, _BATCHES, _ROUNDS = 4, 50, 20
_STARTS: list[float] = []


class Perceptron(LightningModule):
    """Small, so that the runner's own cost shows."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))
        self.rows = TensorDataset(torch.randn(64 * _BATCHES, 784), torch.randint(10, (64 * _BATCHES,)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        _STARTS.append(time.perf_counter())
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows, 64, shuffle=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def _plain(folder: str, pruned: bool) -> None:
    """With no progress bar, which regrow does have."""
    seed_everything(0, verbose=False)
    torch.set_num_threads(1)
    callbacks = [WeightPruner(Magnitude(), every=50, sparsity=0.8, end=150)] * pruned
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    Trainer("cpu", max_epochs=_EPOCHS, logger=CSVLogger(folder), callbacks=callbacks, **quiet).fit(Perceptron())


def _ours(folder: str, pruned: bool) -> None:
    line = f"task=custom task.module._target_={__name__}.Perceptron trainer.max_epochs={_EPOCHS} runs=1 threads=1"
    pruner = "pruner=magnitude schedule.every=50 schedule.sparsity=0.8 schedule.end=150" * pruned
    launch([*line.split(), *pruner.split(), "logger=csv", f"results_dir='{folder}'"])


def _seconds(run: Callable[[str, bool], None], pruned: bool) -> list[float]:
    """From each step's start to the next one's, and last all the rest."""
    _STARTS.clear()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        run(folder, pruned)
        return [*np.diff(_STARTS), time.perf_counter() - began - (_STARTS[-1] - _STARTS[0])]


def overheads(bench: Bench) -> Table:
    """Rounds take the two in turn. Each step counts with its quickest time, since a busy host only adds to it."""
    yield "Pruner", "Plain, ms a step", "`task=custom`", "Extra", "Extra seconds a job"
    for pruned in False, True:
        plain, ours = np.min([[_seconds(run, pruned) for run in (_plain, _ours)] for _ in range(_ROUNDS)], axis=0)
        steps = plain[:-1].mean(), ours[:-1].mean()
        extras = f"{steps[1] / steps[0] - 1:.1%}", f"{ours[-1] - plain[-1]:.1f}"
        yield "`magnitude`" if pruned else "None", *(f"{1000 * step:.2f}" for step in steps), *extras
