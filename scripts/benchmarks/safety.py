"""Each criterion's accuracy beside `Magnitude`'s, when much of a trained MNIST network is pruned in a plain loop."""

import copy
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.commands import Bench, Table

_BATCH, _TRAINING_STEPS = 64, 1500


class _Setting(NamedTuple):
    network: str
    loss: str
    standardised: bool
    scale: float
    """Of the loss while it is pruned. The batch's size turns a mean into a sum."""


class _Schedule(NamedTuple):
    sparsity: float
    every: int
    end: int
    lr: float = 0.0
    """Adam's. If it is not 0, training goes on for 20 steps after the last event."""


_SETTINGS = (
    _Setting("LeNet-300-100", "cross-entropy", True, 1),
    _Setting("LeNet-300-100", "cross-entropy", False, 1e3 * _BATCH),
    _Setting("LeNet-300-100", "squared error", True, _BATCH),
    _Setting("LeNet-300-100", "squared error", False, 1e-3),
    _Setting("convolutional", "cross-entropy", True, 1),
)
_SCHEDULES = {
    "50% at step 3": _Schedule(0.5, 3, 3),
    "50% at step 50": _Schedule(0.5, 50, 50),
    "90% at step 3": _Schedule(0.9, 3, 3),
    "90%, cubic": _Schedule(0.9, 8, 80),
    "90%, cubic, learning": _Schedule(0.9, 8, 80, 1e-3),
}


def _pruners() -> dict[str, tuple[Any, bool]]:
    """Each criterion, and whether it is anchored."""
    from regrow.criteria import Activation, Dropout, Gradient, Mixed, Signed

    criteria = {f"`{kind.__name__}()`": kind() for kind in (Activation, Gradient, Dropout, Mixed, Signed)}
    criteria["`Signed(labels=False)`"] = Signed(labels=False)
    published = {f"{name}, `anchor=False`": (criteria[name], False) for name in ("`Dropout()`", "`Signed()`")}
    return {name: (criterion, True) for name, criterion in criteria.items()} | published


def _network(name: str) -> Any:
    from torch import nn

    if name == "convolutional":
        first, second = nn.Conv2d(1, 8, 5, stride=2), nn.Conv2d(8, 16, 3, stride=2)
        layers = first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 10)
    else:
        layers = nn.Flatten(), nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(*layers)


def _trial(setting: _Setting, seed: int) -> Callable[[Any, bool, _Schedule], float]:
    """Trains a network. The result prunes a copy of it, and gives the test accuracy in percent."""
    import torch
    from torch.nn import functional

    import regrow
    from regrow.callbacks import WeightPruner
    from regrow.data.mnist import load_digits, pixel_statistics

    digits = load_digits(None)
    mean, deviation = pixel_statistics(digits.train_images) if setting.standardised else (0, 255)
    train, test = ((images[:, None].float() - mean) / deviation for images in digits[::2])

    def learn(network, optimizer, steps, scale, stream):
        for rows in torch.randint(len(train), (steps, _BATCH), generator=torch.Generator().manual_seed(stream)):
            outputs, labels = network(train[rows]), digits.train_labels[rows].long()
            if setting.loss == "cross-entropy":
                loss = functional.cross_entropy(outputs, labels)
            else:
                loss = functional.mse_loss(outputs, functional.one_hot(labels, 10).float())
            optimizer.zero_grad()
            (scale * loss).backward()
            optimizer.step()

    def accuracy(criterion, anchor, schedule):
        network, (sparsity, every, end, lr) = copy.deepcopy(trained), schedule
        optimizer = torch.optim.Adam(network.parameters(), lr, fused=True)
        pruner = WeightPruner(criterion, every, sparsity=sparsity, end=end, seed=seed, anchor=anchor)
        with regrow.attach(network, optimizer, pruner):
            learn(network, optimizer, end + 20 * bool(lr), setting.scale, 2 * seed + 1)
        with torch.no_grad():
            return 100 * (network(test).argmax(dim=1) == digits.test_labels).float().mean().item()

    torch.manual_seed(seed)
    trained = _network(setting.network)
    learn(trained, torch.optim.Adam(trained.parameters(), fused=True), _TRAINING_STEPS, 1, 2 * seed)
    return accuracy


def _accuracies(seeds: Sequence[int]) -> Iterator[dict[str, list[float]]]:
    """For each network, each pruner's accuracy under each schedule."""
    from regrow.criteria import Magnitude

    pruners = {"`Magnitude()`": (Magnitude(), True)} | _pruners()
    for setting, seed in itertools.product(_SETTINGS, seeds):
        accuracy = _trial(setting, seed)
        yield {name: [accuracy(*pruner, each) for each in _SCHEDULES.values()] for name, pruner in pruners.items()}


def accuracies(bench: Bench, seeds: Sequence[int] = (100, 101, 102)) -> Table:
    """Magnitude's mean accuracy. For the others, the mean difference from it, and in brackets the worst."""
    import torch

    from regrow.errors import SettingWarning

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore", SettingWarning)  # At 50%, `Mixed` never switches.
    networks = list(_accuracies(seeds))
    (baseline, magnitude), *others = ((name, torch.tensor([own[name] for own in networks])) for name in networks[0])
    yield "Criterion", *_SCHEDULES
    yield baseline, *(f"{statistics.mean(column):.1f}" for column in magnitude.T.tolist())
    for name, own in others:
        yield name, *(f"{column.mean():+.1f} ({column.min():+.1f})" for column in (own - magnitude).T)
