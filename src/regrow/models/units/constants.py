"""Moves constant units into the next layer's bias."""

from typing import Any

import torch
from torch import Tensor, nn

from regrow.models.listening import Heard, hearing
from regrow.models.running import unfused_attention
from regrow.models.units.groups import Slice, UnitGroup


def absorb_constants(model: nn.Module, group: UnitGroup, example: tuple[Any, ...]) -> None:
    """The readers' biases take over the units that have no incoming weights, as far as they can."""
    producers = [part for part in group.producers if part.wiring and part.wiring.groups == 1] or group.producers
    constant = torch.stack([~producer.of().flatten(1).any(dim=1) for producer in producers])
    if not constant.all(dim=0).any():
        return
    read: dict[Slice, list[Tensor]] = {reader: [] for reader in group.readers}

    def note(heard: Heard) -> None:
        for reader, blocks in read.items():
            if heard.product.weight is reader.tensor:
                blocks.append(reader.read(heard.product.inputs).transpose(0, 1).flatten(1))

    with hearing(model, [reader.module for reader in read], note), unfused_attention():
        model(*example)
    for reader, blocks in read.items():
        if blocks:
            _move_into_bias(reader, torch.cat(blocks, dim=1), constant.all(dim=0))


def _move_into_bias(reader: Slice, units: Tensor, constant: Tensor) -> None:
    wiring, values, columns = reader.wiring, units[:, 0], reader.by_output()
    assert wiring
    movable = constant & (units == values[:, None]).all(dim=1) & ((values == 0) | (not wiring.has_gaps))
    if (shift := columns[:, movable].sum(dim=2) @ values[movable]).any():
        bias = reader.module._parameters.get("bias")
        reader.module.bias = nn.Parameter(shift if bias is None else bias + shift)
    columns[:, movable] = 0
