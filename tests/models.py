"""Users' models, which know nothing of regrow."""

from itertools import pairwise

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Plain(LightningModule):
    def __init__(self, network, optimizer=torch.optim.SGD, **settings):
        super().__init__()
        self.network, self.optimizer, self.settings = network, optimizer, {"lr": 0.05} | settings

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.settings)


class Watched(Plain):
    """Calls `after_update` between the optimizer's update and any event."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.after_update())
        return optimizer


def seeded(build):
    def wrapped(*arguments, **keywords):
        torch.manual_seed(0)
        return build(*arguments, **keywords)

    return wrapped


@seeded
def mlp(activation=nn.ReLU, dropout=0.0, sizes=(6, 10, 10)):
    layers = [(nn.Linear(a, b), activation(), nn.Dropout(dropout)) for a, b in pairwise(sizes)]
    return nn.Sequential(*(module for three in layers for module in three), nn.Linear(sizes[-1], 3))


@seeded
def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 10, 3, padding=1),
        nn.BatchNorm2d(10),
        nn.ReLU(inplace=True),
        nn.Conv2d(10, 5, 2, stride=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(20, 3),
    )


@seeded
def transformer(batch_first=True):
    encoder = nn.TransformerEncoderLayer(6, 2, 10, batch_first=batch_first)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(24, 3))


SHAPES = {mlp: (6,), convnet: (2, 6, 6), transformer: (4, 6)}


def batches(shape=(6,), count=32, size=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(count, *shape, generator=generator), torch.randint(3, (count,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=size)


def same_state(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
