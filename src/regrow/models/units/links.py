"""What a run has shown: which entries of the model's tensors go together, and what stands in their way."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from regrow.models.products import Wiring
from regrow.models.units.groups import Positions

NONE = -1
"""The label of an entry that belongs to no unit."""


@dataclass(eq=False)
class Axis:
    """One axis of a parameter or buffer. Its entries have the labels from `first` on."""

    tensor: Tensor
    axis: int
    first: int
    produces: Wiring | None = None
    reads: Wiring | None = None
    signals: set[Hashable] = field(default_factory=set)
    activate: Callable[[Tensor], Tensor] | None = None
    residual: bool = False
    heads: bool = False
    steady: bool = True
    coupled: str | None = None
    obstacle: str | None = None

    @property
    def size(self) -> int:
        return self.tensor.shape[self.axis]

    def labels(self) -> Tensor:
        return torch.arange(self.first, self.first + self.size, dtype=torch.int32, device=self.tensor.device)


class Links:
    def __init__(self) -> None:
        self.axes: dict[tuple[int, int], Axis] = {}
        self.labels = 0
        self.foreign: set[int] = set()
        """Labels that meet values of no unit."""
        self.used: set[int] = set()
        """The ids of the model's tensors that any function has read."""
        self._pairs: dict[bytes, Positions] = {}

    def axis(self, tensor: Tensor, axis: int) -> Axis:
        if (id(tensor), axis) not in self.axes:
            self.axes[id(tensor), axis] = Axis(tensor, axis, self.labels)
            self.labels += tensor.shape[axis]
        return self.axes[id(tensor), axis]

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        """Entries that broadcast onto each other go together. Returns labels for what is made of both."""
        pairs = torch.stack(torch.broadcast_tensors(first, second.to(first.device))).flatten(1).cpu().numpy()
        known = pairs.min(axis=0) != NONE
        self.foreign.update(pairs[:, ~known].max(axis=0).tolist())
        self._pairs[pairs.tobytes()] = pairs[:, known].astype(np.int64)
        return torch.maximum(first, second.to(first.device))

    def join_heads(self, operands: Sequence[Tensor]) -> Tensor:
        """For a stack of matrix products: all that meets in one is a unit. Several queries may share their keys."""
        corners = [self.join(labels, labels[..., :1, :1])[..., :1, :1] for labels in operands]
        most = max(corner.shape[-3] for corner in corners)
        return reduce(self.join, (corner.repeat_interleave(most // corner.shape[-3], -3) for corner in corners))

    def pairs(self) -> Positions:
        return np.concatenate([np.zeros((2, 0), np.int64), *self._pairs.values()], axis=1)


def obstruct(axes: Iterable[Axis], reason: str) -> None:
    for axis in axes:
        axis.obstacle = axis.obstacle or reason


def couple(axes: Iterable[Axis], reason: str) -> None:
    for axis in axes:
        axis.coupled = axis.coupled or reason


def unsettle(axes: Iterable[Axis]) -> None:
    for axis in axes:
        axis.steady = False


def varying(labels: Tensor) -> set[int]:
    return {axis for axis, size in enumerate(labels.shape) if size > 1}


def compressed(labels: Tensor) -> Tensor:
    """With a size of 1 along each axis on which they do not change."""
    for axis in varying(labels):
        if bool((labels == (first := labels.narrow(axis, 0, 1))).all()):
            labels = first
    return labels.clone()


def along(labels: Tensor, axis: int, rank: int) -> Tensor:
    shape = [1] * rank
    shape[axis] = -1
    return labels.reshape(shape)
