"""The two changing streams of Dohare et al. (2024). Each gives inputs [S, steps, inputs] and targets [S, steps]."""

import torch
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.ops import random

_MOST_FAST_BITS = 12
_THRESHOLD_SHARE = 0.7


class FlippingBits(nn.Module):
    """`slow` bits are held for `period` steps, and `fast` ones are redrawn at each.

    After a period one slow bit flips, or all are redrawn. The target is a fixed network of threshold units whose
    weights and biases are 1 or -1.
    """

    keys: Tensor
    slow: Tensor
    fast: Tensor
    incoming: Tensor
    thresholds: Tensor
    outgoing: Tensor

    def __init__(
        self, seeds: tuple[int, ...], steps: int, slow: int, fast: int, period: int, flip_one: bool, units: int
    ) -> None:
        super().__init__()
        if fast > _MOST_FAST_BITS:
            raise InputError(f"fast_bits must be at most {_MOST_FAST_BITS}, not {fast}.")
        self.period, periods, inputs = period, -(-steps // period), slow + fast

        def bits(purpose: str, *shape: int) -> Tensor:
            return random.integers(random.keys(seeds, purpose), 0, shape[0] * shape[1], 2).view(-1, *shape)

        held = bits("slow bits", 1 if flip_one else periods, slow)
        if flip_one:
            flips = nn.functional.one_hot(random.integers(random.keys(seeds, "flips"), 0, periods, slow), slow)
            held = torch.cat([held, flips[:, 1:]], dim=1).cumsum(dim=1) % 2
        incoming, bias = (2.0 * bits("target's units", units, inputs + 1) - 1).split([inputs, 1], dim=2)
        negatives = (inputs - incoming.sum(dim=2, keepdim=True) + bias) / 2
        buffers = {
            "keys": random.keys(seeds, "stream"),
            "slow": held.bool(),
            "fast": (torch.arange(2**fast)[:, None] >> torch.arange(fast)) % 2 == 1,
            "incoming": incoming.mT,
            "thresholds": (_THRESHOLD_SHARE * (inputs + 1) - negatives - bias).mT,
            "outgoing": 2.0 * bits("target's readout", units + 1, 1) - 1,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)
        self._computed_for = -1, self.keys.device

    def forward(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        parts = [self._within(period, start, stop) for period in range(start // self.period, -(-stop // self.period))]
        x, y = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (torch.cat(x, dim=1), torch.cat(y, dim=1))

    def _within(self, period: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """A period has few distinct examples, so they are computed once and looked up. All sums are exact."""
        start, stop = max(start, period * self.period), min(stop, (period + 1) * self.period)
        count, device = len(self.fast), self.keys.device
        if self._computed_for != (period, device):
            self._computed_for, self._examples = (period, device), self._all_examples(period)
        x, y, firsts = self._examples
        picks, shape = random.integers(self.keys, start, stop - start, count).add_(firsts).flatten(), (len(firsts), -1)
        return x.index_select(0, picks).unflatten(0, shape), y.index_select(0, picks).view(shape)

    def _all_examples(self, period: int) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs and targets of all seeds in one list, and where each seed's begin."""
        seeds, count = len(self.keys), len(self.fast)
        x = torch.cat([self.slow[:, period, None].expand(-1, count, -1), self.fast.expand(seeds, -1, -1)], dim=2)
        y = (x.float() @ self.incoming > self.thresholds).float() @ self.outgoing[:, :-1] + self.outgoing[:, -1:]
        return x.flatten(0, 1).float(), y.flatten(), count * torch.arange(seeds, device=x.device)[:, None]


class PermutedImages(nn.Module):
    """Each task shows `length` of the images in a new order, with the pixels or the labels in a new permutation.

    Pixels run from `darkest` to 1. A window must lie within one task.
    """

    images: Tensor
    labels: Tensor
    levels: Tensor

    def __init__(
        self,
        seeds: tuple[int, ...],
        images: Tensor,
        labels: Tensor,
        length: int | None = None,
        permute: str = "pixels",
        darkest: float = 0.0,
    ) -> None:
        super().__init__()
        self.length, self._permutes_pixels = length or len(labels), permute == "pixels"
        self.seeds, self._drawn_for = seeds, (-1, images.device)
        self.register_buffer("images", images.flatten(1).contiguous(), persistent=False)
        self.register_buffer("labels", labels.float(), persistent=False)
        self.register_buffer("levels", torch.arange(256.0) / (255 / (1 - darkest)) + darkest, persistent=False)

    def forward(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        task, first = divmod(start, self.length)
        if self._drawn_for != (task, self.images.device):
            self._draw(task, self.images.device)
        steps = slice(first, first + stop - start)
        x = random.look_up(self.levels, self.images, self._order[:, steps], self._pixels)
        return x, self._targets[:, steps].contiguous()

    def _draw(self, task: int, device: torch.device) -> None:
        def permutation(what: str, count: int) -> Tensor:
            return random.permutation(random.keys(self.seeds, f"{what} of task {task}", device), count)

        count, pixels = self.images.shape
        self._drawn_for, self._order = (task, device), permutation("order", count)[:, : self.length]
        self._targets = self.labels[self._order]
        if self._permutes_pixels:
            self._pixels = permutation("pixels", pixels)
        else:
            self._pixels = torch.arange(pixels, device=device).repeat(len(self.seeds), 1)
            self._targets = permutation("labels", 10).gather(1, self._targets.long()).float()
