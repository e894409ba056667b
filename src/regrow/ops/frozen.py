"""A window of the networks of `ops.mlp` with their weights fixed, summed tile by tile without storing activations.

These are the CPU kernels of the sums that `views.View` defines in torch. Each gives [S, W] in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import has_kernel
from regrow.ops.mlp import Examples, Sizes


@dataclass(frozen=True)
class Tiled:
    """`picks` is [S, N]. The loss is the squared error."""

    weights: Tensor
    sizes: Sizes
    data: Examples

    @classmethod
    def if_available(cls, weights: Tensor, sizes: Sizes, data: Examples) -> "Tiled | None":
        return cls(weights, sizes, data) if has_kernel(weights) else None

    def contribution_sizes(self, picks: Tensor, decay: float) -> Tensor:
        """|w * x|."""
        return self._sum(kernels.frozen.activation_sum, picks, decay)

    def loss_change_sizes(self, picks: Tensor, decay: float) -> Tensor:
        """|w * dL/dw|, against the data's labels."""
        return self._sum(kernels.frozen.gradient_sum, picks, self.data.labels, decay)

    def slopes(self, picks: Tensor, decay: float, targets: Tensor) -> Tensor:
        """[S, 2, W]: dL/dw against `targets` [S or 1, examples], and (df/dw)^2."""
        out = self.weights.new_empty((len(self.weights), 2, self.weights.shape[1]), dtype=torch.float64)
        return self._fill(out, kernels.frozen.slope_sums, picks, targets, decay)

    def ablations(self, picks: Tensor, decay: float) -> Tensor:
        """|f - f without w|."""
        return self._sum(kernels.ablation.ablation_sum, picks, decay)

    def output_change(self, picks: Tensor, dropped: Tensor) -> Tensor:
        """[S, N, passes] in float32: |f - f without the weights `dropped` [S, N, passes, m]|."""
        out, dropped, count = (
            self.weights.new_empty(dropped.shape[:3]),
            dropped.int().contiguous(),
            self.weights.shape[1],
        )
        if dropped.numpy().view("uint32").max(initial=0) >= count:  # The kernel checks no bounds.
            raise IndexError(f"Positions of weights must be from 0 to {count - 1}.")
        return self._fill(out, kernels.ablation.output_change, picks, dropped)

    def _sum(self, kernel: Callable[..., None], *arguments: object) -> Tensor:
        return self._fill(torch.empty_like(self.weights, dtype=torch.float64), kernel, *arguments)

    def _fill(self, out: Tensor, kernel: Callable[..., None], *arguments: object) -> Tensor:
        kernel(out, kernels.layout.layout(self.sizes), self.weights, self.data.packed, *arguments)
        return out
