"""Replays a loop of small steps as a CUDA graph. Launched from Python one by one, they would leave the GPU idle."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 25
"""Steps or batches in a graph."""
Steps = Callable[..., Sequence[Tensor]]
_Layout = tuple[torch.Size, torch.dtype, torch.device]


class _Graph(NamedTuple):
    """A graph works on fixed addresses, so the arguments are copied in and the results out."""

    state: list[Tensor]
    streams: list[Tensor]
    results: Sequence[Tensor]
    replay: Callable[[], None]


def can_replay(tensor: Tensor) -> bool:
    return tensor.is_cuda


def in_blocks(
    steps: Steps, state: Sequence[Tensor], streams: Sequence[Tensor], length: int, *settings: Hashable
) -> Sequence[Tensor]:
    """`steps(state, *streams, *settings)`, which on CUDA is replayed for each `length` of the streams [S, N, ...].

    `steps` may change only `state`, must never wait for the device, and returns tensors [S, N, ...].
    """
    if not can_replay(state[0]) or streams[0].shape[1] < length:
        return steps(state, *streams, *settings)
    blocks = list(zip(*(stream.split(length, dim=1) for stream in streams), strict=True))
    rest = blocks.pop() if streams[0].shape[1] % length else None
    graph, results = _record(steps, _layouts(state), _layouts(blocks[0]), settings), []
    _copy(graph.state, state)
    for block in blocks:
        _copy(graph.streams, block)
        graph.replay()
        results.append([result.clone() for result in graph.results])
    _copy(state, graph.state)
    if rest:
        results.append(list(steps(state, *rest, *settings)))
    return [torch.cat(column, dim=1) for column in zip(*results, strict=True)]


def _layouts(tensors: Sequence[Tensor]) -> tuple[_Layout, ...]:
    return tuple((each.shape, each.dtype, each.device) for each in tensors)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@lru_cache(maxsize=1)  # A graph holds device memory, and a task needs only one.
def _record(
    steps: Steps, of_state: tuple[_Layout, ...], of_streams: tuple[_Layout, ...], settings: tuple[Hashable, ...]
) -> _Graph:
    state, streams = (
        [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in layouts]
        for layouts in (of_state, of_streams)
    )
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(state[0].device)
    stream.wait_stream(torch.cuda.current_stream(state[0].device))
    with torch.cuda.stream(stream):
        steps(state, *streams, *settings)  # cuBLAS cannot set itself up while it is recorded.
        with torch.cuda.graph(graph, stream=stream):
            results = steps(state, *streams, *settings)
    return _Graph(state, streams, results, graph.replay)
