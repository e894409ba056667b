"""What generate and test may know about, and do to, a layer of hidden units."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from regrow.ops import features, traces
from regrow.views.state import State
from regrow.views.view import View

_VARIANCE_FLOOR = 1e-8


class Signals:
    """A window of d signals: `values` is [S, steps, records, d], and a step's records weigh the same."""

    def __init__(self, values: Tensor, padded: Tensor | None = None) -> None:
        self.values, self._padded = values, padded
        self._grams: dict[float, Tensor] = {}

    @cached_property
    def means(self) -> Tensor:
        """[S, steps, d]."""
        return step_means(self.values)

    @cached_property
    def sizes(self) -> Tensor:
        """[S, steps, d] means of the absolute values."""
        return step_means(self.values.abs())

    def gram_sum(self, decay: float) -> Tensor:
        """[S, d, d]: the window's part of a trace of z_i * z_j. All who ask share one result."""
        if decay not in self._grams:
            records, size = self.values.shape[2:]
            if records > 1:
                self._grams[decay] = (self.values[:, 0].mT @ self.values[:, 0]) * ((1 - decay) / records)
            else:
                self._grams[decay] = traces.gram_sum(self._rows(), size, decay)
        return self._grams[decay]

    def pair_sum(self, pairs: Tensor, decay: float) -> Tensor:
        """[S, P]: the same for the `pairs` [S, P, 2] alone."""
        if self.values.shape[2] == 1:
            return traces.pair_sum(self._rows(), pairs, decay)
        first, second = (self.values[:, 0].take_along_dim(side[:, None], dim=2) for side in pairs.unbind(2))
        return (1 - decay) * (first * second).mean(dim=1)

    def _rows(self) -> Tensor:
        if self._padded is None:
            self._padded = features.pad(self.values[:, :, 0])
        return self._padded


class Consumer(NamedTuple):
    """Views of a layer that reads the units. A unit has k weights to each output, as a channel does."""

    weights: Tensor
    """[S, outputs, d, k]."""
    bias: Tensor | None
    """[S, outputs]."""


class Units(ABC):
    """d units in each of S networks. `chosen` is always a mask [S, d]."""

    name: str
    count: int
    seeds: tuple[int, ...]
    changeable = True
    """Whether a method may replace them now."""

    @property
    @abstractmethod
    def view(self) -> View:
        """The latest window, with the layers that read the units among its own."""

    @abstractmethod
    def outgoing(self, flat: Tensor) -> list[Tensor]:
        """Views [S, d, ...] of the entries of a view's `flat` [S, W] that belong to each unit's outgoing weights."""

    @abstractmethod
    def consumers(self) -> list[Consumer]: ...

    @abstractmethod
    def activations(self) -> Signals:
        """In the latest window."""

    @abstractmethod
    def weight_sizes(self) -> tuple[Tensor, Tensor]:
        """[S, steps or 1, d] each: the mean size of a unit's incoming, and of its outgoing, weights."""

    @abstractmethod
    def draw(self, keys: Tensor, count: int) -> Tensor:
        """[S, count, fan-in] incoming weights from the layer's initial distribution."""

    @abstractmethod
    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        """Makes the units new, with no outgoing weights. `incoming` has a row for each, in the mask's order."""

    @property
    def draw_name(self) -> str:
        """Names them in the purposes of random draws."""
        return self.name

    def activity(self) -> Tensor | None:
        """[S, steps, d] mean sizes of the activations. None if the window did not show them."""
        return self.activations().sizes

    def outgoing_sizes(self) -> Tensor:
        """The second of `weight_sizes`."""
        return self.weight_sizes()[1]

    def averages(self) -> Sequence["Units"]:
        """The same units in each running average of the network, to which every change must be made too."""
        return ()

    def agree(self, chosen: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
        """Where several processes hold the layer, the first one's choice."""
        return chosen, incoming

    def keep_examples(self) -> None:
        """Announces, before training, that `examples` will be called."""
        return

    @abstractmethod
    def examples(self) -> State:
        """The latest window's rows [S, N, ...]: "targets" that the units should explain, and what `respond` needs."""

    @abstractmethod
    def respond(self, examples: State, candidates: Tensor) -> Tensor:
        """[S, N, d + K] activations of the present units, then of those with weights `candidates` [S, K, fan-in]."""

    def normalised(self, statistics: State, decay: float) -> Signals:
        """The activations with zero mean and unit variance (Shah 2023, Alg. 4), corrected for the units' ages."""
        h = self.activations().values
        mass, mean = self.running_mean(statistics, decay)
        deviations = h - mean[:, :, None]
        variance = traces.running(statistics["variance"], step_means(deviations.square()), decay) / mass
        return Signals(deviations / variance.clamp(min=_VARIANCE_FLOOR).sqrt()[:, :, None])

    def running_mean(self, statistics: State, decay: float) -> tuple[Tensor, Tensor]:
        """Moves on the traces "mass" and "mean" [S, d]. Returns the mass and the corrected mean after each step."""
        means = self.activations().means
        mass = traces.running(statistics["mass"], torch.ones_like(means), decay)
        return mass, traces.running(statistics["mean"], means, decay) / mass

    def total(self, flat: Tensor) -> Tensor:
        """[S, d]: `flat` [S, W] summed over each unit's outgoing weights."""
        return torch.cat([part.flatten(2) for part in self.outgoing(flat)], dim=2).sum(dim=2)

    def fill(self, flat: Tensor, chosen: Tensor, totals: Tensor) -> None:
        """Shares out `totals` [S] among each chosen unit's outgoing entries of `flat` [S, W]."""
        parts = self.outgoing(flat)
        shares = totals.to(flat.dtype)[chosen.nonzero()[:, 0]] / sum(part[0, 0].numel() for part in parts)
        for part in parts:
            part[chosen] = shares.view(-1, *[1] * (part.dim() - 2))

    def add_to_biases(self, constants: Tensor) -> None:
        """Gives the next layers what they would get from units with the activations `constants` [S, d]."""
        for weights, bias in self.consumers():
            if bias is not None:
                bias += (weights * constants.to(weights)[:, None, :, None]).flatten(2).sum(dim=2)

    def zeros(self, device: torch.device, *names: str) -> State:
        """Traces [S, d]."""
        return {name: traces.zeros(len(self.seeds), self.count, device=device) for name in names}


def step_means(values: Tensor) -> Tensor:
    """[S, steps, d] means over the records of `values` [S, steps, records, d]. To average one record is slow."""
    return values[:, :, 0] if values.shape[2] == 1 else values.mean(dim=2)


def rows(indices: Tensor) -> Tensor:
    """The index that pairs each seed with its own `indices` [S, n]: `tensor[rows(indices), indices]`."""
    return torch.arange(len(indices), device=indices.device)[:, None]
