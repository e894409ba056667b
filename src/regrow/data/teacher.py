"""The synthetic regression problem (Shah 2023, section 6.1)."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.special
import torch
from torch import Tensor, nn

from regrow.ops import features, random, regression

CALIBRATION_EXAMPLES = 10_000
_VARIANCE_FLOOR = 0.001


def random_features(keys: Tensor, count: int, inputs: int) -> Tensor:
    """[S, count, inputs] weights from U(-1, 1), on a uniform number of distinct inputs each."""
    draws = random.uniform(keys, 0, count * 2 * inputs).view(len(keys), count, 2, inputs)
    fan_in = 1 + random.integers(keys, -count, count, inputs)
    return draws[:, :, 0] * (draws[:, :, 1].argsort(dim=2, stable=True) < fan_in[..., None])


class Teacher(nn.Module):
    """A fixed layer of sigmoid features for each seed, and a stream of inputs from U(-limit, limit).

    The features are "raw", "centred" on 0.5, or "standardised": centred, and scaled by a deviation measured once.
    """

    keys: Tensor
    incoming: Tensor
    outgoing: Tensor
    offset: Tensor

    def __init__(self, seeds: tuple[int, ...], count: int, inputs: int, limit: float, kind: str) -> None:
        super().__init__()
        self.inputs, self.limit = inputs, limit
        incoming = random_features(random.keys(seeds, "teacher's features"), count, inputs)
        outgoing = random.uniform(random.keys(seeds, "teacher's readout"), 0, count)
        offset = 0.5 * outgoing.double().cumsum(1)[:, -1:].float()  # `features.teach` centres the features.
        if kind != "raw":
            offset.zero_()
        if kind == "standardised":
            x = random.uniform(random.keys(seeds, "calibration"), 0, CALIBRATION_EXAMPLES * inputs, limit)
            with regression.blas_threads(1), ThreadPoolExecutor(torch.get_num_threads()) as pool:
                outgoing /= torch.stack(list(pool.map(_deviations, x, incoming)))
        self.register_buffer("keys", random.keys(seeds, "stream"), persistent=False)
        for name, value in {"incoming": incoming, "outgoing": outgoing, "offset": offset}.items():
            self.register_buffer(name, value)

    def forward(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Inputs [S, steps, inputs] and targets [S, steps]."""
        x = random.uniform(self.keys, start * self.inputs, (stop - start) * self.inputs, self.limit)
        x = x.view(len(self.keys), -1, self.inputs)
        return x, features.teach(x, self.incoming, self.outgoing).add_(self.offset)


def _deviations(x: Tensor, incoming: Tensor) -> Tensor:
    columns = x.view(incoming.shape[1], -1).double().numpy()
    variances = [
        np.square(scipy.special.expit(part.double().numpy() @ columns) - 0.5).mean(axis=1)
        for part in incoming.split(256)
    ]
    return torch.from_numpy(np.concatenate(variances)).clamp(min=_VARIANCE_FLOOR).sqrt().float()
