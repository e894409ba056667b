"""The masks that `prune_weights` returns."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor


class PackedMasks(Mapping[str, Tensor]):
    """By the parameter's name: True where a weight remains. They take one bit a weight until they are read."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        # Made at once: lasting blocks among the temporary ones would keep the heap from shrinking.
        self._bits = {name: np.empty((tensor.numel() + 7) // 8, np.uint8) for name, tensor in parameters.items()}

    def put(self, name: str, mask: Tensor) -> None:
        self._bits[name][:] = np.packbits(mask.cpu().numpy())

    def __getitem__(self, name: str) -> Tensor:
        like = self._parameters[name]
        return (
            torch.from_numpy(np.unpackbits(self._bits[name], count=like.numel()))
            .view(like.shape)
            .to(like.device, torch.bool)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._bits)

    def __len__(self) -> int:
        return len(self._bits)
