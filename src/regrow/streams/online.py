"""The view of a perceptron from `ops.online`, and its hidden units."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.ops import ablation, mlp, random
from regrow.ops.perceptron import Perceptron, Record
from regrow.streams.network import Stream, StreamPart
from regrow.views import View
from regrow.views.network import Layers
from regrow.views.state import State
from regrow.views.units import Consumer, Signals, Units

GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1.0, "linear": 1.0}


def kaiming_limit(fan_in: float, activation: str) -> float:
    """Of uniform weights that keep the variance of the activations."""
    return GAINS[activation] * math.sqrt(3 / fan_in)


def uniform_rows(keys: Tensor, count: int, fan_in: int, limit: float) -> Tensor:
    """[S, count, fan_in]."""
    return random.uniform(keys, 0, count * fan_in, limit).view(len(keys), count, fan_in)


@dataclass
class OnlineView(View):
    """Its layers are the network's from `first` on: by default, those that read hidden units.

    Before the first window it has no steps and no `record`.
    """

    seeds: tuple[int, ...]
    start: int
    network: Perceptron
    layers: list[tuple[Tensor, Tensor]]
    x: Tensor
    record: Record
    moments: list[tuple[Tensor, Tensor]]
    """The optimizer's for each layer, [slots, S, ...], which a new weight starts without."""
    first: int = 1
    _signals: dict[int, Signals] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stop, self.shapes = self.start + self.x.shape[1], mlp.shapes(self.network.sizes[self.first :])

    @cached_property
    def whole(self) -> "OnlineView":
        return replace(self, first=0, _signals={})

    @property
    def weights(self) -> Tensor:
        return self.join(lambda layer: self.layers[self.first + layer][0])

    @property
    def mask(self) -> Tensor:
        return self.x.new_ones((len(self.seeds), sum(map(math.prod, self.shapes))), dtype=torch.bool)

    @property
    def device(self) -> torch.device:
        return self.x.device

    def inputs(self, layer: int) -> Tensor:
        return (self.x, *self.record.values)[self.first + layer]

    def output_gradients(self, layer: int) -> Tensor:
        return self.record.slopes[self.first + layer]

    def layer_weights(self, layer: int) -> Tensor:
        return self._paths[layer]

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        functions = [*[self.network.activation.function] * (len(self.shapes) - 1), torch.positive]
        inputs = map(self.inputs, range(len(self.shapes)))
        parts = zip(self._paths, inputs, self.record.sums[self.first :], functions, strict=True)
        return ablation.output_change([ablation.Stage(*part) for part in parts], dropped, first)

    def signals(self, layer: int) -> Signals:
        if layer not in self._signals:
            self._signals[layer] = Signals(self.inputs(layer).unsqueeze(2))
        return self._signals[layer]

    @cached_property
    def _paths(self) -> list[Tensor]:
        if not self.record.path:
            raise InputError(
                "This criterion follows each weight through every step, which only optimizer=sgd and decorrelated "
                "allow. Use one of those, or a pruner such as magnitude, contribution or refit."
            )
        return [self.record.path(self.first + layer) for layer in range(len(self.shapes))]


class OnlineLayers(StreamPart, Layers):
    """`limits` has each layer's first weights' largest size."""

    def __init__(self, stream: Stream, flat: Callable[[], Tensor], limits: Sequence[float]) -> None:
        super().__init__(stream)
        self._flat, self._limits = flat, limits
        self.units, self.names = (), [f"layer {place + 1}" for place in range(len(limits))]

    @property
    def view(self) -> OnlineView:
        assert isinstance(self.stream.view, OnlineView)
        return self.stream.view.whole

    @property
    def widths(self) -> list[int]:
        return [inputs + 1 for inputs in self.view.network.sizes[:-1]]

    def parameters(self) -> Tensor:
        return self._flat().clone()

    def redraw(self, chosen: Tensor, draws: Tensor) -> None:
        view = self.view
        for layer, (new, values) in enumerate(zip(view.split(chosen), view.split(draws), strict=True)):
            weights = view.layers[layer][0]
            weights.copy_(torch.where(new, values * self._limits[layer], weights))
            view.moments[layer][0].masked_fill_(new, 0)


class OnlineUnits(Units):
    """`latest()` gives the latest window, and `limit` is the largest size of a new incoming weight."""

    def __init__(
        self, latest: Callable[[], OnlineView], seeds: tuple[int, ...], sizes: tuple[int, ...], layer: int, limit: float
    ) -> None:
        self._latest, self.seeds, self.layer, self._limit = latest, seeds, layer, limit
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
        return uniform_rows(keys, count, self.fan_in, self._limit)

    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        (weights, bias), (onward, _) = self.view.layers[self.layer : self.layer + 2]
        seeds, units = chosen.nonzero(as_tuple=True)  # A mask would take a pass over all the weights.
        weights[seeds, units], bias[seeds, units], onward[seeds, :, units] = incoming, 0, 0
        (weights, bias), (onward, _) = self.view.moments[self.layer : self.layer + 2]
        for moments in (weights, bias, onward.mT) if len(weights) else ():
            moments[:, seeds, units] = 0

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
