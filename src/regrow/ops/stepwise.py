"""The torch definition of `ops.online`: one step after another, for all seeds together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import graphs
from regrow.ops.graphs import BLOCK, in_blocks
from regrow.ops.perceptron import Perceptron
from regrow.ops.updates import Factored, Preconditioner, Rule, Step

Fields = Sequence[tuple[Tensor, ...]]
"""Sums, values, slopes, and perhaps incoming and outgoing sizes: for each, a tensor a layer."""
_Update = Callable[[list[Tensor], list[Tensor], list[Tensor], int], None]
"""From each layer's block of parameters, inputs and slopes, and the step's place in the window."""


class _Layer(NamedTuple):
    place: int
    weights: Tensor
    gradients: Tensor
    memory: Tensor
    fan_in: int
    lr: float


@dataclass(frozen=True, eq=False)
class Stepwise:
    """As `Descent`. A graph that one instance has recorded serves no other."""

    network: Perceptron
    lr: float
    l2: float

    def run(self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None, start: int, measured: bool) -> Fields:
        form = rule.for_kernel() if rule else Factored((), (0.0,) * len(self.network.plan))
        steps = range(start + 1, start + 1 + x.shape[1])
        if not self.lr:
            found: Sequence[Tensor] = self._steps(parameters, x, y, None, measured)
        elif isinstance(form, Factored):
            state = [parameters, *(tensor for own in form.preconditioners for tensor in own)]
            found = in_blocks(self._factored, state, (x, y), BLOCK, tuple(form.decays))
        elif form and graphs.can_replay(x):  # A rule with no kernel may do what no graph can record.
            streams = x, y, torch.arange(steps.start, steps.stop, device=x.device)[None]
            found = in_blocks(self._ruled, [parameters, form.memory], streams, BLOCK, rule, measured, form.settings)
        else:
            assert rule
            found = self._ruled([parameters, rule.memory], x, y, [steps], rule, measured)
        count = 5 if measured else 3
        return [tuple(found[field::count]) for field in range(count)]

    def _factored(self, state: Sequence[Tensor], x: Tensor, y: Tensor, decays: Sequence[float]) -> list[Tensor]:
        preconditioners = [Preconditioner(*state[first : first + 3]) for first in range(1, len(state), 3)]

        def update(blocks: list[Tensor], inputs: list[Tensor], slopes: list[Tensor], _: int) -> None:
            for layer, (block, row, slope) in enumerate(zip(blocks, inputs, slopes, strict=True)):
                along = preconditioners[layer].apply_(row.clone()) if preconditioners else row
                block.baddbmm_(along.mT, slope, beta=1 - self.lr * (self.l2 + decays[layer]), alpha=-self.lr)

        return self._steps(state[0], x, y, update, False)

    def _ruled(
        self,
        state: Sequence[Tensor],
        x: Tensor,
        y: Tensor,
        clock: Tensor | list[range],
        rule: Rule,
        measured: bool,
        _settings: tuple[float, ...] = (),
    ) -> list[Tensor]:
        """A graph has the rule's settings built in. As an argument they are part of the key under which it is kept."""
        memories = self.network.blocks(state[1])

        def update(blocks: list[Tensor], inputs: list[Tensor], slopes: list[Tensor], t: int) -> None:
            layers = [
                _Layer(place, block.mT, (row.mT * slope).mT, memory.mT, row.shape[2] - 1, self.lr)
                for place, (block, row, slope, memory) in enumerate(zip(blocks, inputs, slopes, memories, strict=True))
            ]
            step: Step = clock[0][t]
            rule.adjust(layers, step)
            for layer in layers:
                if self.l2:
                    layer.weights.mul_(1 - self.lr * self.l2)
                layer.weights.sub_(layer.gradients, alpha=self.lr)
            rule.constrain(layers)

        return self._steps(state[0], x, y, update, measured)

    def _steps(self, parameters: Tensor, x: Tensor, y: Tensor, update: _Update | None, measured: bool) -> list[Tensor]:
        """Each layer's fields. With no `update`, all steps are taken at once."""
        sizes, activation, blocks = self.network.sizes, self.network.activation, self.network.blocks(parameters)
        if is_regression := sizes[-1] == 1:
            offsets = -2 * y[..., None]
        else:
            offsets = -(torch.arange(sizes[-1], device=x.device) == y[..., None]).to(x.dtype)
        # What each layer reads ends in a 1, so that one product takes in the bias too.
        levels = [functional.pad(x, (0, 1), value=1), *(x.new_ones(*y.shape, size + 1) for size in sizes[1:-1])]
        hidden, backwards = [level[..., :-1] for level in levels[1:]], [block[:, :-1].mT for block in blocks[1:]]
        all_sums, all_slopes, incoming, outgoing = [], [], [], []
        parts = (part.split(1 if update else x.shape[1], dim=1) for part in (offsets, *levels, *hidden))
        for t, (offset, *rows) in enumerate(zip(*parts, strict=True)):
            inputs, values = rows[: len(levels)], rows[len(levels) :]
            sums = [torch.bmm(inputs[0], blocks[0])]
            for value, row, block in zip(values, inputs[1:], blocks[1:], strict=True):
                activation.function(sums[-1], out=value)
                sums.append(torch.bmm(row, block))
            slopes = [offset.add(sums[-1], alpha=2) if is_regression else offset + sums[-1].softmax(dim=2)]
            for value, weights in zip(values[::-1], backwards[::-1], strict=True):
                slopes.insert(0, activation.backward(torch.bmm(slopes[0], weights), value))
            if measured:
                magnitudes = [block[:, None, :-1].abs() for block in blocks]
                incoming.append([own.sum(dim=2) for own in magnitudes])
                outgoing.append([*(own.sum(dim=3) for own in magnitudes[1:]), torch.zeros_like(sums[-1])])
            if update:
                update(blocks, inputs, slopes, t)
            all_sums.append(sums)
            all_slopes.append(slopes)
        fields = [joined := _joined(all_sums), (*hidden, joined[-1]), _joined(all_slopes)]
        fields += [_joined(outgoing), _joined(incoming)] if measured else []
        return [part for layer in zip(*fields, strict=True) for part in layer]


def _joined(rows: list[list[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(layer, dim=1) for layer in zip(*rows, strict=True))
