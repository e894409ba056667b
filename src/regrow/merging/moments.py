"""The running Gram matrix of a layer's activations."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.ops.backend import trace_dtype
from regrow.ops.regression import Floats

_HELD_OUT, _GOLDEN_RATIO = 0.25, (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """The mean [h] and covariance [h, h] of some records. `held_out` is that of a part of them."""

    mean: Floats
    covariance: Floats
    records: int
    held_out: "Sample | None" = None

    def without(self, part: "Sample") -> "Sample":
        ratio = part.records / (records := self.records - part.records)
        gap = self.mean - part.mean
        covariance = (1 + ratio) * (self.covariance - ratio * np.outer(gap, gap)) - ratio * part.covariance
        return Sample(self.mean + ratio * gap, covariance, records)


class Moments:
    """Sums over any number of records, in memory that depends on the width alone.

    With `hold_out`, it also sums apart a quarter of the examples, which follow no period that the data could share.
    """

    def __init__(self, hold_out: bool = False) -> None:
        self.records, self._examples, self._held_out = 0, 0, Moments() if hold_out else None

    def add(self, activations: Tensor, present: Tensor | None = None) -> None:
        """`activations` is [examples, ..., units]. `present` [examples, ...] is false at padding."""
        if present is not None and present.dim() == 1:  # Each token counts as an example.
            activations, present = activations[present], None
        if not len(rows := activations.reshape(-1, activations.shape[-1])):
            return
        places = np.arange(self._examples + 1, self._examples + 1 + len(activations))
        held_out = torch.from_numpy(places * _GOLDEN_RATIO % 1 < _HELD_OUT).repeat_interleave(len(rows) // len(places))
        if present is not None:
            rows, held_out = rows[present.flatten()], held_out[present.flatten().cpu()]
        if not len(rows):
            return
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if not self.records:
            # Sums about a rough mean lose far less to rounding. A median leaves a constant unit at exactly 0.
            first = rows[:255].sort(dim=0).values  # On CUDA, `median` has no deterministic form.
            self._start(first[(len(first) - 1) // 2].clone())
        self._add(rows := rows - self._origin)
        if self._held_out:
            self._held_out._add(rows[held_out.nonzero()[:, 0].to(rows.device)])
        self._examples += len(activations)

    def statistics(self, distributed: bool = False) -> Sample:
        """Over all processes if `distributed`."""
        records = max(1, self.records)
        shift, upper = self._sum / records, self._products.triu()
        mean, covariance = self._origin + shift, (upper + upper.triu(1).T) / records - shift.outer(shift)
        total = mean.new_tensor(self.records)
        if distributed:
            torch.distributed.all_reduce(total)
            share = self.records / total.clamp(min=1)
            torch.distributed.all_reduce(pooled := share * mean)
            torch.distributed.all_reduce(covariance := share * (covariance + (mean - pooled).outer(mean - pooled)))
            mean = pooled
        mean, covariance = (part.cpu().double() for part in (mean, covariance))
        held_out = self._held_out.statistics(distributed) if self._held_out else None
        return Sample(mean.numpy(), covariance.numpy(), int(total), held_out)

    def _start(self, origin: Tensor) -> None:
        self._origin, self._sum = origin, torch.zeros_like(origin, dtype=trace_dtype(origin.device))
        self._products = self._sum.outer(self._sum)
        if self._held_out:
            self._held_out._start(origin)

    def _add(self, rows: Tensor) -> None:
        self.records += len(rows)
        self._sum += rows.sum(dim=0)
        with torch.autocast(rows.device.type, enabled=False):
            for first in range(0, rows.shape[1], 256):  # The upper triangle is enough.
                self._products[first : first + 256, first:] += rows[:, first : first + 256].T @ rows[:, first:]
