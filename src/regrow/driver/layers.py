"""A torch model's layers with their biases, for the methods that change how they learn."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from regrow.driver.parts import ModelPart
from regrow.errors import InputError
from regrow.models.layers import parameters_of
from regrow.models.optimizers import restarting
from regrow.models.weights import Weight
from regrow.ops.updates import Layer, Rule
from regrow.views.network import Layers


class ModelLayers(ModelPart, Layers):
    """A bias belongs to its layer if the same optimizer trains both."""

    @cached_property
    def _biases(self) -> list[Tensor | None]:
        held = [set(map(id, parameters_of(optimizer))) for optimizer in self.network.optimizers]

        def bias_of(weight: Weight) -> Tensor | None:
            bias = weight.bias
            together = any({id(bias), id(weight.parameter)} <= ids for ids in held)
            return bias if bias is not None and together and self.trained(bias) else None

        return list(map(bias_of, self.weights))

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that train any of the layers."""
        own = set(map(id, self.touched))
        return [each for each in self.network.optimizers if not own.isdisjoint(map(id, parameters_of(each)))]

    @property
    def widths(self) -> list[int]:
        return [inputs + (bias is not None) for (_, inputs), bias in zip(self.shapes, self._biases, strict=True)]

    def parameters(self) -> Tensor:
        layers = zip(self.weights, self._biases, strict=True)
        return torch.cat([_joined(weight, weight.parameter, bias).flatten(1) for weight, bias in layers], dim=1)

    def count_update(self, optimizer: Optimizer) -> int:
        """Its number, from 1. One of several optimizers may make many updates in a step."""
        place = list(self.network.optimizers).index(optimizer)
        self._updates[place] = self._updates.get(place, 0) + 1
        return self._updates[place]

    @cached_property
    def _updates(self) -> dict[int, int]:
        return dict(self._saved.get("updates", {}))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates": dict(self._updates)}

    @contextmanager
    def updating(self, optimizer: Optimizer, rule: Rule) -> Iterator[Sequence[Layer]]:
        """The layers that the optimizer's update moves. What the rule changes in them goes back into the model."""
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        sizes = [outputs * width for (outputs, _), width in zip(self.shapes, self.widths, strict=True)]
        scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales the gradients itself.
        layers = []
        for place, memory in enumerate(rule.memory.split(sizes, dim=2)):
            weight, bias = self.weights[place], self._biases[place]
            if (group := groups.get(id(weight.parameter))) and (gradient := weight.parameter.grad) is not None:
                if gradient.is_sparse:
                    raise InputError(f"{weight.name} has sparse gradients. Put it in `exclude`, or make them dense.")
                factor = -(1 if scale is None else scale) if group.get("maximize") else scale
                lrs = float(group["lr"]), float(groups.get(id(bias), group)["lr"])
                layers.append(_Layer(place, weight, bias, memory, lrs, factor))
        yield layers
        for layer in layers:
            layer.write_back()

    def redraw(self, chosen: Tensor, draws: Tensor) -> None:
        """By PyTorch's default, U(-b, b) with b = 1 / sqrt(fan-in)."""
        layers = zip(self.weights, chosen[0].split(self.sizes), draws[0].split(self.sizes), strict=True)
        for weight, own, values in layers:
            if (new := weight.shaped(own)).any():
                self._renew(weight, new, weight.shaped(values)[new] / math.sqrt(weight.shape[1]))

    def _renew(self, weight: Weight, new: Tensor, values: Tensor) -> None:
        twins: Sequence[Tensor] = [twin for average in self.network.averages for twin in average.weight(weight)]
        with restarting(weight.parameter, self.network.optimizers, lambda tensor: (tensor, new)):
            for tensor in weight.parameter, *twins:
                tensor[new.to(tensor.device)] = values.to(tensor)


class _Layer:
    """Copies a weight and its bias into one matrix, of at least float32, only when a rule asks for it.

    `lrs` are the step sizes of the two. The model's gradients are `factor` times those that descend the loss.
    """

    def __init__(
        self,
        place: int,
        weight: Weight,
        bias: Tensor | None,
        memory: Tensor,
        lrs: tuple[float, float],
        factor: Tensor | int | None,
    ) -> None:
        self.place, self.fan_in = place, weight.shape[1]
        self.memory = memory.unflatten(2, (weight.shape[0], self.fan_in + (bias is not None)))
        self._weight, self._bias, self._lrs, self._factor = weight, bias, lrs, factor
        self._versions: dict[str, int] = {}

    @cached_property
    def weights(self) -> Tensor:
        return self._noted("weights", _joined(self._weight, self._weight.parameter, self._bias))

    @cached_property
    def gradients(self) -> Tensor:
        bias, gradient = self._bias, cast(Tensor, self._weight.parameter.grad)
        slope = None if bias is None else torch.zeros_like(bias) if bias.grad is None else bias.grad
        joined = _joined(self._weight, gradient, slope)
        return self._noted("gradients", joined if self._factor is None else joined.div_(self._factor))

    @property
    def lr(self) -> float | Tensor:
        own, of_bias = self._lrs
        return own if own == of_bias else self.weights.new_tensor([own] * self.fan_in + [of_bias])

    def write_back(self) -> None:
        changed = {name for name, version in self._versions.items() if getattr(self, name)._version != version}
        parameter, slope = self._weight.parameter, None if self._bias is None else self._bias.grad
        if "weights" in changed:
            self._write(self.weights, parameter, None if slope is None else self._bias)
        if "gradients" in changed:
            gradients = self.gradients if self._factor is None else self.gradients * self._factor
            self._write(gradients, cast(Tensor, parameter.grad), slope)

    def _noted(self, name: str, joined: Tensor) -> Tensor:
        self._versions[name] = joined._version
        return joined

    def _write(self, joined: Tensor, tensor: Tensor, bias: Tensor | None) -> None:
        target = self._weight.oriented(tensor)
        target.copy_(joined[0, :, : self.fan_in].reshape(target.shape))
        if bias is not None:
            bias.copy_(joined[0, :, -1])


def _joined(weight: Weight, tensor: Tensor, bias: Tensor | None) -> Tensor:
    """A copy [1, outputs, width]."""
    columns = [weight.matrix(tensor.detach()), *([] if bias is None else [bias.detach()[:, None]])]
    return torch.cat(columns, dim=1).to(torch.promote_types(tensor.dtype, torch.float32))[None]
