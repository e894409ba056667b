"""Loops over the steps of a recurrence that has no block form."""

from collections.abc import Callable

import torch
from torch import Tensor

_WORTH_A_GRAPH = 16


def repeat(step: Callable[[Tensor], None], count: int, device: torch.device) -> None:
    """Calls `step` with each of the indices [0] to [count - 1]. It works in place, and reads no value on the host.

    On CUDA one step is recorded as a graph and replayed, since launching its small kernels costs more than they do.
    """
    index = torch.zeros(1, dtype=torch.long, device=device)

    def advance() -> None:
        step(index)
        index.add_(1)

    if device.type != "cuda" or count < _WORTH_A_GRAPH:
        for _ in range(count):
            advance()
        return
    advance()  # Whatever is made on first use must exist before the recording, which computes nothing.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        advance()
    for _ in range(count - 1):
        graph.replay()
