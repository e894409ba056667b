"""Online regression on random features (Shah 2023, chapter 6)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.data.teacher import CALIBRATION_EXAMPLES, Teacher, random_features
from regrow.errors import flag, fraction, one_of, positive, whole
from regrow.estimators import AllPairs
from regrow.ops import features as ops
from regrow.ops import random
from regrow.streams.readout import ReadoutView
from regrow.tasks.base import StreamTask
from regrow.tasks.memory import require_memory
from regrow.tasks.plain import sequential
from regrow.views.state import State
from regrow.views.units import Consumer, Signals, Units

_WINDOW_FLOATS = 2**22
"""Bounds a window's features for each seed, so that memory does not grow with wide layers."""


class Synthetic(StreamTask):
    """Sigmoid features, normalised online, under a linear readout that learns by SGD (Shah 2023, ch. 6 and Alg. 4).

    A feature h becomes `z = (h - mean) / sqrt(variance)`, and then `w <- w + lr * ((y - w.z) * z - l2 * w)`. The target
    y comes from a fixed teacher of the same form. The defaults follow the thesis's experiments; its text has
    `input_limit=1` and `teacher="raw"`.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Examples, one at a step.
        features: The learner's width.
        teacher_features: The teacher's width.
        inputs: Their number. Each feature reads a random subset, with weights from U(-1, 1).
        input_limit: Inputs come from U(-input_limit, input_limit).
        teacher: Its features are "raw", "centred" on 0.5, or "standardised": centred, and scaled by a deviation
            that we measure once, where the thesis's experiments track it.
        lr: The step size.
        l2: The weight decay.
        normaliser_decay: Of the running mean and variance.
        variance_floor: The least that the running variance can be.
        correlations: Whether to log `correlated_pct`, the share of mature features with a correlation |r| > 0.85
            to another mature one. It costs O(features^2).
        maturity: For that metric, a feature older than this many steps is mature.
        log_every: Steps between rows of metrics. `mse` is taken before the update, over a row's last 1,000 steps.
        window: The most steps that are computed at once.

    Example:
        >>> task = Synthetic([0, 1], steps=3000, log_every=1000)
        >>> replacer = GenerateAndTest(Activation(), every=1000, newborn="median")
        >>> fit(task, replacer, Decorrelator(AllPairs()))
        >>> list(task.history.steps), replacer.history["removed"].tolist()  # A fifth of the 25 features go.
        ([1000, 2000, 3000], [5, 5, 5])
    """

    metrics = ("mse", "correlated_pct")
    view: ReadoutView
    incoming: Tensor
    weights: Tensor
    mean: Tensor
    variance: Tensor
    born: Tensor

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int = 20_000_000,
        features: int = 25,
        teacher_features: int = 100,
        inputs: int = 5,
        input_limit: float = 10.0,
        teacher: str = "standardised",
        lr: float = 0.01,
        l2: float = 0.0,
        normaliser_decay: float = 0.999,
        variance_floor: float = 0.001,
        correlations: bool = True,
        maturity: int = 100_000,
        log_every: int = 10_000,
        window: int = 10_000,
    ) -> None:
        self.features, self.inputs = whole("features", features), whole("inputs", inputs)
        width = ops.padded_width(self.features)
        super().__init__(seeds, steps, min(whole("window", window), max(1, _WINDOW_FLOATS // width)), log_every)
        self.lr, self.l2 = positive("lr", lr), positive("l2", l2, zero=True)
        self.normaliser = (fraction("normaliser_decay", normaliser_decay), positive("variance_floor", variance_floor))
        self.maturity, self.units = whole("maturity", maturity, least=0), [_Features(self)]
        self._all_pairs = AllPairs() if flag("correlations", correlations) else None
        self._correlations: State = {}
        if self._all_pairs:
            self._all_pairs.check(self.units[0])
        drawn = (width + whole("teacher_features", teacher_features)) * self.inputs
        floats = self.window * (width + 2 * self.inputs + 8) + 8 * drawn + CALIBRATION_EXAMPLES * self.inputs
        require_memory(4 * len(self.seeds) * floats, "Lower runs, task.window or the numbers of features.")
        self.teacher = Teacher(
            self.seeds,
            int(teacher_features),
            self.inputs,
            positive("input_limit", input_limit),
            one_of("teacher", teacher, ("standardised", "centred", "raw")),
        )
        count = len(self.seeds)
        self.register_buffer("incoming", torch.zeros(count, self.inputs, width))
        for name, value in {"weights": 0.0, "mean": 0.5, "variance": 1.0}.items():
            self.register_buffer(name, torch.full((count, width), value))
        self.register_buffer("born", torch.zeros(count, self.features, dtype=torch.long))
        first = self.units[0].draw(random.keys(self.seeds, "first features"), self.features)
        self.replace(torch.ones_like(self.born, dtype=torch.bool), first.flatten(0, 1))

    def parameter_count(self) -> int:
        return (self.inputs + 1) * self.features

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        """The normaliser stands still, as a part of the readout."""
        names, count = ("incoming", "weights", "mean", "variance"), int(settings["features"])
        incoming, weights, mean, variance = (checkpoint["state_dict"][name][index][..., :count] for name in names)
        readout = weights / variance.sqrt()
        return sequential([(incoming.T, None), (readout[None], -(readout @ mean)[None])], "sigmoid")

    def on_fit_start(self) -> None:
        self._z = self.weights.new_empty(self.window * self.weights.numel())  # Fresh pages would cost a third more.
        if self._all_pairs:
            initial = self._all_pairs.initial(self.units[0], self.device)
            self._correlations = {"r": self._correlations.get("r", initial["r"]).to(initial["r"])}

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        self.examples = x, y = self.teacher(window.start, window.stop)
        z = self._z[: len(window) * self.weights.numel()].view(len(self.seeds), len(window), -1)
        ops.normalise(z, x, self.incoming, self.mean, self.variance, *self.normaliser)
        descent = ops.learn(self.weights, z, y, self.lr, self.l2)
        self.view = ReadoutView(self.seeds, window.start, descent, self.weights[:, : self.features])
        if self._all_pairs:
            self._all_pairs.observe(self._correlations, self.view.signals, len(window))
        return {"mse": descent.errors[:, measured.start - window.start :].square()}

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        if not self._all_pairs:
            return {"mse": means["mse"]}
        mature = self.position - self.born > self.maturity
        linked = (self._correlations["r"].abs() > self._all_pairs.threshold) & mature[:, None] & mature[..., None]
        linked.diagonal(dim1=1, dim2=2).zero_()
        share = linked.any(dim=2).sum(dim=1).cpu().double() / mature.sum(dim=1).cpu()
        return {"mse": means["mse"], "correlated_pct": 100 * share}

    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        self.incoming.mT[:, : self.features][chosen] = incoming
        for state, value in (self.weights, 0), (self.mean, 0), (self.variance, 1), (self.born, self.position):
            state[:, : self.features].masked_fill_(chosen, value)
        if self._all_pairs and self._correlations:
            self._all_pairs.forget(self._correlations, chosen)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"correlations": self._correlations}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._correlations = dict(state["correlations"])


class _Features(Units):
    def __init__(self, task: Synthetic) -> None:
        self.task, self.name, self.count, self.seeds = task, "the learner", task.features, task.seeds

    @property
    def view(self) -> ReadoutView:
        return self.task.view

    def outgoing(self, flat: Tensor) -> list[Tensor]:
        return [flat[..., None]]

    def consumers(self) -> list[Consumer]:
        return [Consumer(self.task.weights[:, None, : self.count, None], None)]

    def activations(self) -> Signals:
        return self.task.view.signals

    def normalised(self, statistics: State, decay: float) -> Signals:
        return self.activations()

    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        incoming = self.task.incoming[..., : self.count].abs().mean(dim=1, keepdim=True)
        return incoming, self.task.view.layer_weights(0)[:, :, 0].abs()

    def examples(self) -> State:
        return {"inputs": self.task.examples[0], "targets": self.task.examples[1][..., None]}

    def respond(self, examples: State, candidates: Tensor) -> Tensor:
        return ops.respond(examples["inputs"], torch.cat([self.task.incoming[..., : self.count], candidates.mT], dim=2))

    def draw(self, keys: Tensor, count: int) -> Tensor:
        return random_features(keys, count, self.task.inputs)

    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        self.task.replace(chosen, incoming)
