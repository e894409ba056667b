"""Multi-MNIST (Meyer, Freeman and Sutton, 2026): several independent tasks, side by side in each example."""

import numpy as np
import torch
from torch import Tensor, nn

from regrow.ops import random

CLASSES = 10


class JoinedImages(nn.Module):
    """Gives inputs [S, steps, tasks * pixels] and labels [S, steps, tasks]. Each pixel is standardised.

    Once in `relabel_every` steps a random task's classes get new labels. As in the authors' code, the changes that
    fall in a `block` of steps all come at its start.
    """

    images: Tensor
    labels: Tensor

    def __init__(
        self, seeds: tuple[int, ...], images: Tensor, labels: Tensor, tasks: int, relabel_every: int, block: int
    ) -> None:
        super().__init__()
        self.seeds, self.tasks, self.relabel_every, self.block = seeds, tasks, relabel_every, block
        pixels = images.flatten(1)
        whole = pixels.numpy()  # Whole sums cannot depend on threads.
        powers = whole.sum(axis=0, dtype=np.int64), np.einsum("np,np->p", whole, whole, dtype=np.int64)
        mean, square = (torch.from_numpy(total / len(pixels)) for total in powers)
        deviation = (square - mean**2).sqrt()
        standardised = pixels.float().sub_(mean.float()).div_(deviation.where(deviation > 0, 1).float())
        self.register_buffer("images", standardised, persistent=False)
        self.register_buffer("labels", labels.long(), persistent=False)
        self._start_labels()

    def forward(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        keys, steps = random.keys(self.seeds, "stream", self.images.device), stop - start
        picks = random.integers(keys, start * self.tasks, steps * self.tasks, len(self.labels))
        x = self.images.index_select(0, picks.flatten()).view(len(keys), steps, -1)
        classes, y = self.labels[picks].view(len(keys), steps, self.tasks), []
        for block in range(start // self.block, -(-stop // self.block)):
            own = classes[:, max(0, block * self.block - start) : (block + 1) * self.block - start]
            y.append(self._labels_in(block).to(own.device).gather(2, own.mT).mT)
        return x, torch.cat(y, dim=1).float().contiguous()

    def _start_labels(self) -> None:
        self._changes, self._labels = 0, torch.arange(CLASSES).repeat(len(self.seeds), self.tasks, 1)

    def _labels_in(self, block: int) -> Tensor:
        """[S, tasks, classes]."""
        changes = ((block + 1) * self.block - 1) // self.relabel_every
        if changes < self._changes:
            self._start_labels()
        count, seeds = changes - self._changes, torch.arange(len(self.seeds))
        tasks = random.integers(random.keys(self.seeds, "relabelled task"), self._changes, count, self.tasks)
        draws = random.uniform(random.keys(self.seeds, "labels"), self._changes * CLASSES, count * CLASSES)
        orders = draws.view(len(seeds), count, CLASSES).argsort(dim=2, stable=True)
        for task, order in zip(tasks.unbind(1), orders.unbind(1), strict=True):
            self._labels[seeds, task] = order
        self._changes = changes
        return self._labels
