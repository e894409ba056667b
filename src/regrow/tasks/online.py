"""The learner that the loss-of-plasticity benchmarks share."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Any, cast

import numpy as np
import scipy.special
import torch
from torch import Tensor, nn

from regrow.errors import InputError, one_of, positive, whole, widths
from regrow.ops import random
from regrow.ops.online import Descent
from regrow.ops.perceptron import ACTIVATIONS, Perceptron, Record
from regrow.ops.updates import Rule
from regrow.streams.online import OnlineLayers, OnlineUnits, OnlineView, kaiming_limit, uniform_rows
from regrow.streams.sparse import SparseLearner, SparseView, SparseWeights, random_counts, random_positions
from regrow.tasks.base import StreamTask
from regrow.tasks.memory import require_memory
from regrow.tasks.plain import sequential
from regrow.views import Needs

HEALTH = ("dead_pct", "weight_size", "effective_rank")


class OnlineTask(StreamTask):
    """A perceptron that learns at batch size 1. Errors are taken before the update, over all of a row's steps.

    On the row's last `probes` examples, a unit is dead if its slope is always under 0.01, and the effective rank
    is the exponential of the entropy of the last hidden layer's singular values. `weight_size` is the mean |w|.
    """

    view: OnlineView | SparseView
    flat: Tensor
    stream: nn.Module
    probes: int
    outputs: int
    _rule: Rule | None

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
        init: str = "kaiming",
        background: float = 0.0,
    ) -> None:
        super().__init__(seeds, steps, window, log_every)
        self.tail = log_every
        self.lr, self.l2 = positive("lr", lr), positive("l2", l2, zero=True)
        if self.lr * self.l2 >= 1:
            raise InputError("lr * l2 must be below 1, or the decay overshoots 0. Lower one of them.")
        sizes = (inputs, *([] if hidden in ([], ()) else widths("hidden", hidden)), self.outputs)
        self.network = Perceptron(sizes, one_of("activation", activation, ACTIVATIONS), background)
        floats = 6 * self.network.size + self.window * (3 * sizes[0] + 12 * sum(sizes[1:]))
        require_memory(4 * len(self.seeds) * floats, "Lower runs or task.window, or narrow task.hidden.")
        self.register_buffer("flat", torch.zeros(len(self.seeds), self.network.size))
        self._kinds = [activation] * len(hidden) + ["linear"]
        self._by_torch = one_of("init", init, ("kaiming", "torch")) == "torch"
        self.sparse = None if connections is None else self._sparse_learner(sizes, connections, activation)
        self._limits = self._first_limits(sizes[:-1])
        for layer, (weights, bias) in enumerate(self.network.layers(self.flat) if not self.sparse else ()):
            keys, limit = random.keys(self.seeds, f"layer {layer}"), self._limits[layer]
            weights.copy_(uniform_rows(keys, sizes[layer + 1], sizes[layer], limit))
            if self._by_torch:
                bias.copy_(random.uniform(random.keys(self.seeds, f"bias {layer}"), 0, sizes[layer + 1], limit))
        self.units = [
            OnlineUnits(self._latest_view, self.seeds, sizes, layer, self._limits[layer])
            for layer in range(0 if self.sparse else len(hidden))
        ]

    def _first_limits(self, fan_ins: Iterable[float]) -> list[float]:
        layers = zip(fan_ins, self._kinds, strict=True)
        return [fan_in**-0.5 if self._by_torch else kaiming_limit(fan_in, kind) for fan_in, kind in layers]

    def _sparse_learner(self, sizes: tuple[int, ...], connections: int, activation: str) -> SparseLearner:
        positions = random_positions(self.seeds, sizes, random_counts(sizes, whole("connections", connections)))
        fan_ins = (max(1.0, own.shape[1] / outputs) for own, outputs in zip(positions, sizes[1:], strict=True))
        limits = self._first_limits(fan_ins)
        return SparseLearner(self.seeds, sizes, positions, limits, activation, True, self.lr, self.l2)

    def prunable(self) -> SparseWeights | None:
        return SparseWeights(self, self.sparse) if self.sparse else None

    def whole_layers(self) -> OnlineLayers | None:
        return None if self.sparse else OnlineLayers(self, lambda: self.flat, self._limits)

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
        self._layers, self._rule = self.network.layers(self.flat), None
        methods = self.engine.methods if self.engine else ()
        needs = reduce(or_, (method.needs(self.position + 1) for method in methods if method.part.units), Needs.NOTHING)
        sizes = 2 if Needs.INCOMING_SIZES in needs else int(Needs.OUTGOING_SIZES in needs)
        self._descent = Descent(self.network, self.lr, self.l2, sizes)
        self._moments = self.network.layers(self.flat[None][:0])
        self._show(self.position, self.flat[:, :0, None], None)
        for method in methods:
            if rule := method.as_rule():
                method.prepare()  # The first window needs its state.
                self._rule = rule
                self._moments = self.network.layers(rule.memory.transpose(0, 1)) if rule.restarts else self._moments

    def _show(self, start: int, x: Tensor, record: Record | None) -> None:
        self.view = OnlineView(self.seeds, start, self.network, self._layers, x, cast(Record, record), self._moments)

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        x, y = self.stream(window.start, window.stop)
        if self.sparse:
            self.view = self.sparse.descend(window.start, x, y[..., None])
            return self.errors(self.view.window.sums(len(self._layers) - 1), y)
        self._show(window.start, x, record := self._descent.run(self.flat, x, y, self._rule, window.start))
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
        if hidden := Descent(self.network, 0.0, 0.0, 0).run(self.flat, x, y).values[:-1]:
            values = torch.cat(hidden, dim=2)
            dead = (self.network.activation.backward(torch.ones_like(values), values) < 0.01).all(dim=1)
            row["dead_pct"] = 100 * dead.sum(dim=1).cpu().double() / dead.shape[1]
            singular = np.linalg.svd(hidden[-1].nan_to_num(0, 0, 0).cpu().double().numpy(), compute_uv=False)
            ranks = np.exp(scipy.special.entr(singular / (singular.sum(axis=1, keepdims=True) + 1e-300)).sum(axis=1))
            ranks *= singular.any(axis=1)
            row["effective_rank"] = torch.from_numpy(ranks).float()  # Rounding hides LAPACK's choice of threads.
        return row
