"""What generate and test may know about, and do to, a layer of hidden units."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

State = dict[str, Tensor]


class Signals(Protocol):
    """A window of d signals z, for each of S seeds."""

    def gram_sum(self, decay: float) -> Tensor:
        """[S, d, d]: the window's part of a trace of z_i * z_j."""

    def pair_sum(self, pairs: Tensor, decay: float) -> Tensor:
        """[S, P]: the same for the `pairs` [S, P, 2] alone."""


class Units(ABC):
    """d units in each of S networks. `chosen` is always [S, n]: n distinct units of each network."""

    name: str
    count: int
    seeds: tuple[int, ...]

    @abstractmethod
    def outgoing(self, flat: Tensor) -> list[Tensor]:
        """Views [S, d, ...] of the entries of `flat` [S, W] that belong to each unit's outgoing weights."""

    @abstractmethod
    def normalised(self, statistics: State, decay: float) -> Signals:
        """The window's activations with zero mean and unit variance (Shah 2023, Alg. 4).

        A layer that does not normalise by itself updates the "mean", "variance" and "mass" [S, d] in `statistics`.
        """

    @abstractmethod
    def draw(self, keys: Tensor, count: int) -> Tensor:
        """[S, count, fan-in] incoming weights from the layer's initial distribution."""

    @abstractmethod
    def replace(self, chosen: Tensor, incoming: Tensor) -> None:
        """Makes the units new, with these incoming weights and no outgoing ones."""

    def total(self, flat: Tensor) -> Tensor:
        """[S, d]: `flat` [S, W] summed over each unit's outgoing weights."""
        return torch.cat([part.flatten(2) for part in self.outgoing(flat)], dim=2).sum(dim=2)

    def fill(self, flat: Tensor, chosen: Tensor, totals: Tensor) -> None:
        """Shares out `totals` [S] among each chosen unit's outgoing entries of `flat` [S, W]."""
        parts = self.outgoing(flat)
        share = totals.to(flat.dtype) / sum(part[0, 0].numel() for part in parts)
        for part in parts:
            part[rows(chosen), chosen] = share.view(-1, *[1] * (part.dim() - 1))


def rows(chosen: Tensor) -> Tensor:
    """The index that pairs each seed with its chosen units: `tensor[rows(chosen), chosen]`."""
    return torch.arange(len(chosen), device=chosen.device)[:, None]
