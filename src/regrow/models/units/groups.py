"""Hidden units, as the slices of parameters and buffers that belong to each."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from regrow.models.products import Wiring

Positions = npt.NDArray[np.int64]


@dataclass(eq=False)
class Slice:
    """Unit i has the entries `positions[i]` along one axis of a tensor. They are evenly spaced both ways.

    `holders` are the modules that hold the tensor, each with its name there. A layer's weight has its `wiring`.
    """

    holders: list[tuple[nn.Module, str]]
    axis: int
    positions: Positions
    wiring: Wiring | None = None
    signal: Hashable = None
    """Readers with the same one read the same activations."""

    @property
    def module(self) -> nn.Module:
        return self.holders[0][0]

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.holders[0])

    def of(self, tensor: Tensor | None = None, axis: int | None = None) -> Tensor:
        """A view [units, block, the other axes] of its tensor, or of another that is as long on `axis`."""
        moved = (self.tensor.detach() if tensor is None else tensor).movedim(self.axis if axis is None else axis, 0)
        (units, block), first, step = self.positions.shape, int(self.positions[0, 0]), moved.stride(0)
        spacing = (int(self.positions[min(1, units - 1), 0]) - first, int(self.positions[0, min(1, block - 1)]) - first)
        strides = (*(step * gap for gap in spacing), *moved.stride()[1:])
        return moved.as_strided((units, block, *moved.shape[1:]), strides, moved.storage_offset() + first * step)

    def by_output(self) -> Tensor:
        """A reader's view [outputs, units, k], where a unit has k weights to each output."""
        moved = self.of().movedim(2, 0)
        return moved.view(*moved.shape[:2], -1)

    def read(self, inputs: Tensor) -> Tensor:
        """[rows, units, positions]: the units among the inputs of a reader."""
        assert self.wiring
        rows = inputs.reshape(-1, *inputs.shape[self.wiring.unit_axis :])
        return self.of(rows, 1).movedim(2, 0).flatten(2)


def evenly_spaced(positions: Positions) -> bool:
    gaps = np.diff(positions, axis=0), np.diff(positions, axis=1)
    return all(not gap.size or 0 < gap.min() == gap.max() for gap in gaps)


@dataclass(eq=False)
class UnitGroup:
    """`producers` are the weights that compute the units, and `readers` those that read them."""

    name: str
    producers: list[Slice]
    readers: list[Slice]
    per_unit: list[Slice] = field(default_factory=list)
    residual: bool = False
    """Whether several layers add into the units."""
    heads: bool = False
    """Whether each unit is a head of attention, or the heads that share their keys."""
    around: list[nn.Module] = field(default_factory=list)
    """For heads, the modules around the producers, which may state how many there are."""
    coupled: str | None = None
    """Why no unit can be cut out, although one can be replaced."""
    steady: bool = False
    """Whether a unit without incoming weights gives its readers one constant, whatever the inputs and their size."""
    activate: Callable[[Tensor], Tensor] | None = None
    """The activations of new units of a single Linear producer, from their pre-activations [records, units]."""

    @property
    def count(self) -> int:
        return len(self.producers[0].positions)

    @property
    def main_readers(self) -> list[Slice]:
        """Those that read the activations which the largest reader reads."""
        signal = max(self.readers, key=lambda reader: reader.tensor.numel()).signal
        return [reader for reader in self.readers if reader.signal == signal]

    @property
    def parameters(self) -> list[Tensor]:
        """All that a change of its units must touch. A reader's bias only gains by it."""
        return [part.tensor for part in self if isinstance(part.tensor, nn.Parameter)]

    def __iter__(self) -> Iterator[Slice]:
        return iter([*self.producers, *self.per_unit, *self.readers])


def reader_bias(reader: Slice) -> Tensor | None:
    """The bias that can stand in for a constant unit. A transposed convolution's outputs do not all meet one alike."""
    assert reader.wiring
    bias = reader.module._parameters.get("bias")
    return (
        None
        if bias is None or len(reader.holders) > 1 or (reader.wiring.transposed and reader.wiring.kernel)
        else bias.detach()
    )
