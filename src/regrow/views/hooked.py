"""The view of one mini-batch of anyone's model. It is one step, in which all examples weigh the same."""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.models.layers import Layer
from regrow.models.recorder import Call
from regrow.ops import random
from regrow.views.base import View
from regrow.views.patches import input_patches, output_patches

if TYPE_CHECKING:
    from regrow.views.host import HookedModel

Form = Callable[[Tensor], Tensor]
_FLOATS_AT_ONCE = 2**23


class HookedView(View):
    """S is 1. Where a weight meets several positions of an example, as in a convolution or a sequence,
    |w * x| is their mean and the example's gradient is their sum. The loss is taken to be the batch's mean.
    """

    def __init__(self, host: "HookedModel", start: int, loss_factor: float = 1.0) -> None:
        self.host, self.start, self.stop, self._loss_factor = host, start, start + 1, loss_factor
        self.seeds, self.shapes = host.seeds, host.shapes

    @property
    def weights(self) -> Tensor:
        return self.join(lambda layer: self._matrix(layer)[None])

    @property
    def mask(self) -> Tensor:
        return self.host.mask

    @property
    def remaining(self) -> Tensor:
        return self.host.remaining

    def trace_dtype(self, decay: float) -> torch.dtype:
        """Float32 halves the cost of a step, and errs by about 6e-8 / (1 - decay) at the worst."""
        return torch.float32 if decay <= 0.9999 else super().trace_dtype(decay)

    def inputs(self, layer: int) -> Tensor:
        """Each position of each example is a row."""
        return self._rows([input_patches(call.layer, call.inputs) for call in self.calls(layer)], layer, 1)

    def output_gradients(self, layer: int) -> Tensor:
        parts = [output_patches(call.layer, _gradient(call)) for call in self._differentiated(layer, self.calls(layer))]
        return self._rows(parts, layer, 0) * self._loss_factor * (len(parts[0]) if parts else 0)

    def example_weights(self, decay: float, layer: int = 0) -> Tensor:
        rows = self.inputs(layer).shape[1]
        return torch.full((rows,), (1 - decay) / max(1, rows), device=self.device)

    def activation_sum(self, decay: float) -> Tensor:
        def mean_input(layer: int) -> Tensor:
            means = [
                input_patches(call.layer, call.inputs.abs().mean(dim=0, keepdim=True, dtype=torch.float32))[0].mean(
                    dim=1
                )
                for call in self.calls(layer)
            ]
            return (
                reduce(torch.add, means) * ((1 - decay) / len(means))
                if means
                else torch.zeros(1, 1, device=self.device)
            )

        out = torch.empty_like(self.mask, dtype=torch.float32)
        for layer, part in enumerate(self.split(out)):
            factors = mean_input(layer)
            torch.abs(self._matrix(layer), out=part[0]).unflatten(0, (len(factors), -1)).mul_(factors[:, None])
        return out

    def gradient_sum(self, decay: float) -> Tensor:
        out = torch.empty_like(self.mask, dtype=torch.float32)
        for layer, part in enumerate(self.split(out)):
            total = self._gradient_total(layer, self.calls(layer), torch.abs, (1 - decay) * self._loss_factor)
            torch.abs(self._matrix(layer), out=part[0]).mul_(total)
        return out

    def second_order_sum(self, decay: float, curvature: float, labels: bool) -> Tensor:
        """With labels, each example's squared gradient stands in for the loss's curvature.

        Without, a network that learns is its own reference: only the squared change in the outputs is left,
        which one more pass estimates along a random direction.
        """
        examples = self._examples()

        def signs(count: int) -> Tensor:
            return random.uniform(random.keys(self.seeds, f"signs at {self.start}", self.device), 0, count)[0].sign()

        def with_labels(layer: int) -> Tensor:
            w, calls = self._matrix(layer), self.calls(layer)
            slope, square = (
                self._gradient_total(layer, calls, form, self._loss_factor) for form in (torch.clone, torch.square)
            )
            return (0.5 * curvature * examples * w.square() * square - w * slope)[None]

        if labels:
            return (1 - decay) * self.join(with_labels)
        slopes = self.host.recorder.output_slopes(signs)
        squares = self.join(lambda layer: self._gradient_total(layer, slopes[layer], torch.square, 1.0)[None])
        return (1 - decay) * curvature / examples * self.weights.square() * squares

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        changes = []
        for positions in dropped[0, 0].long():
            intact = self._intact
            with self.host.without(positions):
                changes.append((self.host.recorder.replay() - intact).abs().sum() / self._examples())
        return torch.stack(changes)[None, None]

    def calls(self, layer: int) -> list[Call]:
        """None at all if the batch did not use the layer. Raises if its use cannot be seen."""
        weight, calls = self.host.weights[layer], self.host.recorder.calls[layer]
        if calls:
            self.host.seen.add(layer)
        self.host.asked.add(layer)
        hidden_use = layer not in self.host.seen and weight.parameter.grad is not None
        if hidden_use or not all(isinstance(owner, Layer) for owner in weight.owners):
            raise self.host.unobservable(layer)
        return calls

    @cached_property
    def _intact(self) -> Tensor:
        return self.host.recorder.intact_output()

    def _examples(self) -> int:
        return next((len(calls[0].inputs) for calls in self.host.recorder.calls if calls), 1)

    def _matrix(self, layer: int) -> Tensor:
        return self.host.weights[layer].parameter.detach().flatten(1).float()

    def _differentiated(self, layer: int, calls: list[Call]) -> list[Call]:
        if not all(call.differentiable for call in calls):
            raise InputError(
                f"No gradient reaches {self.host.weights[layer].name}. Unfreeze it, or leave it out of `layers`."
            )
        return calls

    def _rows(self, patches: list[Tensor], layer: int, side: int) -> Tensor:
        if any(part.shape[1] > 1 for part in patches):
            raise InputError(f"{self.host.weights[layer].name} has groups, and so no single matrix of inputs.")
        empty = torch.empty(0, self.shapes[layer][side], device=self.device)
        return torch.cat([empty, *(part.flatten(0, 2).float() for part in patches)])[None]

    def _gradient_total(self, layer: int, calls: list[Call], form: Form, scale: float) -> Tensor:
        """[outputs, fan-in]: the sum over examples of form(scale * that example's part of the gradient)."""
        calls = [call for call in self._differentiated(layer, calls) if call.gradient is not None]
        if len(calls) == 1 and calls[0].inputs.dim() == 2:  # One outer product an example, so `form` factorises.
            return form(_gradient(calls[0]) * scale).T @ form(calls[0].inputs.float())
        total = torch.zeros(self.shapes[layer], device=self.device)
        for count in {len(call.inputs) for call in calls}:
            same = [call for call in calls if len(call.inputs) == count]  # Uses of a shared weight add up first.
            size = total.numel() + total.shape[1] * _gradient(same[0])[0].numel() // len(total)
            for part in torch.arange(count, device=self.device).split(max(1, _FLOATS_AT_ONCE // size)):
                each = sum(
                    output_patches(call.layer, _gradient(call, part) * scale).mT
                    @ input_patches(call.layer, call.inputs[part].float())
                    for call in same
                )
                total += form(each).sum(dim=0).view_as(total)  # type: ignore[arg-type]
        return total


def _gradient(call: Call, part: Tensor | slice = slice(None)) -> Tensor:
    if call.gradient is None:
        with torch.no_grad():  # Only for its shape: the loss does not depend on this call.
            return torch.zeros_like(call.layer(call.inputs[part].to(call.layer.weight)), dtype=torch.float32)
    return call.gradient[part].float()
