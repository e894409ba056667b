"""The hidden units, or channels, of one layer of anyone's model."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from regrow.driver.parts import ModelPart
from regrow.driver.recorder import Call
from regrow.driver.view import ModelView
from regrow.errors import InputError
from regrow.models import layers as model_layers
from regrow.models.coupling import Coupling
from regrow.models.layers import Trained, Weight
from regrow.models.surgery import by_unit, moments, unit_tensors
from regrow.ops import random
from regrow.ops.batch import Form, column_means
from regrow.views import Choice, Needs
from regrow.views.network import Saved
from regrow.views.state import State
from regrow.views.units import Consumer, Signals, Units

if TYPE_CHECKING:
    from regrow.driver.network import ModelNetwork


class HiddenLayers(ModelPart):
    def __init__(
        self, network: "ModelNetwork", choice: Choice, saved: Saved, trained: Trained, coupled: Sequence[Coupling]
    ) -> None:
        names = {module: name for name, module in model_layers.named_modules(network.model).items()}
        readers = {names[layer]: layer for coupling in coupled for layer in coupling.consumers}
        super().__init__(network, choice, saved, trained, model_layers.weights(network.model, readers))
        self.touched = [parameter for coupling in coupled for parameter in coupling.parameters]
        # Draws must be the same whether or not a LightningModule wraps the network. Format 1 had the full names.
        paths = (name.split(".")[:-2] for name, parameter in network.parameters.items() if trained(parameter))
        shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]
        self.wrapper: str = saved.get("wrapper", "" if "mask" in saved else ".".join(shared))
        places = {id(weight.parameter): place for place, weight in enumerate(self.weights)}
        self.units = [ModelUnits(self, own, [places[id(layer.weight)] for layer in own.consumers]) for own in coupled]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"wrapper": self.wrapper}


class _Inputs(Signals):
    """What a layer's calls read. Each position of a channel is a record. Means need no copy with the units last."""

    def __init__(self, calls: Sequence[Call], count: int, device: torch.device) -> None:
        self._padded, self._grams = None, {}
        self._blocks = [_blocks(call, count) for call in calls] or [torch.zeros(1, count, 1, device=device)]

    @cached_property
    def values(self) -> Tensor:  # type: ignore[override]
        return torch.cat([block.mT.flatten(0, 1).float() for block in self._blocks])[None, None]

    @cached_property
    def means(self) -> Tensor:
        return _unit_means(self._blocks, "plain")

    @cached_property
    def sizes(self) -> Tensor:
        return _unit_means(self._blocks, "abs")


def _unit_means(blocks: Sequence[Tensor], form: Form) -> Tensor:
    """[1, 1, units] from blocks [rows, units, positions]."""
    if len(blocks) > 1:
        shares = [block.numel() / sum(map(Tensor.numel, blocks)) for block in blocks]
        return torch.stack([s * _unit_means([block], form) for s, block in zip(shares, blocks, strict=True)]).sum(dim=0)
    _, units, positions = blocks[0].shape
    means = column_means(blocks[0].flatten(1), form)
    return means[None] if positions == 1 else means.view(1, 1, units, positions).mean(dim=3)


def _blocks(call: Call, count: int) -> Tensor:
    """[rows, units, positions]."""
    rows = call.inputs.flatten(0, -2) if isinstance(call.layer, nn.Linear) else call.inputs
    return rows.reshape(len(rows), count, -1)


class ModelUnits(Units):
    """`readers` are the places of the layers that read them, among the view's."""

    def __init__(self, part: HiddenLayers, coupling: Coupling, readers: Sequence[int]) -> None:
        self.part, self.coupling, self._readers = part, coupling, readers
        self.name, self.count, self.seeds = coupling.name, coupling.count, part.seeds
        self._parameters = coupling.parameters
        self._producer = Weight(f"{self.name}.weight", coupling.producer.weight, [coupling.producer])

    @property
    def view(self) -> ModelView:
        return self.part.view

    @property
    def changeable(self) -> bool:  # type: ignore[override]
        return self.part.may_change(self._parameters)

    @property
    def draw_name(self) -> str:
        return self.name.removeprefix(f"{self.part.wrapper}.")

    def averages(self) -> list[Units]:
        copies = (average.coupling(self.coupling) for average in self.part.network.averages)
        return [ModelUnits(self.part, coupling, self._readers) for coupling in copies]

    def outgoing(self, flat: Tensor) -> list[Tensor]:
        matrices = self.view.split(flat)
        return [matrices[place].unflatten(2, (self.count, -1)).transpose(1, 2) for place in self._readers]

    def consumers(self) -> list[Consumer]:
        return [
            Consumer(
                by_unit(layer.weight.detach(), self.count).view(1, len(layer.weight), self.count, -1),
                None if layer.bias is None else layer.bias.detach()[None],
            )
            for layer in self.coupling.consumers
        ]

    def activations(self) -> Signals:
        """A batch that did not train the layer is one record of zeros."""
        return self._signals(self.view.calls(self.part.weights[self._readers[0]], Needs.INPUTS))

    def activity(self) -> Tensor | None:
        calls = self.view.quiet_calls(self.part.weights[self._readers[0]])
        return self._signals(calls).sizes if calls else None

    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        return self.coupling.producer.weight.abs().flatten(1).mean(dim=1)[None, None], self.outgoing_sizes()

    def outgoing_sizes(self) -> Tensor:
        weights = [layer.weight for layer in self.coupling.consumers]
        return _unit_means([weight.detach().reshape(len(weight), self.count, -1) for weight in weights], "abs")

    def keep_examples(self) -> None:
        if not isinstance(self.coupling.producer, nn.Linear):
            raise InputError(f"Candidates can be screened for Linear layers only. Leave {self.name} out of `layers`.")
        self.part.recorded.append(self._producer)

    def examples(self) -> State:
        """The targets are the directions in which the loss asks the next layer to move."""
        inputs = [call.inputs.flatten(0, -2).float() for call in self.view.quiet_calls(self._producer)]
        if not inputs:
            return {}
        targets = -self.view.output_gradients(self._readers[0]).nan_to_num(0, 0, 0)
        return {"inputs": torch.cat(inputs)[None], "activations": self.activations().values[:, 0], "targets": targets}

    def respond(self, examples: State, candidates: Tensor) -> Tensor:
        return torch.cat(
            [examples["activations"], self.coupling.activate((examples["inputs"] @ candidates.mT)[0])[None]], dim=2
        )

    def draw(self, keys: Tensor, count: int) -> Tensor:
        """PyTorch's default for Linear and Conv layers."""
        fan_in = self.coupling.producer.weight[0].numel()
        return random.uniform(keys, 0, count * fan_in, 1 / math.sqrt(fan_in)).view(1, count, fan_in)

    def agree(self, chosen: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
        """A generator may have looked at this process's own data."""
        if not self.part.network.ranks:
            return chosen, incoming
        first = self.part.network.first_ranks((chosen.cpu(), incoming.cpu()))
        return first[0].to(chosen.device), first[1].to(chosen.device)

    @torch.no_grad()
    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        producer, optimizers = self.coupling.producer, self.part.network.optimizers
        chosen = chosen.to(producer.weight.device)
        for module in producer, *self.coupling.per_unit:
            for name, tensor in unit_tensors(module).items():
                tensor[chosen[0]] = _first_value(module, name)
                for moment in moments(tensor, optimizers):
                    moment[chosen[0]] = 0
        producer.weight[chosen[0]] = incoming.view(len(incoming), *producer.weight.shape[1:]).to(producer.weight)
        for consumer in self.coupling.consumers:
            for tensor in consumer.weight, *moments(consumer.weight, optimizers):
                by_unit(tensor, self.count)[:, chosen[0]] = 0
        self.part.network.masks.apply(self._parameters, averages=True)

    def _signals(self, calls: Sequence[Call]) -> Signals:
        if self.name not in self.view.signals:
            self.view.signals[self.name] = _Inputs(calls, self.count, self.view.device)
        return self.view.signals[self.name]


def _first_value(module: nn.Module, name: str) -> float:
    if isinstance(module, nn.PReLU):
        return module.init
    return float(isinstance(module, _NormBase) and name in ("weight", "running_var"))
