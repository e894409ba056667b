"""Replays a loop of small steps as a CUDA graph. Launched from Python one by one, they would leave the GPU idle."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

Steps = Callable[..., Sequence[Tensor]]
_Layout = tuple[torch.Size, torch.dtype, torch.device]


def in_blocks(
    steps: Steps, state: Tensor, streams: Sequence[Tensor], length: int, *settings: Hashable
) -> Sequence[Tensor]:
    """`steps(state, *streams, *settings)`, which on CUDA is replayed for each `length` of the streams [S, N, ...].

    `steps` may change only `state`, must never wait for the device, and returns tensors [S, N, ...].
    """
    if not state.is_cuda:
        return steps(state, *streams, *settings)
    blocks = []
    for parts in zip(*(stream.split(length, dim=1) for stream in streams), strict=True):
        if parts[0].shape[1] < length:
            blocks.append(steps(state, *parts, *settings))
        else:
            layouts = tuple((each.shape, each.dtype, each.device) for each in (state, *parts))
            blocks.append(_graph(steps, layouts, settings)(state, *parts))
    return [torch.cat(column, dim=1) for column in zip(*blocks, strict=True)]


@lru_cache(maxsize=1)  # A graph holds device memory, and a task needs only one.
def _graph(steps: Steps, layouts: tuple[_Layout, ...], settings: tuple[Hashable, ...]) -> Steps:
    """A graph works on fixed addresses, so the arguments are copied in and the results out."""
    fixed = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in layouts]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(fixed[0].device)
    stream.wait_stream(torch.cuda.current_stream(fixed[0].device))
    with torch.cuda.stream(stream):
        steps(*fixed, *settings)  # cuBLAS cannot set itself up while it is recorded.
        with torch.cuda.graph(graph, stream=stream):
            results = steps(*fixed, *settings)

    def replay(state: Tensor, *parts: Tensor) -> list[Tensor]:
        for place, given in zip(fixed, (state, *parts), strict=True):
            place.copy_(given)
        graph.replay()
        state.copy_(fixed[0])
        return [result.clone() for result in results]

    return replay
