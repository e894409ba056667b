"""The benchmark for rewiring single weights at batch size 1."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from regrow.data.files import fingerprint
from regrow.data.mnist import load_digits
from regrow.data.multitask import CLASSES, JoinedImages
from regrow.errors import InputError, one_of, positive, whole
from regrow.ops.kernels.sparse import LEAK
from regrow.streams.sparse import SparseLearner, SparseView, SparseWeights, random_counts, random_positions
from regrow.tasks.base import StreamTask
from regrow.tasks.memory import require_memory
from regrow.tasks.plain import sequential

_PIXELS, _UNITS_A_TASK = 784, 16


class MultiMnist(StreamTask):
    """Multi-MNIST (Meyer, Freeman and Sutton, 2026): each example joins an image of each of several tasks.

    One hidden layer of leaky ReLUs without biases learns all their labels, by SGD at batch size 1 on the sum of the
    cross-entropies, while the labels keep changing. It has a fixed budget of connections, which a `WeightPruner` can
    move. `accuracy_pct` is taken before each update. `purity` is the share of the paths from an input to an output that
    stay within one task, and `output_connections` counts those of the second layer. The table "wiring" has each
    unit's connections with each task, at some steps.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Examples, one at a step.
        tasks: The images in an example.
        wiring: At the start. "random" has Erdos-Renyi layers, "ideal" a separate dense network for each task, and
            "dense" one dense network.
        connections: The budget. By default that of 16 units for each task in the ideal wiring.
        hidden: The hidden units. By default 16 for each task, or for "ideal" and "dense" as many as the budget allows.
        lr: The step size.
        relabel_every: Steps between changes, at each of which one random task's labels are permuted.
        block: The changes within this many steps all come at their start.
        dataset: "MNIST" or "FashionMNIST".
        data_dir: Where that is, or is downloaded to. By default $REGROW_DATA_DIR, or else the user's cache.
        log_every: Steps between rows of metrics.
        window: The most steps that are computed at once.
        output_connections: Of a random wiring's second layer, in place of its Erdos-Renyi share.

    Example:
        >>> task = MultiMnist([0], steps=1000, tasks=2, connections=2000, log_every=500)
        >>> fit(task, WeightPruner(Magnitude(), every=100, amount=0, scope="layer", growth=RandomGrowth(0.1)))  # SET.
        >>> task.metrics, int(task.learner.mask.sum())
        (('error_pct', 'accuracy_pct', 'purity', 'output_connections'), 2000)
    """

    metrics = ("error_pct", "accuracy_pct", "purity", "output_connections")
    view: SparseView

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int = 200_000,
        tasks: int = 16,
        wiring: str = "random",
        connections: int | None = None,
        hidden: int | None = None,
        lr: float = 2**-8,
        relabel_every: int = 125,
        block: int = 1000,
        dataset: str = "MNIST",
        data_dir: str | None = None,
        log_every: int = 5000,
        window: int = 500,
        output_connections: int | None = None,
    ) -> None:
        log_every = whole("log_every", log_every)
        super().__init__(seeds, steps, window, log_every)
        self.tail, self.tasks = log_every, whole("tasks", tasks)
        wiring = one_of("wiring", wiring, ("random", "ideal", "dense"))
        connections, hidden = _size(self.tasks, wiring, connections, hidden)
        sizes = self.tasks * _PIXELS, hidden, self.tasks * CLASSES
        area = hidden * (sizes[0] + sizes[2])
        floats = 6 * area + 60 * min(area, connections) + self.window * (3 * sizes[0] + 6 * hidden)
        require_memory(4 * len(self.seeds) * floats, "Lower runs, task.hidden or task.window.")
        if wiring == "random":
            second = None if output_connections is None else whole("output_connections", output_connections)
            if second is not None and second >= connections:
                raise InputError(f"task.output_connections must be less than the budget, which is {connections:,}.")
            counts = random_counts(sizes, connections) if second is None else [connections - second, second]
            positions = random_positions(self.seeds, sizes, counts)
        elif output_connections is not None:
            raise InputError(f"The {wiring} wiring has its own output connections. Leave out task.output_connections.")
        else:
            blocks = self.tasks if wiring == "ideal" else 1
            positions = [_blocks(*ends, blocks).expand(len(self.seeds), -1) for ends in pairwise(sizes)]
        limits = [math.sqrt(6 / sum(ends)) for ends in pairwise(sizes)]  # Glorot's, for the whole matrices.
        self.learner = SparseLearner(self.seeds, sizes, positions, limits, "leaky_relu", False, positive("lr", lr))
        images, labels = load_digits(data_dir, dataset)[:2]
        changes = whole("relabel_every", relabel_every), whole("block", block)
        self.stream = JoinedImages(self.seeds, images, labels, self.tasks, *changes)
        self.fingerprint = fingerprint(images, labels)

    def prunable(self) -> SparseWeights:
        return SparseWeights(self, self.learner)

    def parameter_count(self) -> int:
        return sum(self.learner.areas)

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        state = {
            key: checkpoint["state_dict"][f"learner.{key}"][index] for key in ("weights", "rows", "columns", "mask")
        }
        tasks, layers = settings["tasks"], []
        connections, hidden = _size(tasks, *(settings[key] for key in ("wiring", "connections", "hidden")))
        first = min(connections, tasks * _PIXELS * hidden)
        for slots, shape in (slice(first), (hidden, tasks * _PIXELS)), (slice(first, None), (tasks * CLASSES, hidden)):
            weights, rows, columns = (state[key][slots][state["mask"][slots]] for key in ("weights", "rows", "columns"))
            layers.append((torch.zeros(shape).index_put_((rows, columns), weights), None))
        network = sequential(layers, "relu")
        network[1] = nn.LeakyReLU(LEAK)
        return network

    def advance(self, window: range, measured: range) -> dict[str, Tensor]:
        x, y = self.stream(window.start, window.stop)
        self.view = self.learner.descend(window.start, x, y)
        largest, guesses = self.view.window.sums(1).unflatten(2, (self.tasks, CLASSES)).max(dim=3)
        return {"wrong": (guesses != y).float().where(largest.isfinite(), torch.inf).sum(dim=2)}

    def measure(self, means: dict[str, Tensor]) -> dict[str, Tensor | float]:
        (incoming, outgoing), error = self.connections_by_task(), 100 * means["wrong"] / self.tasks
        paths = (incoming.sum(dim=2) * outgoing.sum(dim=2)).sum(dim=1)
        purity = (incoming * outgoing).sum(dim=(1, 2)).double() / paths.clamp(min=1)
        counts = outgoing.sum(dim=(1, 2))
        self._note_wiring(incoming, outgoing)
        return {"error_pct": error, "accuracy_pct": 100 - error, "purity": purity, "output_connections": counts}

    def _note_wiring(self, incoming: Tensor, outgoing: Tensor) -> None:
        """The table keeps the rows of metrics 1, 4, 16 and so on, and the latest."""
        kept = {self.history.steps[4**power - 1] for power in range(32) if 4**power <= len(self.history)}
        self.tables["wiring"] = [row for row in self.tables.get("wiring", ()) if row["step"] in kept] + [
            {"seed": seed, "step": self.position, "unit": unit, "inputs": inputs, "outputs": outputs}
            for seed, *own in zip(self.seeds, incoming.tolist(), outgoing.tolist(), strict=True)
            for unit, (inputs, outputs) in enumerate(zip(*own, strict=True))
        ]

    def connections_by_task(self) -> tuple[Tensor, Tensor]:
        """[S, hidden, tasks] on the CPU: each unit's connections from each task's pixels, and to its outputs."""
        first, second = self.learner.network.layers(self.learner.wiring)
        shape = len(self.seeds), self.learner.shapes[0][0] * self.tasks
        ends = (first.rows, first.columns // _PIXELS, first.mask), (second.columns, second.rows // CLASSES, second.mask)
        incoming, outgoing = (
            units.new_zeros(shape)
            .scatter_add_(1, units * self.tasks + tasks, mask.long())
            .unflatten(1, (-1, self.tasks))
            for units, tasks, mask in ends
        )
        return incoming.cpu(), outgoing.cpu()


def _size(tasks: int, wiring: str, connections: int | None, hidden: int | None) -> tuple[int, int]:
    """The connections and the hidden units."""
    budget = tasks * _UNITS_A_TASK * (_PIXELS + CLASSES) if connections is None else whole("connections", connections)
    if wiring == "random":
        return budget, tasks * _UNITS_A_TASK if hidden is None else whole("hidden", hidden)
    blocks = tasks if wiring == "ideal" else 1
    per_unit = tasks * (_PIXELS + CLASSES) // blocks
    units = budget // per_unit if hidden is None else whole("hidden", hidden)
    if hidden and connections and units * per_unit != budget:
        raise InputError(
            f"In the {wiring} wiring {units} units have {units * per_unit:,} connections, not {budget:,}. "
            "Leave out task.hidden or task.connections."
        )
    if not units or units % blocks or (units * per_unit != budget and not hidden):
        raise InputError(
            f"In the {wiring} wiring a unit has {per_unit:,} connections, and the units come {blocks} at a time. "
            f"Set task.hidden to a multiple of {blocks}, or task.connections to one of {per_unit * blocks:,}."
        )
    return units * per_unit, units


def _blocks(inputs: int, outputs: int, blocks: int) -> Tensor:
    """[1, count] places of the blocks on a matrix's diagonal."""
    rows, width = torch.arange(outputs)[:, None], inputs // blocks
    return (rows * inputs + rows // (outputs // blocks) * width + torch.arange(width)).view(1, -1)
