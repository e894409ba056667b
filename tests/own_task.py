"""A researcher's own modules, which know nothing of regrow."""

import random
import sys

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MaxMetric

LINE = "task=custom task.module._target_=own_task.Net data=custom data._target_=own_task.Data trainer.max_epochs=3"
STEPS = []
"""The seed of each training step that this process has taken."""


class Data(LightningDataModule):
    """96 training examples in 6 batches."""

    def __init__(self, root=None, noise=0.1, own_generator=False):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        fixed = torch.Generator().manual_seed(0)
        x = torch.randn(160, 6, generator=fixed)
        y = (x[:, 0] * x[:, 1] + x[:, 2] + self.hparams.noise * torch.randn(160, generator=fixed) > 0).long()
        self.train, self.validation, self.test = random_split(TensorDataset(x, y), [96, 32, 32], fixed)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(1) if self.hparams.own_generator else None
        return DataLoader(self.train, 16, shuffle=True, generator=generator)

    def val_dataloader(self):
        return DataLoader(self.validation, 16)

    def test_dataloader(self):
        return DataLoader(self.test, 16)


class Net(LightningModule):
    def __init__(self, width=20, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        STEPS.append(torch.initial_seed())
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))
        self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def test_step(self, batch):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Stateful(Net):
    """It keeps state wherever a checkpoint has none."""

    def __init__(self):
        super().__init__()
        self.seen, self.best, self.rng = 0, MaxMetric(), np.random.default_rng(0)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def on_train_start(self):
        self.best.reset()
        self.layers[0].weight.data *= 0.5

    def on_train_epoch_start(self):
        self.offset = torch.randn(()) + random.random() + np.random.rand()
        if self.current_epoch == 1:
            self.layers[3].bias.requires_grad_(False)

    def training_step(self, batch):
        self.seen += 1
        self.scale *= 0.99
        return super().training_step((self.scale * batch[0] + self.offset / self.seen + self.rng.random(), batch[1]))

    def on_validation_epoch_end(self):
        self.log("worst_loss", self.best(self.trainer.callback_metrics["val_loss"]) * 0 + self.best.compute())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train_loss"}}


class Cosine(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class Simulator:
    time = 0


class Simulated(Net):
    def __init__(self):
        super().__init__()
        self.simulator = Simulator()

    def training_step(self, batch):
        self.simulator.time += 1
        return super().training_step((batch[0] + 1 / self.simulator.time, batch[1]))


class Faulty(Net):
    def __init__(self, fault):
        super().__init__(lr=0.02)
        self.fault = fault
        if fault == "constructor":
            nn.Linear(6, 2, fault=fault)

    def training_step(self, batch):
        if self.fault == "exit":
            sys.exit(0)
        if self.fault == "step":
            return {}["no such key"]
        return super().training_step(batch) * (torch.nan if self.fault == "blowup" and self.current_epoch else 1)


class SameNames(Net):
    def test_step(self, batch):
        self.validation_step(batch)


class TwoOptimizers(Net):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters()) for layer in self.layers[::3]]
