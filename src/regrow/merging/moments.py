"""The running Gram matrix of a layer's activations."""

import numpy as np
import torch
from torch import Tensor

from regrow.ops.backend import trace_dtype
from regrow.ops.regression import Floats


class Moments:
    """Sums over any number of records, in memory that depends on the width alone."""

    def __init__(self) -> None:
        self.records = 0

    def add(self, activations: Tensor) -> None:
        """`activations` is [..., units]."""
        rows = activations.reshape(-1, activations.shape[-1])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if not self.records:
            # Sums about a rough mean lose far less to rounding. A median leaves a constant unit at exactly 0.
            self._origin = rows[:255].median(dim=0).values
            self._sum = torch.zeros_like(self._origin, dtype=trace_dtype(rows.device))
            self._products = self._sum.outer(self._sum)
        rows = rows - self._origin
        self.records += len(rows)
        self._sum += rows.sum(dim=0)
        with torch.autocast(rows.device.type, enabled=False):
            for first in range(0, rows.shape[1], 256):  # The upper triangle is enough.
                self._products[first : first + 256, first:] += rows[:, first : first + 256].T @ rows[:, first:]

    def statistics(self, distributed: bool = False) -> tuple[Floats, Floats]:
        """The mean and the covariance, over all processes if `distributed`."""
        shift, upper = self._sum / self.records, self._products.triu()
        mean, covariance = self._origin + shift, (upper + upper.triu(1).T) / self.records - shift.outer(shift)
        if distributed:
            records = mean.new_tensor(self.records)
            torch.distributed.all_reduce(records)
            share = self.records / records
            torch.distributed.all_reduce(pooled := share * mean)
            torch.distributed.all_reduce(covariance := share * (covariance + (mean - pooled).outer(mean - pooled)))
            mean = pooled
        return mean.cpu().numpy().astype(np.float64), covariance.cpu().numpy().astype(np.float64)
