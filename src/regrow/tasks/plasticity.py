"""The two loss-of-plasticity benchmarks (Dohare et al., 2024)."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor, nn

from regrow.data.drifting import FlippingBits, PermutedImages
from regrow.data.files import fingerprint
from regrow.data.mnist import load_digits
from regrow.errors import InputError, flag, one_of, positive, whole, widths
from regrow.ops import random
from regrow.ops.online import ACTIVATIONS, Perceptron
from regrow.streams.online import GAINS, OnlineUnits, OnlineView, kaiming
from regrow.streams.sparse import SparseLearner, SparseView, SparseWeights, random_counts, random_positions
from regrow.tasks.base import StreamTask
from regrow.tasks.memory import require_memory
from regrow.tasks.plain import sequential

_HEALTH = ("dead_pct", "weight_size", "effective_rank")


class _Online(StreamTask):
    """A perceptron that learns by SGD at batch size 1. Errors are taken before the update, over all of a row's steps.

    On the row's last `probes` examples, a unit is dead if its slope is always under 0.01, and the effective rank
    is the exponential of the entropy of the last hidden layer's singular values. `weight_size` is the mean |w|.
    """

    view: OnlineView | SparseView
    flat: Tensor
    stream: nn.Module
    probes: int
    outputs: int

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int,
        log_every: int,
        inputs: int,
        hidden: Sequence[int] = (),
        activation: str = "relu",
        lr: float = 0.01,
        l2: float = 0.0,
        window: int = 2000,
        connections: int | None = None,
    ) -> None:
        super().__init__(seeds, steps, window, log_every)
        self.tail = log_every
        self.lr, self.l2 = positive("lr", lr), positive("l2", l2, zero=True)
        if self.lr * self.l2 >= 1:
            raise InputError("lr * l2 must be below 1, or the decay overshoots 0. Lower one of them.")
        sizes = (inputs, *([] if hidden in ([], ()) else widths("hidden", hidden)), self.outputs)
        self.network = Perceptron(sizes, one_of("activation", activation, ACTIVATIONS))
        floats = 4 * self.network.size + self.window * (3 * sizes[0] + 12 * sum(sizes[1:]))
        require_memory(4 * len(self.seeds) * floats, "Lower runs or task.window, or narrow task.hidden.")
        self.register_buffer("flat", torch.zeros(len(self.seeds), self.network.size))
        self.sparse = None if connections is None else self._sparse_learner(sizes, connections, activation)
        for layer, (weights, _) in enumerate(self.network.layers(self.flat)):
            keys = random.keys(self.seeds, f"layer {layer}")
            weights.copy_(
                kaiming(keys, sizes[layer + 1], sizes[layer], activation if layer < len(sizes) - 2 else "linear")
            )
        self.units = [
            OnlineUnits(self._latest_view, self.seeds, sizes, layer, activation)
            for layer in range(0 if self.sparse else len(hidden))
        ]

    def _sparse_learner(self, sizes: tuple[int, ...], connections: int, activation: str) -> SparseLearner:
        positions = random_positions(self.seeds, sizes, random_counts(sizes, whole("connections", connections)))
        gains = [GAINS[activation]] * (len(sizes) - 2) + [1.0]
        fan_ins = (max(1.0, own.shape[1] / outputs) for own, outputs in zip(positions, sizes[1:], strict=True))
        limits = [gain * math.sqrt(3 / fan_in) for gain, fan_in in zip(gains, fan_ins, strict=True)]
        return SparseLearner(self.seeds, sizes, positions, limits, activation, True, self.lr, self.l2)

    def prunable(self) -> SparseWeights | None:
        return SparseWeights(self, self.sparse) if self.sparse else None

    def errors(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def parameter_count(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.network.sizes))

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        flat, later = checkpoint["state_dict"]["flat"][index, None], (*settings["hidden"], cls.outputs)
        no_inputs, one_input = (Perceptron((inputs, *later), settings["activation"]).size for inputs in (0, 1))
        layout = Perceptron(((flat.shape[1] - no_inputs) // (one_input - no_inputs), *later), settings["activation"])
        return sequential([(weights[0], bias[0]) for weights, bias in layout.layers(flat)], settings["activation"])

    def _latest_view(self) -> OnlineView:
        assert isinstance(self.view, OnlineView)
        return self.view

    def on_fit_start(self) -> None:
        self._layers = self.network.layers(self.flat)

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        x, y = self.stream(window.start, window.stop)
        if self.sparse:
            self.view = self.sparse.descend(window.start, x, y[..., None])
            return self.errors(self.view.window.sums(len(self._layers) - 1), y)
        initial = [weights.clone() for weights, _ in self._layers[1:]]
        record = self.network.descend(self.flat, x, y, self.lr, self.l2)
        self.view = OnlineView(
            self.seeds, window.start, self.network, self._layers, initial, x, record, self.lr, self.l2
        )
        return self.errors(record.sums[-1], y)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._mirror_sparse()  # The checkpoint has `flat` itself, and no copy.

    def _mirror_sparse(self) -> None:
        """A sparse learner is measured, and loaded, as the dense one with its weights."""
        for dense, own in zip(
            self.network.layers(self.flat), self.sparse.matrices() if self.sparse else (), strict=False
        ):
            for target, source in zip(dense, own, strict=True):
                target.copy_(source)

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        self._mirror_sparse()
        sizes = torch.cat([weights.flatten(1) for weights, _ in self._layers], dim=1).abs().cpu().numpy()
        row: dict[str, Tensor | float] = {**means, "weight_size": torch.from_numpy(sizes.mean(axis=1, dtype=float))}
        first = max(self.position - self.probes, self.history.steps[-1] if self.history.steps else 0)
        x, y = self.stream(first, self.position)
        if hidden := self.network.descend(self.flat, x, y, 0.0, 0.0).values[:-1]:
            values = torch.cat(hidden, dim=2)
            dead = (self.network.activation.backward(torch.ones_like(values), values) < 0.01).all(dim=1)
            row["dead_pct"] = 100 * dead.sum(dim=1).cpu().double() / dead.shape[1]
            singular = np.linalg.svd(hidden[-1].nan_to_num(0, 0, 0).cpu().double().numpy(), compute_uv=False)
            ranks = np.exp(scipy.special.entr(singular / (singular.sum(axis=1, keepdims=True) + 1e-300)).sum(axis=1))
            ranks *= singular.any(axis=1)
            row["effective_rank"] = torch.from_numpy(ranks).float()  # Rounding hides LAPACK's choice of threads.
        return row


class SlowRegression(_Online):
    """Slowly changing regression (Dohare et al., 2024): squared error on `FlippingBits`, by SGD at batch size 1.

    The inputs are bits, and the target is a fixed network of threshold units. `mse` is taken before each update.
    `dead_pct`, `weight_size` and `effective_rank` follow the loss of plasticity.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Examples, one at a step.
        slow_bits: Inputs that stay the same for `flip_every` steps.
        fast_bits: Inputs that are redrawn at each step.
        flip_every: Steps between changes of the slow bits.
        flip_one: Whether one slow bit flips at a change. If not, all are redrawn.
        target_units: The width of the target network.
        log_every: Steps between rows of metrics.
        hidden: The learner's hidden widths. `[]` is the linear learner.
        **learner: `activation` ("relu", "tanh" or "sigmoid"), `lr` (0.01), `l2` (0), `window`, the most steps
            that are computed at once (2,000), and `connections`, which makes the weights that many, wired at random.

    Example:
        >>> task = SlowRegression([0, 1], steps=2000, flip_every=500, log_every=1000, activation="tanh")
        >>> fit(task, GenerateAndTest(Contribution(), rate=1e-3, maturity=100))  # Continual backprop.
        >>> list(task.history.steps), task.metrics
        ([1000, 2000], ('mse', 'dead_pct', 'weight_size', 'effective_rank'))
    """

    metrics = ("mse", *_HEALTH)
    probes, outputs = 200, 1

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int = 3_000_000,
        slow_bits: int = 15,
        fast_bits: int = 5,
        flip_every: int = 10_000,
        flip_one: bool = True,
        target_units: int = 100,
        log_every: int = 10_000,
        hidden: Sequence[int] = (5,),
        **learner: Any,
    ) -> None:
        slow, fast = whole("slow_bits", slow_bits), whole("fast_bits", fast_bits)
        super().__init__(seeds, steps, whole("log_every", log_every), slow + fast, hidden, **learner)
        period, units = whole("flip_every", flip_every), whole("target_units", target_units)
        self.stream = FlippingBits(self.seeds, self.steps, slow, fast, period, flag("flip_one", flip_one), units)

    def errors(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mse": (outputs[..., 0] - targets).square()}


class PermutedMnist(_Online):
    """Online permuted MNIST (Dohare et al., 2024): cross-entropy on `PermutedImages`, by SGD at batch size 1.

    A task is one pass over the training images under a new permutation of the pixels, and has one row of metrics.
    These are as for `SlowRegression`, with `error_pct` and `accuracy_pct` in place of `mse`.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Counts examples, and if given replaces `tasks`.
        tasks: The number of permutations.
        data_dir: Where MNIST is, or is downloaded to. By default $REGROW_DATA_DIR, or else the user's cache.
        hidden: The hidden layers' widths.
        **learner: `activation` ("relu", "tanh" or "sigmoid"), `lr` (0.01), `l2` (0), `window`, the most steps
            that are computed at once (2,000), and `connections`, which makes the weights that many, wired at random.

    Example:
        >>> task = PermutedMnist([0], tasks=2, hidden=[10], lr=0.003)
        >>> fit(task)
        >>> (task.history.values()[:, task.metrics.index("accuracy_pct"), 0] > 20).tolist()  # Chance is 10.
        [True, True]
    """

    metrics = ("error_pct", "accuracy_pct", *_HEALTH)
    probes, outputs = 2000, 10
    length_keys = ("task.tasks",)

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int | None = None,
        tasks: int = 120,
        data_dir: str | None = None,
        hidden: Sequence[int] = (100, 100, 100),
        **learner: Any,
    ) -> None:
        images, labels = load_digits(data_dir)[:2]
        steps = whole("tasks", tasks) * len(labels) if steps is None else steps
        super().__init__(seeds, steps, len(labels), images[0].numel(), hidden, **learner)
        self.stream, self.fingerprint = PermutedImages(self.seeds, images, labels), fingerprint(images, labels)

    def errors(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        largest, guesses = outputs.max(dim=2)
        wrong = (100.0 * (guesses != targets)).where(largest.isfinite(), torch.inf)
        return {"error_pct": wrong, "accuracy_pct": 100 - wrong}
