"""The metric rows of a run."""

from array import array
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


class History:
    """A value for each step, metric and seed. A metric that was not measured is NaN.

    A seed has diverged once its first metric is not below `DIVERGED`. All its values are then infinite,
    since a mean would skip NaN.
    """

    DIVERGED = 1e12

    def __init__(self, metrics: Sequence[str], seeds: Sequence[int]) -> None:
        self.metrics, self.seeds = tuple(metrics), tuple(seeds)
        self.steps, self._values = array("q"), array("d")

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, **measured: Tensor | float) -> None:
        row = np.full((len(self.metrics), len(self.seeds)), np.nan)
        for name, value in measured.items():
            row[self.metrics.index(name)] = value.cpu().numpy() if isinstance(value, Tensor) else value
        diverged = ~(row[0] < self.DIVERGED)
        row[:, diverged | np.isinf(self.values(len(self) - 1)[0, 0]) if self.steps else diverged] = np.inf
        self.steps.append(step)
        self._values.frombytes(row.tobytes())

    def unmeasure(self, *metrics: str) -> None:
        """Takes them out of the last row."""
        row = self.values(len(self) - 1)[0]
        row[[self.metrics.index(name) for name in metrics]] = np.where(np.isinf(row[0]), np.inf, np.nan)
        self._values[-row.size :] = array("d", row.tobytes())

    def values(self, first: int = 0) -> npt.NDArray[np.float64]:
        """[rows, metrics, seeds], from row `first` on."""
        shape = len(self.metrics), len(self.seeds)
        return np.array(self._values[first * shape[0] * shape[1] :]).reshape(-1, *shape)

    def state_dict(self) -> dict[str, Tensor]:
        return {"steps": torch.from_numpy(np.array(self.steps)), "values": torch.from_numpy(self.values())}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.steps = array("q", state["steps"].tolist())
        self._values = array("d", state["values"].cpu().numpy().tobytes())
