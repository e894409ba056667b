"""The hidden units, or channels, of one group of anyone's model."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from regrow.driver.passes import Call
from regrow.driver.view import ModelView
from regrow.errors import InputError
from regrow.models.optimizers import restarting
from regrow.models.units.groups import Slice, UnitGroup, reader_bias
from regrow.models.weights import Weight
from regrow.ops import random
from regrow.ops.batch import Form, column_means
from regrow.views import Needs
from regrow.views.state import State
from regrow.views.units import Consumer, Signals, Units

if TYPE_CHECKING:
    from regrow.driver.hidden import HiddenLayers


class _Inputs(Signals):
    """What a reader's calls read. Each position of a channel is a record. Means need no copy with the units last."""

    def __init__(self, blocks: Sequence[Tensor]) -> None:
        self._padded, self._grams, self._blocks = None, {}, blocks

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


class ModelUnits(Units):
    """`readers` are the places, among the view's layers, of the group's readers."""

    def __init__(self, part: "HiddenLayers", group: UnitGroup, readers: Sequence[int]) -> None:
        self.part, self.group, self._readers = part, group, readers
        self.name, self.count, self.seeds = group.name, group.count, part.seeds
        self._parameters, self._main = group.parameters, group.main_readers[0]
        self._reader = readers[group.readers.index(self._main)]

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
        return [ModelUnits(self.part, own.group(self.group), self._readers) for own in self.part.network.averages]

    def outgoing(self, flat: Tensor) -> list[Tensor]:
        matrices, pairs = self.view.split(flat), zip(self.group.readers, self._readers, strict=True)
        by_input = (
            (reader, matrices[n][0].unflatten(1, (reader.tensor.shape[reader.axis], -1))) for reader, n in pairs
        )
        return [reader.of(matrix, 1).transpose(1, 2)[None] for reader, matrix in by_input]

    def consumers(self) -> list[Consumer]:
        biases = [reader_bias(reader) for reader in self.group.main_readers]
        return [
            Consumer(reader.by_output()[None], None if bias is None else bias[None])
            for reader, bias in zip(self.group.main_readers, biases, strict=True)
        ]

    def activations(self) -> Signals:
        """A batch that did not train the layer is one record of zeros."""
        return self._signals(self.view.calls(self.part.weights[self._reader], Needs.INPUTS))

    def activity(self) -> Tensor | None:
        calls = self.view.quiet_calls(self.part.weights[self._reader])
        return self._signals(calls).sizes if calls else None

    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        incoming = torch.cat([producer.of().flatten(1) for producer in self.group.producers], dim=1)
        return incoming.abs().float().mean(dim=1)[None, None], self.outgoing_sizes()

    def outgoing_sizes(self) -> Tensor:
        return _unit_means([reader.by_output() for reader in self.group.readers], "abs")

    def keep_examples(self) -> None:
        if not self.group.activate or self._main.positions.shape[1] > 1:
            raise InputError(f"Candidates can be screened for a lone Linear layer only. Put {self.name} in `exclude`.")
        self._producer: Weight = self.part.record_too(self.group.producers[0])

    def examples(self) -> State:
        """The targets are the directions in which the loss asks the next layer to move."""
        inputs = [call.inputs.flatten(0, -2).float() for call in self.view.quiet_calls(self._producer)]
        if not inputs:
            return {}
        targets = -self.view.output_gradients(self._reader).nan_to_num(0, 0, 0)
        return {"inputs": torch.cat(inputs)[None], "activations": self.activations().values[:, 0], "targets": targets}

    def respond(self, examples: State, candidates: Tensor) -> Tensor:
        assert self.group.activate
        new = self.group.activate((examples["inputs"] @ candidates.mT)[0]).float()
        return torch.cat([examples["activations"], new[None]], dim=2)

    def draw(self, keys: Tensor, count: int) -> Tensor:
        """PyTorch's default for Linear and Conv layers. A unit's weights in all its producers make one row."""
        parts, start = [], 0
        for fan_in in self._fan_ins():
            parts.append(random.uniform(keys, start, count * fan_in, 1 / math.sqrt(fan_in)).view(1, count, fan_in))
            start += count * fan_in
        return torch.cat(parts, dim=2)

    def agree(self, chosen: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
        """A generator may have looked at this process's own data."""
        if not self.part.network.ranks:
            return chosen, incoming
        first = self.part.network.first_ranks((chosen.cpu(), incoming.cpu()))
        return first[0].to(chosen.device), first[1].to(chosen.device)

    @torch.no_grad()
    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        group, network = self.group, self.part.network
        rows = dict(zip(group.producers, incoming.split(self._fan_ins(), dim=1), strict=True))
        for part in group:
            entries, own = part.of(), chosen[0].to(part.tensor.device)
            value = rows[part].reshape(-1, *entries.shape[1:]).to(entries) if part in rows else _first_value(part)
            if value is not None:
                with restarting(part.tensor, network.optimizers, lambda tensor: (part.of(tensor), own)):  # noqa: B023
                    entries[own] = value
        network.masks.apply(self._parameters, averages=True)

    def _fan_ins(self) -> list[int]:
        return [producer.of()[0].numel() for producer in self.group.producers]

    def _signals(self, calls: Sequence[Call]) -> Signals:
        if self.name not in self.view.signals:
            blocks = [self._main.read(call.inputs) for call in calls]
            self.view.signals[self.name] = _Inputs(blocks or [torch.zeros(1, self.count, 1, device=self.view.device)])
        return self.view.signals[self.name]


def _first_value(part: Slice) -> float | None:
    """For a reader, a bias or a known norm. A new unit keeps any other entry, such as a layer scale."""
    module, name = part.holders[0]
    if part.wiring or name in ("bias", "running_mean"):
        return 0.0
    if isinstance(module, nn.PReLU):
        return module.init
    is_norm = isinstance(module, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
    return 1.0 if name == "running_var" or (is_norm and name == "weight") else None
