"""A group of units as the columns of its readers' inputs and weights."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from regrow.merging.merger import Hidden
from regrow.merging.moments import Sample
from regrow.models.listening import Heard
from regrow.models.patches import input_patches
from regrow.models.products import LINEAR
from regrow.models.units.groups import Slice, UnitGroup, reader_bias
from regrow.ops.regression import Floats, Indices

_VALUES_AT_ONCE = 2**23


def readings(group: UnitGroup) -> list[list[Slice]]:
    """Its readers, with those together that have the same inputs."""
    alike: dict[object, list[Slice]] = {}
    for reader in group.readers:
        assert reader.wiring
        wiring = reader.wiring if reader.wiring.kernel else LINEAR
        alike.setdefault((reader.signal, wiring, _block(reader)), []).append(reader)
    return list(alike.values())


def width(group: UnitGroup) -> int:
    """In columns."""
    return group.count * len(_inputs_of_columns(group))


def is_of(reader: Slice, heard: Heard) -> bool:
    """Attention is heard as a whole, with its other products."""
    return heard.product.weight.shape == reader.tensor.shape and bool(heard.product.inputs.numel())


def rows_of(reader: Slice, heard: Heard) -> Iterator[Tensor]:
    """The reader's inputs, as [examples, positions, columns]. A convolution's come a few examples at a time."""
    wiring, inputs, size = heard.product.wiring, heard.batched_inputs, heard.output_size
    if not wiring.kernel:
        yield reader.read(inputs).reshape(len(inputs), -1, reader.positions.size)
        return
    channels = reader.of(inputs, 1)[:, 0].transpose(0, 1)
    values_an_example = math.prod(size) * len(reader.positions) * _block(reader)
    for examples in channels.split(max(1, _VALUES_AT_ONCE // values_an_example)):
        yield input_patches(wiring, examples, size)[:, 0]


def joined(group: UnitGroup, samples: Sequence[Sample]) -> Sample:
    """From one for each reading. The entries between two readings mean nothing."""
    if len(samples) == 1:
        return samples[0]
    order = np.argsort(np.concatenate(_columns(group)))
    covariance = scipy.linalg.block_diag(*(sample.covariance for sample in samples))[np.ix_(order, order)]
    held_out = [sample.held_out for sample in samples if sample.held_out]
    mean, records = np.concatenate([sample.mean for sample in samples])[order], min(s.records for s in samples)
    return Sample(mean, covariance, records, joined(group, held_out) if held_out else None)


def hidden(group: UnitGroup, sample: Sample) -> Hidden:
    has_bias = all(reader_bias(reader) is not None for reader in group.readers)
    return Hidden(*sample[:2], outgoing(group), has_bias, _inputs_of_columns(group), sample.records)


def outgoing(group: UnitGroup, through: Callable[[Slice, Tensor], Tensor] = lambda _, weights: weights) -> Floats:
    """All the readers' weights [outputs, columns], each mapped by `through`."""
    stacked = np.zeros((sum(len(reader.by_output()) for reader in group.readers), width(group)))
    for reader, rows, columns in _places(group):
        stacked[rows, columns] = through(reader, reader.by_output().flatten(1)).cpu().double().numpy()
    return stacked


def add_to_readers(group: UnitGroup, gain: Floats, shift: Floats) -> None:
    """`gain` is laid out as `Hidden.outgoing` is, for the units that the group has now."""
    for reader, rows, columns in _places(group):
        add_to_reader(reader, gain[rows][:, columns], shift[rows])


def add_to_reader(reader: Slice, gain: Floats, shift: Floats) -> None:
    weights = reader.by_output()
    weights += torch.from_numpy(gain).to(weights).reshape(weights.shape)
    if (bias := reader_bias(reader)) is not None:
        bias += torch.from_numpy(shift).to(bias)


def _block(reader: Slice) -> int:
    assert reader.wiring
    return reader.positions.shape[1] * math.prod(reader.wiring.kernel)


def _inputs_of_columns(group: UnitGroup) -> list[int]:
    return [place for place, readers in enumerate(readings(group)) for _ in range(_block(readers[0]))]


def _columns(group: UnitGroup) -> list[Indices]:
    """Of each reading."""
    inputs = np.tile(_inputs_of_columns(group), group.count)
    return [np.flatnonzero(inputs == place) for place in range(inputs.max() + 1)]


def _places(group: UnitGroup) -> Iterator[tuple[Slice, slice, Indices]]:
    first = 0
    for readers, columns in zip(readings(group), _columns(group), strict=True):
        for reader in readers:
            yield reader, slice(first, first := first + len(reader.by_output())), columns
