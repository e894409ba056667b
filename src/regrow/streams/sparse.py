"""A perceptron that stores only the weights which it has, as a stream's learner, its view and its prunable weights."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.ops import mlp, random, selection
from regrow.ops.batch import Form
from regrow.ops.sparse import SparsePerceptron, Window, Wiring
from regrow.streams.network import Stream, StreamWeights
from regrow.views import View


def random_counts(sizes: Sequence[int], connections: int) -> list[int]:
    """Each layer's share of the budget, which follows its inputs + outputs (Mocanu et al., 2018)."""
    areas, fewest = [math.prod(ends) for ends in pairwise(sizes)], len(sizes) - 1
    if not fewest <= connections <= sum(areas):
        raise InputError(
            f"Layers of the sizes {list(sizes)} hold from {fewest} to {sum(areas):,} connections, not {connections:,}. "
            "Change task.connections or task.hidden."
        )
    counts = selection.apportion(connections - fewest, [sum(ends) for ends in pairwise(sizes)], [a - 1 for a in areas])
    return [count + 1 for count in counts]


def random_positions(seeds: Sequence[int], sizes: Sequence[int], counts: Sequence[int]) -> list[Tensor]:
    """For each layer, [S, count] places in its matrix."""
    positions = []
    for layer, (area, count) in enumerate(zip(map(math.prod, pairwise(sizes)), counts, strict=True)):
        if not 1 <= count <= area:
            raise InputError(f"Layer {layer + 1} holds from 1 to {area:,} connections, not {count:,}.")
        draws = random.uniform(random.keys(seeds, f"wiring {layer}"), 0, area)
        positions.append(selection.lowest(draws, count).sort().values)
    return positions


class SparseLearner(nn.Module):
    """It starts with weights at `positions`, drawn uniformly up to each layer's entry of `limits`.

    A layer has slots for the whole budget, or for its whole matrix if that is less, so weights can move between layers.
    """

    weights: Tensor
    biases: Tensor
    rows: Tensor
    columns: Tensor
    mask: Tensor

    def __init__(
        self,
        seeds: Sequence[int],
        sizes: Sequence[int],
        positions: Sequence[Tensor],
        limits: Sequence[float],
        activation: str,
        biased: bool,
        lr: float,
        l2: float = 0.0,
    ) -> None:
        super().__init__()
        self.seeds, self.shapes = tuple(seeds), mlp.shapes(tuple(sizes))
        budget = sum(own.shape[1] for own in positions)
        slots = tuple(min(budget, math.prod(shape)) for shape in self.shapes)
        self.network = SparsePerceptron(tuple(sizes), slots, activation, biased, lr, l2)
        for name, dtype in (
            ("weights", torch.float32),
            ("rows", torch.long),
            ("columns", torch.long),
            ("mask", torch.bool),
        ):
            self.register_buffer(name, torch.zeros(len(seeds), sum(slots), dtype=dtype))
        self.register_buffer("biases", torch.zeros(len(seeds), sum(sizes[1:])))
        for layer, (own, limit, first) in enumerate(zip(positions, limits, accumulate([0, *self.areas]), strict=False)):
            self.add(own + first, random.uniform(random.keys(seeds, f"layer {layer}"), 0, own.shape[1], limit))

    @property
    def areas(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def wiring(self) -> Wiring:
        return Wiring(self.rows, self.columns, self.mask)

    def descend(self, start: int, x: Tensor, y: Tensor) -> "SparseView":
        return SparseView(self, start, self.network.descend(self.weights, self.biases, self.wiring, x, y))

    def positions(self, seed: int | None = None) -> Tensor:
        """[S, connections]: those of its weights, in all the layers' matrices. With `seed`, S is 1."""
        wiring = self.wiring if seed is None else Wiring(*(each[seed, None] for each in self.wiring))
        layers = zip(self.network.layers(wiring), self.shapes, accumulate([0, *self.areas]), strict=False)
        every = torch.cat([own.columns.add(own.rows, alpha=shape[1]).add_(first) for own, shape, first in layers], 1)
        return every.gather(1, selection.positions(wiring.mask))

    def matrices(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weights [S, outputs, inputs], with 0 where there is none, and its biases."""
        flat = self.weights.new_zeros((len(self.seeds), sum(self.areas)))
        flat.scatter_(1, self.positions(), self.weights.gather(1, selection.positions(self.mask)))
        biases = self.biases.split(list(self.network.sizes[1:]), dim=1)
        return list(zip(mlp.matrices(flat, self.shapes), biases, strict=True))

    def add(self, positions: Tensor, values: Tensor) -> Tensor:
        """Puts weights into their layers' first free slots, and returns those. Both are [S, count]."""
        return torch.stack([self.add_to(seed, *own) for seed, own in enumerate(zip(positions, values, strict=True))])

    def add_to(self, seed: int, positions: Tensor, values: Tensor) -> Tensor:
        """The same for one seed's network."""
        slots = torch.empty_like(positions)
        layers = selection.slices(self.areas), selection.slices(self.network.slots), self.shapes
        for entries, where, (_, inputs) in zip(*layers, strict=True):
            places = positions[inside := (positions >= entries.start) & (positions < entries.stop)] - entries.start
            slots[inside] = free = where.start + selection.positions(~self.mask[seed, None, where])[0, : len(places)]
            self.rows[seed, free], self.columns[seed, free] = places // inputs, places % inputs
        self.mask[seed, slots], self.weights[seed, slots] = True, values
        return slots


class SparseView(View):
    """Its W weights are the learner's slots, so each layer has the shape (1, slots)."""

    def __init__(self, learner: SparseLearner, start: int, window: Window) -> None:
        self._learner, self.window, self.seeds = learner, window, learner.seeds
        self.start, self.stop = start, start + window.x.shape[1]
        self.shapes = [(1, count) for count in learner.network.slots]

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        return self._learner.shapes

    @property
    def weights(self) -> Tensor:
        return self._learner.weights

    @property
    def mask(self) -> Tensor:
        return self._learner.mask

    def inputs(self, layer: int) -> Tensor:
        return self.window.inputs(layer)

    def sums(self, layer: int) -> Tensor:
        return self.window.sums(layer)

    def output_gradients(self, layer: int) -> Tensor:
        return self.window.slopes(layer)

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        return self.window.output_change(dropped, first)

    def layer_weights(self, layer: int) -> Tensor:
        raise InputError("A sparse task has no matrix of weights. Write the criterion in Terms, or with `outer`.")

    def outer(self, layer: int, by_output: Tensor, by_input: Tensor) -> Tensor:
        rows, columns, _ = self._learner.network.layers(self._learner.wiring)[layer]
        return (by_output[:, 0].gather(1, rows) * by_input[:, 0].gather(1, columns))[:, None, None]

    def among_absent(self, scores: Tensor) -> Tensor:
        return scores.nan_to_num_().scatter_(1, self._learner.positions(), torch.inf)

    def _weighted_sum(self, layer: int, factors: Tensor, form: Form) -> Tensor:
        return self.window.path_sums(layer, factors.expand_as(self.output_gradients(layer)), form)[:, None]


class SparseWeights(StreamWeights):
    is_sparse = True

    def __init__(self, stream: Stream, learner: SparseLearner) -> None:
        super().__init__(stream, learner.shapes)
        self.learner = learner

    @property
    def slots(self) -> Sequence[int]:
        return self.learner.network.slots

    def pruned(self) -> list[int]:
        """In the first seed's network."""
        masks = self.learner.mask[0].split(list(self.slots))
        return [size - int(mask.count_nonzero()) for size, mask in zip(self.sizes, masks, strict=True)]

    def restore(self, positions: Tensor, values: Tensor) -> Tensor:
        return self.learner.add(positions, values)
