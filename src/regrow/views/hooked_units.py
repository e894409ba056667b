"""The hidden units, or channels, of one layer of anyone's model."""

import math

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from regrow.errors import InputError
from regrow.models.coupling import Coupling
from regrow.models.layers import Weight
from regrow.models.surgery import by_unit, moments, unit_tensors
from regrow.ops import random
from regrow.views.host import HookedModel
from regrow.views.units import Consumer, Signals, State, Units


class HookedUnits(Units):
    def __init__(self, host: HookedModel, coupling: Coupling, distributed: bool) -> None:
        self.host, self.coupling, self._distributed = host, coupling, distributed
        self.name, self.count, self.seeds = coupling.name, coupling.count, host.seeds
        places = {id(weight.parameter): place for place, weight in enumerate(host.weights)}
        self._consumers = [places[id(consumer.weight)] for consumer in coupling.consumers]

    def outgoing(self, flat: Tensor) -> list[Tensor]:
        matrices = self.host.view.split(flat)
        return [matrices[place].unflatten(2, (self.count, -1)).transpose(1, 2) for place in self._consumers]

    def consumers(self) -> list[Consumer]:
        return [
            Consumer(
                by_unit(layer.weight.detach(), self.count).view(1, len(layer.weight), self.count, -1),
                None if layer.bias is None else layer.bias.detach()[None],
            )
            for layer in self.coupling.consumers
        ]

    def activations(self) -> Signals:
        """Each position of a channel is a record. A batch that did not use the layer is one record of zeros."""
        rows = []
        for call in self.host.view.calls(self._consumers[0]):
            linear = isinstance(call.layer, nn.Linear)
            blocks = call.inputs.unflatten(-1, (self.count, -1)).mT if linear else call.inputs.movedim(1, -1)
            rows.append(blocks.reshape(-1, self.count).float())
        return Signals(torch.cat(rows or [torch.zeros(1, self.count, device=self.host.mask.device)])[None, None])

    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        outgoing = torch.cat(
            [consumer.weights.abs().transpose(1, 2).flatten(2) for consumer in self.consumers()], dim=2
        )
        return self.coupling.producer.weight.abs().flatten(1).mean(dim=1)[None, None], outgoing.mean(dim=2)[:, None]

    def keep_examples(self) -> None:
        if not isinstance(self.coupling.producer, nn.Linear):
            raise InputError(f"Candidates can be screened for Linear layers only. Leave {self.name} out of `layers`.")
        self._producer = self.host.also_record(
            Weight(self.name, self.coupling.producer.weight, [self.coupling.producer])
        )

    def examples(self) -> State:
        """The targets are the directions in which the loss asks the next layer to move."""
        inputs = [call.inputs.flatten(0, -2).float() for call in self.host.recorder.calls[self._producer]]
        if not inputs:
            return {}
        targets = -self.host.view.output_gradients(self._consumers[0]).nan_to_num(0, 0, 0)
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
        first = [chosen.cpu(), incoming.cpu()]
        if self._distributed:
            torch.distributed.broadcast_object_list(first, 0)
        return first[0].to(chosen.device), first[1].to(chosen.device)

    @torch.no_grad()
    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        producer, optimizers = self.coupling.producer, self.host.optimizers
        for module in producer, *self.coupling.per_unit:
            for name, tensor in unit_tensors(module).items():
                tensor[chosen[0]] = _first_value(module, name)
                for moment in moments(tensor, optimizers):
                    moment[chosen[0]] = 0
        producer.weight[chosen[0]] = incoming.view(len(incoming), *producer.weight.shape[1:]).to(producer.weight)
        for consumer in self.coupling.consumers:
            for tensor in consumer.weight, *moments(consumer.weight, optimizers):
                by_unit(tensor, self.count)[:, chosen[0]] = 0


def _first_value(module: nn.Module, name: str) -> float:
    if isinstance(module, nn.PReLU):
        return module.init
    return float(isinstance(module, _NormBase) and name in ("weight", "running_var"))
