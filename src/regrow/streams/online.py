"""The view of a perceptron from `ops.online`, and its hidden units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from regrow.ops import ablation, mlp, random
from regrow.ops.online import Perceptron, Record, weight_path
from regrow.views import View
from regrow.views.state import State
from regrow.views.units import Consumer, Signals, Units

GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1.0, "linear": 1.0}


def kaiming(keys: Tensor, count: int, fan_in: int, activation: str) -> Tensor:
    """[S, count, fan_in] uniform weights that keep the variance of the activations."""
    return random.uniform(keys, 0, count * fan_in, GAINS[activation] * math.sqrt(3 / fan_in)).view(-1, count, fan_in)


@dataclass
class OnlineView(View):
    """Its layers are those that read hidden units: all but the network's first."""

    seeds: tuple[int, ...]
    start: int
    network: Perceptron
    layers: list[tuple[Tensor, Tensor]]
    initial: list[Tensor]
    """The weights of the view's layers before the window."""
    x: Tensor
    record: Record
    lr: float
    l2: float
    _signals: dict[int, Signals] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stop, self.shapes = self.start + self.x.shape[1], mlp.shapes(self.network.sizes[1:])

    @property
    def weights(self) -> Tensor:
        return self.join(lambda layer: self.layers[layer + 1][0])

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self.weights, dtype=torch.bool)

    @property
    def device(self) -> torch.device:
        return self.x.device

    def inputs(self, layer: int) -> Tensor:
        return self.record.values[layer]

    def output_gradients(self, layer: int) -> Tensor:
        return self.record.slopes[layer + 1]

    def layer_weights(self, layer: int) -> Tensor:
        return self._paths[layer]

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        functions = [*[self.network.activation.function] * (len(self.shapes) - 1), torch.positive]
        parts = zip(self._paths, self.record.values, self.record.sums[1:], functions, strict=False)
        return ablation.output_change([ablation.Stage(*part) for part in parts], dropped, first)

    def signals(self, layer: int) -> Signals:
        return self._signals.setdefault(layer, Signals(self.inputs(layer)[:, :, None]))

    @cached_property
    def _paths(self) -> list[Tensor]:
        return [
            weight_path(initial, self.inputs(layer), self.output_gradients(layer), self.lr, self.l2)[:, :-1]
            for layer, initial in enumerate(self.initial)
        ]


class OnlineUnits(Units):
    """`latest()` gives the latest window."""

    def __init__(
        self,
        latest: Callable[[], OnlineView],
        seeds: tuple[int, ...],
        sizes: tuple[int, ...],
        layer: int,
        activation: str,
    ) -> None:
        self._latest, self.seeds, self.layer, self.activation = latest, seeds, layer, activation
        self.name, (self.fan_in, self.count, self.fan_out) = f"hidden layer {layer + 1}", sizes[layer : layer + 3]

    @property
    def view(self) -> OnlineView:
        return self._latest()

    def outgoing(self, flat: Tensor) -> list[Tensor]:
        return [self.view.split(flat)[self.layer].mT]

    def consumers(self) -> list[Consumer]:
        weights, bias = self.view.layers[self.layer + 1]
        return [Consumer(weights[..., None], bias)]

    def activations(self) -> Signals:
        return self.view.signals(self.layer)

    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        return self.view.record.incoming(self.layer) / self.fan_in, self.outgoing_sizes()

    def outgoing_sizes(self) -> Tensor:
        return self.view.record.outgoing(self.layer) / self.fan_out

    def draw(self, keys: Tensor, count: int) -> Tensor:
        return kaiming(keys, count, self.fan_in, self.activation)

    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        (weights, bias), (onward, _) = self.view.layers[self.layer : self.layer + 2]
        weights[chosen], bias[chosen], onward.mT[chosen] = incoming, 0, 0

    def examples(self) -> State:
        inputs = self.view.inputs(self.layer - 1) if self.layer else self.view.x
        return {
            "inputs": inputs,
            "activations": self.view.inputs(self.layer),
            "targets": -self.view.output_gradients(self.layer),
        }

    def respond(self, examples: State, candidates: Tensor) -> Tensor:
        new = self.view.network.activation.function(examples["inputs"] @ candidates.mT)
        return torch.cat([examples["activations"], new], dim=2)
