"""A window of steps at batch size 1 on a `Perceptron`. One output means squared error; several mean cross-entropy."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.ops import kernels, noise
from regrow.ops.backend import has_kernel
from regrow.ops.kernels.online import OUTPUTS, RECORD_AT
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES
from regrow.ops.perceptron import OfLayer, Perceptron, Record
from regrow.ops.retracing import Retracer
from regrow.ops.stepwise import Fields, Stepwise
from regrow.ops.updates import Elementwise, Factored, Rule


@dataclass(frozen=True)
class Descent:
    """Steps `p <- p - lr * (gradient + l2 * p)`, as a rule changes them."""

    network: Perceptron
    lr: float
    l2: float
    sizes: int = 2
    """How many of the units' weight sizes to follow on the way: none, the outgoing ones, or the incoming too."""

    def run(self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None = None, start: int = 0) -> Record:
        """In place, over `x` [S, N, inputs] and `y` [S, N], which follow `start` earlier steps."""
        form = rule.for_kernel() if rule else None
        if not rule or isinstance(form, Factored):
            return self._retraced(parameters, x, y, rule, form if isinstance(form, Factored) else None)
        if form and has_kernel(parameters):
            fields = self._elementwise(parameters, x, y, form, rule.seeds, start)
        else:
            fields = self._stepwise.run(parameters, x, y, rule, start, self.sizes > 0)
        return _record(fields, _unfollowed, _unfollowed, None)

    @cached_property
    def _stepwise(self) -> Stepwise:
        return Stepwise(self.network, self.lr, self.l2)

    def _retraced(self, parameters: Tensor, x: Tensor, y: Tensor, rule: Rule | None, form: Factored | None) -> Record:
        """Where each update is an outer product, the weights along the way can be worked out later."""
        retracer = Retracer(self.network, parameters.clone(), self.lr, self.l2, form)
        if not has_kernel(parameters):
            fields = self._stepwise.run(parameters, x, y, rule, 0, False)
        elif form or self.network.background:
            fields = self._factored(parameters, x, y, retracer)
        else:
            fields = self._plain(parameters, x, y)
        retracer.inputs, retracer.slopes = (x, *fields[1]), fields[2]
        return _record(fields, retracer.outgoing, retracer.incoming, retracer.path)

    def _plain(self, parameters: Tensor, x: Tensor, y: Tensor) -> Fields:
        flat, code = self._room(x, 3 + self.sizes), self.network.activation.code
        kernels.online.descend(flat, parameters, self.network.plan, x, y, code, self.lr, 1 - self.lr * self.l2)
        return self._fields(flat, x)

    def _room(self, x: Tensor, fields: int) -> Tensor:
        return x.new_empty((len(x), fields, sum(x.shape[1] * count + LANES for count in self.network.sizes[1:])))

    def _fields(self, flat: Tensor, x: Tensor) -> Fields:
        """By strides, since this is paid for at every window, however short."""
        (seeds, count, room), steps = flat.shape, x.shape[1]
        plan = self.network.plan[:, (OUTPUTS, RECORD_AT)].tolist()
        places = [(size, steps * at + layer * LANES) for layer, (size, at) in enumerate(plan)]
        return [
            tuple(
                flat.as_strided((seeds, steps, size), (count * room, size, 1), field * room + at) for size, at in places
            )
            for field in range(count)
        ]

    def _factored(self, parameters: Tensor, x: Tensor, y: Tensor, steps: Retracer) -> Fields:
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
    ) -> Fields:
        network, flat = self.network, self._room(x, 5 if self.sizes else 3)
        own = rule.code, np.array(rule.settings, float), rule.memory.flatten(1)
        table = noise.table(seeds, noise.period(max(network.sizes[1:])), x.device)
        draws = table, _noise_keys(seeds, len(network.plan))
        step = network.activation.code, self.lr, self.l2, start
        kernels.elementwise.descend(flat, parameters, network.plan, x, y, *step, *own, *draws)
        return self._fields(flat, x)


def _record(fields: Fields, outgoing: OfLayer, incoming: OfLayer, path: OfLayer | None) -> Record:
    """The functions stand in for the sizes that `fields` lacks."""
    sums, values, slopes, *sizes = fields
    outgoing = sizes[0].__getitem__ if sizes else outgoing
    incoming = sizes[1].__getitem__ if sizes[1:] else incoming
    return Record(sums, values, slopes, incoming, outgoing, path)


def _unfollowed(layer: int) -> Tensor:
    raise InputError("The weights' sizes were not recorded. Add Needs.INCOMING_SIZES to the criterion's `needs`.")


@lru_cache(maxsize=1)
def _noise_keys(seeds: tuple[int, ...], layers: int) -> Tensor:
    return torch.stack([noise.keys(seeds, layer) for layer in range(layers)], dim=1)
