"""The view of networks from `ops.mlp` whose weights stay fixed through the window."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from regrow.ops import mlp, random
from regrow.ops.ablation import Stage, output_change
from regrow.ops.backend import has_kernel
from regrow.ops.kernels import ablation, frozen
from regrow.ops.kernels.layout import Images, Layout, layout
from regrow.views.base import View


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

    def second_order_sum(self, decay: float, curvature: float, labels: bool) -> Tensor:
        f, weights = self._levels[-1], self.example_weights(decay)[:, None]
        errors = f - self._targets(labels).expand(len(f), -1).gather(1, self._picks)[..., None]
        slopes = mlp.backward(self.split(self.weights), self._levels, torch.ones_like(f))
        return self._second_order(2 * weights * errors, curvature * weights, slopes.__getitem__)

    def _targets(self, labels: bool) -> Tensor:
        return self.networks.data.labels[None] if labels else self.networks.unpruned_outputs

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        return output_change(self._stages, dropped, first)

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

    def second_order_sum(self, decay: float, curvature: float, labels: bool) -> Tensor:
        out = torch.empty_like(self.weights, dtype=torch.float64)
        frozen.second_order_sum(out, *self._network, self._picks, self._targets(labels), decay, curvature)
        return out

    def ablation_sum(self, decay: float) -> Tensor:
        out = torch.empty_like(self.weights, dtype=torch.float64)
        ablation.ablation_sum(out, *self._network, self._picks, decay)
        return out

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        picks = self.networks.picks(self.start + first, self.start + first + dropped.shape[1])
        out, dropped = self.weights.new_empty(dropped.shape[:3]), dropped.int().contiguous()
        if dropped.numpy().view("uint32").max(initial=0) >= self.mask.shape[1]:  # The kernel checks no bounds.
            raise IndexError(f"Positions of weights must be from 0 to {self.mask.shape[1] - 1}.")
        ablation.output_change(out, *self._network, picks, dropped)
        return out

    @property
    def _network(self) -> tuple[Layout, Tensor, Images]:
        return layout(self.networks.sizes), self.weights, self.networks.data.packed
