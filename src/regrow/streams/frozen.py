"""The view of networks from `ops.mlp` whose weights stay fixed through the window."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from regrow.ops import mlp, random
from regrow.ops.ablation import Stage, output_change
from regrow.ops.frozen import Tiled
from regrow.views import Term, View


@dataclass(frozen=True)
class FrozenNetworks:
    seeds: tuple[int, ...]
    sizes: mlp.Sizes
    weights: Tensor
    mask: Tensor
    data: mlp.Examples
    stream_keys: Tensor
    unpruned: Tensor

    @cached_property
    def unpruned_outputs(self) -> Tensor:
        """[S, examples], for all of the data."""
        return mlp.predict_all(self.unpruned, self.sizes, self.data)

    def picks(self, start: int, stop: int) -> Tensor:
        """[S, steps] rows of the data, drawn with replacement."""
        return random.integers(self.stream_keys, start, stop - start, len(self.data))

    def view(self, start: int, stop: int) -> "FrozenView":
        return FrozenView(self, start, stop)


class FrozenView(View):
    """The loss is the squared error: against the data's labels, or without `labels` the unpruned network's outputs."""

    def __init__(self, networks: FrozenNetworks, start: int, stop: int, labels: bool = True) -> None:
        self.networks, self.start, self.stop, self._labels = networks, start, stop, labels
        self._tiled = Tiled.if_available(networks.weights, networks.sizes, networks.data)
        self.seeds, self.shapes = networks.seeds, mlp.shapes(networks.sizes)
        self._slope_sums: dict[float, Tensor] = {}

    @property
    def weights(self) -> Tensor:
        return self.networks.weights

    @property
    def mask(self) -> Tensor:
        return self.networks.mask

    def disconnected(self) -> Tensor:
        return mlp.disconnected(self.mask, self.networks.sizes)

    def inputs(self, layer: int) -> Tensor:
        return self._levels[layer]

    def output_gradients(self, layer: int) -> Tensor:
        return self._slopes[layer]

    def against_unpruned(self) -> View:
        return FrozenView(self.networks, self.start, self.stop, labels=False)

    def trace_sum(self, decay: float, *terms: Term) -> Tensor:
        match terms:
            case [Term("contribution", "abs", 1)] if self._tiled:
                return self._tiled.contribution_sizes(self._picks, decay)
            case [Term("loss_change", "abs", 1)] if self._tiled and self._labels:
                return self._tiled.loss_change_sizes(self._picks, decay)
            case [Term("loss_change", "plain", 1), Term("output_change", "square", coefficient)] if self._tiled:
                return self._quadratic(self._tiled, decay, 1, coefficient)
            case [Term("loss_change", "plain", 1)] if self._tiled:
                return self._quadratic(self._tiled, decay, 1, 0)
            case [Term("output_change", "square", coefficient)] if self._tiled:
                return self._quadratic(self._tiled, decay, 0, coefficient)
        return super().trace_sum(decay, *terms)

    def ablation_sum(self, decay: float) -> Tensor:
        return self._tiled.ablations(self._picks, decay) if self._tiled else super().ablation_sum(decay)

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        if not self._tiled:
            return output_change(self._stages, dropped, first)
        start = self.start + first
        return self._tiled.output_change(self.networks.picks(start, start + dropped.shape[1]), dropped)

    def _output_slopes(self, layer: int) -> Tensor:
        return self._unit_slopes[layer]

    def _quadratic(self, tiled: Tiled, decay: float, first: float, second: float) -> Tensor:
        """The sum of -first * w * dL/dw + second * (w * df/dw)^2. Terms that are asked for apart share one pass."""
        if decay not in self._slope_sums:
            self._slope_sums[decay] = tiled.slopes(self._picks, decay, self._targets)
        (slopes, squares), weights = self._slope_sums[decay].unbind(1), self.weights.double()
        return (second * weights).mul_(squares).sub_(slopes, alpha=first).mul_(weights)

    @property
    def _targets(self) -> Tensor:
        return self.networks.data.labels[None] if self._labels else self.networks.unpruned_outputs

    @cached_property
    def _stages(self) -> list[Stage]:
        layers = self.split(self.weights)
        return [
            Stage(layer[:, None], inputs, inputs @ layer.mT, partial(mlp.activate, is_output=layer is layers[-1]))
            for layer, inputs in zip(layers, self._levels, strict=False)
        ]

    @cached_property
    def _picks(self) -> Tensor:
        return self.networks.picks(self.start, self.stop)

    @cached_property
    def _levels(self) -> list[Tensor]:
        return mlp.forward(self.split(self.weights), self.networks.data[self._picks])

    @cached_property
    def _errors(self) -> Tensor:
        return self._levels[-1] - self._targets.expand(len(self.seeds), -1).gather(1, self._picks)[..., None]

    @cached_property
    def _slopes(self) -> list[Tensor]:
        return mlp.backward(self.split(self.weights), self._levels, 2 * self._errors)

    @cached_property
    def _unit_slopes(self) -> list[Tensor]:
        """An example without error still has a direction, since there is one output."""
        return mlp.backward(self.split(self.weights), self._levels, torch.where(self._errors < 0, -1.0, 1.0))
