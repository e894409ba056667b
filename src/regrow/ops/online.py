"""A window of steps at batch size 1 on a `Perceptron`. One output means squared error; several mean cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import kernels, noise
from regrow.ops.backend import has_kernel
from regrow.ops.graphs import in_blocks
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES
from regrow.ops.perceptron import Perceptron, Record
from regrow.ops.retracing import Retracer
from regrow.ops.updates import Elementwise, Factored, Layer, Rule

_GRAPH_STEPS = 25
_Fields = Sequence[tuple[Tensor, ...]]
"""Sums, values, slopes, and perhaps incoming and outgoing sizes: for each, a tensor a layer."""


@dataclass(frozen=True)
class Descent:
    """Steps `p <- p - lr * (gradient + l2 * p)`, as a rule changes them."""

    network: Perceptron
    lr: float
    l2: float
    measured: bool = True
    """Whether anyone may ask for the sizes of the weights. Some rules take another pass at each step for them."""

    def run(self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None = None, start: int = 0) -> Record:
        """In place, over `x` [S, N, inputs] and `y` [S, N], which follow `start` earlier steps."""
        form, retracer = rule.for_kernel() if rule else None, None
        if isinstance(form, Factored) or (rule is None and form is None):
            retracer = Retracer(self.network, parameters.clone(), self.lr, self.l2, form)
        if not has_kernel(parameters) or (rule and not form):
            fields = self._in_torch(parameters, x, y, rule, start, self.measured and not retracer)
        elif rule and isinstance(form, Elementwise):
            fields = self._elementwise(parameters, x, y, form, rule.seeds, start)
        elif retracer and (form or self.network.background):
            fields = self._factored(parameters, x, y, retracer)
        else:
            flat, code = self._room(x, 5), self.network.activation.code
            kernels.online.descend(flat, parameters, self.network.plan, x, y, code, self.lr, 1 - self.lr * self.l2)
            fields = self._fields(flat, x)
        sums, values, slopes, *sizes = fields
        if retracer:
            retracer.inputs, retracer.slopes = (x, *values), slopes
            if not sizes:
                return Record(sums, values, slopes, retracer.incoming, retracer.outgoing, retracer.path)
        incoming, outgoing = sizes or ((), ())
        path = retracer.path if retracer else None
        return Record(sums, values, slopes, incoming.__getitem__, outgoing.__getitem__, path)

    def _room(self, x: Tensor, fields: int) -> Tensor:
        return x.new_empty((len(x), fields, sum(x.shape[1] * count + LANES for count in self.network.sizes[1:])))

    def _fields(self, flat: Tensor, x: Tensor) -> _Fields:
        parts = flat.split([x.shape[1] * count + LANES for count in self.network.sizes[1:]], dim=2)
        return list(zip(*(part[..., :-LANES].unflatten(2, (x.shape[1], -1)).unbind(1) for part in parts), strict=True))

    def _factored(self, parameters: Tensor, x: Tensor, y: Tensor, steps: Retracer) -> _Fields:
        network, flat = self.network, self._room(x, 3)
        rank = max((own.cuts.shape[2] for own in steps.preconditioners), default=0)
        bases = np.zeros((len(x), sum(network.sizes[:-1]) + len(network.plan), padded(rank or 1, LANES)), np.float32)
        cuts = np.zeros((len(x), len(network.plan), rank), np.float32)
        lrs = np.full(cuts.shape[:2], self.lr)
        for layer, (basis, own, gain) in enumerate(steps.preconditioners):
            first, (rows, count) = network.plan[layer, -1], basis.shape[2:]
            bases[:, first : first + rows, :count], cuts[:, layer, :count] = basis.numpy()[:, 0], own.numpy()[:, 0]
            lrs[:, layer] *= gain.numpy()[:, 0]
        settings = network.activation.code, network.background, bases, cuts, lrs, np.array(steps.keeps)
        kernels.factored.descend(flat, parameters, network.plan, x, y, *settings)
        return self._fields(flat, x)

    def _elementwise(
        self, parameters: Tensor, x: Tensor, y: Tensor, rule: Elementwise, seeds: tuple[int, ...], start: int
    ) -> _Fields:
        network, flat = self.network, self._room(x, 5 if self.measured else 3)
        own = rule.code, np.array(rule.settings, float), rule.memory.flatten(1)
        table = noise.table(seeds, noise.period(max(network.sizes[1:])), x.device)
        draws = table, _noise_keys(seeds, len(network.plan))
        step = network.activation.code, self.lr, self.l2, start
        kernels.elementwise.descend(flat, parameters, network.plan, x, y, *step, *own, *draws)
        return self._fields(flat, x)

    def _in_torch(
        self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None, start: int, measured: bool
    ) -> _Fields:
        if self.lr and not rule:
            found = in_blocks(self._steps, parameters, (x, y), _GRAPH_STEPS)
        else:
            found = self._steps(parameters, x, y, rule, start, measured)
        count = 5 if measured else 3
        return [tuple(found[field::count]) for field in range(count)]

    def _steps(
        self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None = None, start: int = 0, measured: bool = False
    ) -> list[Tensor]:
        """Each layer's fields. Plain SGD takes five kernels a layer for each step, and with no `lr` for all steps."""
        sizes, activation, blocks = self.network.sizes, self.network.activation, self.network.blocks(parameters)
        if is_regression := sizes[-1] == 1:
            offsets = -2 * y[..., None]
        else:
            offsets = -(torch.arange(sizes[-1], device=x.device) == y[..., None]).to(x.dtype)
        # What each layer reads ends in a 1, so that one product takes in the bias too.
        levels = [functional.pad(x, (0, 1), value=1), *(x.new_ones(*y.shape, size + 1) for size in sizes[1:-1])]
        hidden, backwards = [level[..., :-1] for level in levels[1:]], [block[:, :-1].mT for block in blocks[1:]]
        all_sums, all_slopes, incoming, outgoing = [], [], [], []
        parts = (part.split(1 if self.lr else x.shape[1], dim=1) for part in (offsets, *levels, *hidden))
        for step, (offset, *rows) in enumerate(zip(*parts, strict=True), start + 1):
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
            if self.lr:
                self._update(blocks, inputs, slopes, rule, step)
            all_sums.append(sums)
            all_slopes.append(slopes)
        fields = [joined := _joined(all_sums), (*hidden, joined[-1]), _joined(all_slopes)]
        fields += [_joined(incoming), _joined(outgoing)] if measured else []
        return [part for layer in zip(*fields, strict=True) for part in layer]

    def _update(
        self, blocks: list[Tensor], inputs: list[Tensor], slopes: list[Tensor], rule: Rule | None, step: int
    ) -> None:
        if not rule:
            for block, row, slope in zip(blocks, inputs, slopes, strict=True):
                block.baddbmm_(row.mT, slope, beta=1 - self.lr * self.l2, alpha=-self.lr)
            return
        parts = enumerate(zip(blocks, inputs, slopes, self.network.blocks(rule.memory), strict=True))
        layers = [
            Layer(place, block.mT, slope.mT @ row, memory.mT, row.shape[2] - 1, self.lr)
            for place, (block, row, slope, memory) in parts
        ]
        rule.adjust(layers, step)
        for layer in layers:
            layer.weights.mul_(1 - self.lr * self.l2).sub_(layer.gradients, alpha=self.lr)
        rule.constrain(layers)


@lru_cache(maxsize=1)
def _noise_keys(seeds: tuple[int, ...], layers: int) -> Tensor:
    return torch.stack([noise.keys(seeds, layer) for layer in range(layers)], dim=1)


def _joined(rows: list[list[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(layer, dim=1) for layer in zip(*rows, strict=True))
