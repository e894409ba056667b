"""The training phase of the even/odd task (Shah 2023, section 4.2.1)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from lightning import Trainer
from torch import Tensor, nn

from regrow.data.mnist import EvenOdd
from regrow.errors import InputError, positive, whole, widths
from regrow.ops import mlp, random
from regrow.ops.backend import trace_dtype
from regrow.tasks.base import StreamTask
from regrow.tasks.memory import require_memory
from regrow.tasks.plain import sequential


class Networks(Protocol):
    """A cache of trained networks."""

    def store(self, task: "MnistTrain") -> None: ...

    def fetch(
        self, training: Callable[[Sequence[int]], "MnistTrain"], seeds: Sequence[int], like: Trainer
    ) -> Tensor: ...


class MnistTrain(StreamTask):
    """Trains the networks that tell odd digits from even ones (Shah 2023, section 4.2.1), with a row for each epoch.

    They have ReLU units, one sigmoid output and no biases, and learn by plain SGD on the squared error, from PyTorch's
    default initialisation. The default has the 5,540 weights of the thesis's experiments; its text says four layers.

    Args:
        seeds: One independent run for each, all computed at once.
        data: The images and their labels.
        steps: Counts examples, and replaces `epochs` when it is given.
        epochs: Passes over the training images.
        lr: The step size.
        batch_size: Examples in each update.
        hidden: The hidden layers' widths.
        networks: A cache, such as `regrow.jobs.networks.NetworkCache`, that stores the networks for `MnistPrune`.

    Example:
        >>> from regrow.data.mnist import EvenOdd
        >>> task = MnistTrain([0, 1], EvenOdd(), epochs=2)
        >>> fit(task)
        >>> task.parameter_count(), task.history.values().shape  # Epochs, metrics and seeds.
        (5540, (2, 4, 2))
    """

    metrics = ("rmse", "mae", "test_rmse", "test_error_pct")
    length_keys = ("task.epochs",)
    weights: Tensor

    def __init__(
        self,
        seeds: Sequence[int],
        data: EvenOdd,
        steps: int | None = None,
        epochs: int = 20,
        lr: float = 0.05,
        batch_size: int = 16,
        hidden: Sequence[int] = (20, 20, 20, 20, 20),
        networks: Networks | None = None,
    ) -> None:
        epoch = len(data.train)
        super().__init__(seeds, whole("epochs", epochs) * epoch if steps is None else steps, epoch, epoch)
        self.data, self.networks, self.fingerprint = data, networks, data.fingerprint
        self.lr, self.batch_size = positive("lr", lr), whole("batch_size", batch_size)
        self.sizes = (data.train.inputs, *widths("hidden", hidden), 1)
        count = sum(outputs * inputs for outputs, inputs in mlp.shapes(self.sizes))
        if count > mlp.MOST_WEIGHTS:
            raise InputError(f"The network has {count:,} weights, past the limit of {mlp.MOST_WEIGHTS:,}. Narrow it.")
        require_memory(len(self.seeds) * (60 * count + 40 * epoch), "Lower runs, or narrow task.hidden.")
        layers = [
            random.uniform(random.keys(self.seeds, f"layer {layer}"), 0, outputs * inputs, 1 / math.sqrt(inputs))
            for layer, (outputs, inputs) in enumerate(mlp.shapes(self.sizes))
        ]
        self.register_buffer("weights", torch.cat(layers, dim=1))

    @property
    def recipe(self) -> dict[str, Any]:
        """All that a seed's trained network depends on, but for the device."""
        settings = {"steps": self.steps, "lr": self.lr, "batch_size": self.batch_size, "sizes": list(self.sizes)}
        return settings | {"version": [self.version, self.data.version], "data": self.fingerprint}

    def parameter_count(self) -> int:
        return self.weights.shape[1]

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        weights, later = checkpoint["state_dict"]["weights"][index], (*settings["hidden"], 1)
        inputs = (len(weights) - sum(map(math.prod, mlp.shapes(later)))) // later[0]
        layers = [(matrix, None) for matrix in mlp.matrices(weights, mlp.shapes((inputs, *later)))]
        return sequential(layers, "relu").append(nn.Sigmoid())

    def on_fit_start(self) -> None:
        self._train, self._test = self.data.train.to(self.device), self.data.test.to(self.device)

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        keys = random.keys(self.seeds, f"epoch {window.start // len(self._train)}", self.device)
        order = random.permutation(keys, len(self._train))[:, : len(window)]
        mlp.train(self.weights, self.sizes, self._train, order, self.batch_size, self.lr)
        return {}

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        rmse, mae, _ = evaluate(self.weights, self.sizes, self._train)
        test_rmse, _, test_error = evaluate(self.weights, self.sizes, self._test)
        return {"rmse": rmse, "mae": mae, "test_rmse": test_rmse, "test_error_pct": test_error}

    def on_train_end(self) -> None:
        if self.networks and self.position == self.steps:
            self.networks.store(self)


def evaluate(weights: Tensor, sizes: mlp.Sizes, data: mlp.Examples) -> tuple[Tensor, Tensor, Tensor]:
    """Each network's RMSE, mean absolute error and percentage of wrong answers, over all of `data`."""
    outputs = mlp.predict_all(weights, sizes, data)
    errors = (outputs - data.labels).abs().to(trace_dtype(weights.device))
    # A running sum has one order of addition, however many seeds and threads there are.
    squared, absolute, wrong = (
        values.cumsum(dim=1, dtype=errors.dtype)[:, -1] / len(data)
        for values in (errors.square(), errors, (outputs > 0.5) != data.labels)
    )
    return squared.sqrt(), absolute, 100 * wrong
