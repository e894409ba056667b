"""The view of networks from `ops.mlp` whose weights stay fixed through the window."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from regrow.ops import mlp, random
from regrow.ops.backend import has_kernel
from regrow.ops.kernels import ablation, frozen, tiles
from regrow.views.base import View


@dataclass(frozen=True)
class FrozenNetworks:
    seeds: tuple[int, ...]
    sizes: mlp.Sizes
    weights: Tensor
    mask: Tensor
    data: mlp.Examples
    stream_keys: Tensor

    def picks(self, start: int, stop: int) -> Tensor:
        """[S, steps] rows of the data, drawn with replacement."""
        return random.integers(self.stream_keys, start, stop - start, len(self.data))

    def view(self, start: int, stop: int) -> "FrozenView":
        return (_KernelView if has_kernel(self.weights) else FrozenView)(self, start, stop)


class FrozenView(View):
    """The loss is the squared error."""

    def __init__(self, networks: FrozenNetworks, start: int, stop: int) -> None:
        self.networks, self.start, self.stop = networks, start, stop
        self.seeds, self.shapes = networks.seeds, mlp.shapes(networks.sizes)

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

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        steps, positions = slice(first, first + dropped.shape[1]), dropped.long()
        layers = self.split(self.weights)
        values = self.weights.gather(1, positions.flatten(1)).view_as(positions)
        units, change, offset = self._levels[0][:, steps, None], None, 0
        # Only differences from the intact network are propagated, so a drop without effect gives exactly 0.
        for layer, intact in zip(layers, self._levels, strict=False):
            outputs, inputs = layer.shape[1:]
            local, sums = positions - offset, (intact[:, steps] @ layer.mT)[:, :, None]
            here, local = (local >= 0) & (local < outputs * inputs), local.clamp(0, outputs * inputs - 1)
            lost = units.expand(*positions.shape[:3], -1).gather(3, local % inputs) * values * here
            shift = lost.new_zeros((*positions.shape[:3], outputs)) if change is None else change @ layer.mT[:, None]
            units = mlp.activate(sums + shift.scatter_add_(3, local // inputs, -lost), layer is layers[-1])
            change, offset = units - mlp.activate(sums, layer is layers[-1]), offset + outputs * inputs
        assert change is not None
        return change.abs().sum(dim=3)

    @cached_property
    def _picks(self) -> Tensor:
        return self.networks.picks(self.start, self.stop)

    @cached_property
    def _levels(self) -> list[Tensor]:
        return mlp.forward(self.split(self.weights), self.networks.data[self._picks])

    @cached_property
    def _errors(self) -> Tensor:
        return self._levels[-1] - self.networks.data.labels[self._picks, None]

    @cached_property
    def _slopes(self) -> list[Tensor]:
        return mlp.backward(self.split(self.weights), self._levels, 2 * self._errors)


class _KernelView(FrozenView):
    """Computes the same sums tile by tile, without storing any layer's activations."""

    def activation_sum(self, decay: float) -> Tensor:
        out = torch.empty_like(self.weights, dtype=torch.float64)
        frozen.activation_sum(out, *self._network, self._picks, decay)
        return out

    def gradient_sum(self, decay: float) -> Tensor:
        out = torch.empty_like(self.weights, dtype=torch.float64)
        frozen.gradient_sum(out, *self._network, self._picks, self.networks.data.labels, decay)
        return out

    def ablation_sum(self, decay: float) -> Tensor:
        out = torch.empty_like(self.weights, dtype=torch.float64)
        ablation.ablation_sum(out, *self._network, self._picks, decay)
        return out

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        picks = self.networks.picks(self.start + first, self.start + first + dropped.shape[1])
        out = self.weights.new_empty(dropped.shape[:3])
        ablation.output_change(out, *self._network, picks, dropped.int().contiguous())
        return out

    @property
    def _network(self) -> tuple[object, Tensor, Tensor]:
        return tiles.plan(self.networks.sizes), self.weights, self.networks.data.rows.view(-1)
