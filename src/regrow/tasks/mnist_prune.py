"""The pruning phase of the even/odd task (Shah 2023, section 4.2.2)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.data.mnist import EvenOdd
from regrow.errors import whole
from regrow.ops import mlp, random
from regrow.streams.frozen import FrozenNetworks
from regrow.streams.network import FixedWeights
from regrow.tasks.base import StreamTask
from regrow.tasks.mnist_train import MnistTrain, Networks, evaluate


class MnistPrune(StreamTask):
    """Trained networks, frozen, meet training images drawn with replacement (Shah 2023, section 4.2.2).

    A row's errors are over its last 1,000 steps at most. The thesis's text has `rmse`, but its plots show `mae`, so
    both are logged. The test set's errors are our addition.

    Args:
        seeds: One independent run for each, all computed at once.
        data: The images and their labels.
        networks: A cache, which trains and stores the networks that it lacks.
        steps: Images that each network meets, one at a step.
        log_every: Steps between rows of metrics. A row comes before any pruning at its step.
        log_start: A step with which the rows are in phase, such as the first pruning event's.
        test_every: The test set is evaluated in the first and last row, and every this many rows.
        window: The most steps that are computed at once.
        **training: For `MnistTrain`: `epochs`, `lr`, `batch_size` and `hidden`.

    Example:
        >>> from regrow.data.mnist import EvenOdd
        >>> from regrow.jobs.networks import NetworkCache
        >>> task = MnistPrune([0], EvenOdd(), NetworkCache("results"), steps=300, log_every=100, epochs=1)
        >>> fit(task, WeightPruner(Magnitude(), every=100, amount=554))
        >>> task.history.values()[:, task.metrics.index("sparsity"), 0].tolist()
        [0.0, 0.1, 0.2]
    """

    metrics = ("rmse", "mae", "sparsity", "test_rmse", "test_error_pct")
    weights: Tensor
    mask: Tensor

    def __init__(
        self,
        seeds: Sequence[int],
        data: EvenOdd,
        networks: Networks,
        steps: int = 50_000_000,
        log_every: int = 10_000,
        log_start: int | None = None,
        test_every: int = 100,
        window: int = 10_000,
        **training: Any,
    ) -> None:
        super().__init__(seeds, steps, window, log_every, log_start)
        self.data, self.networks, self.test_every = data, networks, whole("test_every", test_every)
        self._recipe = training
        untrained = self._training(self.seeds)
        self.sizes, self.fingerprint = untrained.sizes, f"{data.fingerprint}, training {untrained.version}"
        self.shapes = mlp.shapes(self.sizes)
        self.register_buffer("weights", untrained.weights)
        self.register_buffer("mask", torch.ones_like(self.weights, dtype=torch.bool))

    def _training(self, seeds: Sequence[int]) -> MnistTrain:
        return MnistTrain(seeds, self.data, **self._recipe)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.position == 0:  # A checkpoint is loaded after this, and a second fit keeps its pruning.
            self._unpruned = self.networks.fetch(self._training, self.seeds, self.trainer)
            self.weights.copy_(self._unpruned)

    def on_fit_start(self) -> None:
        train, keys = self.data.train.to(self.device), random.keys(self.seeds, "stream", self.device)
        self._frozen = FrozenNetworks(
            self.seeds, self.sizes, self.weights, self.mask, train, keys, self._unpruned.to(self.device)
        )
        self._test = self.data.test.to(self.device)

    def parameter_count(self) -> int:
        return self.weights.shape[1]

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        return MnistTrain.plain_network(settings, checkpoint, index)

    def prunable(self) -> FixedWeights:
        return FixedWeights(self, self.mask, self.shapes)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        if self.position < self.steps and self.history.steps and (len(self.history) - 1) % self.test_every:
            self.history.unmeasure("test_rmse", "test_error_pct")  # A shorter run has them only because it ended there.

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        self.view = self._frozen.view(window.start, window.stop)
        if not measured:
            return {}
        data, picks = self._frozen.data, self._frozen.picks(measured.start, measured.stop)
        errors = mlp.predict(self.weights, self.sizes, data, picks) - data.labels[picks]
        return {"squared": errors.square(), "absolute": errors.abs()}

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        sparsity = int((~self.mask[0]).sum()) / self.mask.shape[1]
        row: dict[str, Tensor | float] = {
            "rmse": means["squared"].sqrt(),
            "mae": means["absolute"],
            "sparsity": sparsity,
        }
        if len(self.history) % self.test_every == 0 or self.position == self.steps:
            row["test_rmse"], _, row["test_error_pct"] = evaluate(self.weights, self.sizes, self._test)
        return row
