"""Works through a deep model block by block, so that only one block's statistics are held at a time."""

import ctypes
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regrow.errors import InputError
from regrow.models.listening import callers
from regrow.models.running import floating
from regrow.models.weights import Weight

_BYTES_SAVED = 16
"""For each weight that waits for its turn: its trace, scores and share of the inputs' products."""
_VERY_WIDE = 16
_LISTS = nn.ModuleList, nn.Sequential


class _Reached(BaseException):
    """Ends a forward pass early. A handler of errors in the user's code does not catch it."""


class Chain:
    """Blocks that run in turn, each on the last one's outputs. `run(place)` runs the model on a batch.

    Every batch's latest outputs are kept. The blocks that are done return those and compute nothing, so they may be
    pruned meanwhile, and later blocks still meet the inputs of the unpruned model.
    """

    def __init__(self, blocks: Sequence[nn.Module], run: Callable[[int], object], batches: int) -> None:
        self._blocks, self._run, self._done = blocks, run, 0
        self.outputs: list[Any] = [None] * batches

    def passes(self, stop: int) -> Iterator[Callable[[], None]]:
        """One for each batch, from the blocks that are done up to `stop`. Past the last block, they are `trials`."""
        if stop > len(self._blocks):
            return self.trials()
        start, self._done = self._done, stop
        release_memory()
        return (partial(self._advance, start, stop, place) for place in range(len(self.outputs)))

    def trials(self) -> Iterator[Callable[[], None]]:
        """One for each batch, from the blocks that are done until the model ends or `end_pass`. Nothing is kept."""
        return (partial(self._try, place) for place in range(len(self.outputs)))

    def _try(self, place: int) -> None:
        output = tree_map_only(Tensor, torch.clone, self.outputs[place])  # The next block may work in place.
        with _returning(self._blocks[: self._done], output), suppress(_Reached):
            self._run(place)

    def _advance(self, start: int, stop: int, place: int) -> None:
        def keep(block: nn.Module, arguments: object, output: Any) -> None:
            self.outputs[place] = output
            raise _Reached

        hook = self._blocks[stop - 1].register_forward_hook(keep)
        with hook, _returning(self._blocks[:start], self.outputs[place]), suppress(_Reached):
            self._run(place)
            raise InputError(f"Batch {place} skips a block that the first batch ran. Pass `blockwise=False`.")


def end_pass(*_: object) -> NoReturn:
    raise _Reached


def release_memory() -> None:
    """Glibc keeps freed blocks that lie between small live ones, and so would grow with each stage."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def find_blocks(
    model: nn.Module, weights: Sequence[Weight], run: Callable[[int], object], batches: int
) -> tuple[list[nn.Module], dict[int, list[Weight]]]:
    """The list of modules that holds the most weights, and each block's own weights by the place after it.

    Both are empty unless the first batch shows that the blocks form a `Chain`, and that this saves memory.
    """
    found = [(blocks, stages) for blocks in _lists(model) if len(stages := _stages(blocks, weights)) > 1]
    if not found:
        return [], {}
    blocks, stages = max(found, key=lambda each: _size(each[1]))
    blocks = blocks[: max(stages)]
    layers = {stop: [layer for weight in own for layer in weight.owners] for stop, own in stages.items()}
    held = _tried(model, blocks, layers, run)
    return (blocks, stages) if held is not None and held * batches < _BYTES_SAVED * _size(stages) else ([], {})


def stages_of(
    model: nn.Module, members: Sequence[Collection[nn.Module]], run: Callable[[int], object]
) -> tuple[list[nn.Module], dict[int, list[int]]]:
    """Blocks that form a `Chain`, and by the place after each stage the indices of the `members` that run in it.

    A member is some layers that must share a stage. Without such blocks, there is one stage past the end.
    """
    around, lists = callers(model), _lists(model)
    members = [{around.get(layer, layer) for layer in member} for member in members]
    siblings = [
        [block for child in module.children() if isinstance(child, _LISTS) for block in child]
        for module in model.modules()
    ]
    calls: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in {module for modules in (*lists, *members) for module in modules}:
            hooks.enter_context(module.register_forward_hook(lambda module, *_: calls.append(module)))
        run(0)
    counts = Counter(calls)
    # A ResNet's blocks are in several lists.
    once = {tuple(blocks) for blocks in lists + siblings if blocks and all(counts[block] == 1 for block in blocks)}
    found = [(list(blocks), _cut(blocks, members, calls)) for blocks in once]
    for blocks, stages in sorted(found, key=lambda each: (-len(each[1]), calls.index(each[0][0]), -len(each[0])))[:2]:
        layers = {stop: [layer for index in own for layer in members[index]] for stop, own in stages.items()}
        if len(stages) > 1 and _tried(model, blocks, layers, run) is not None:
            return blocks, stages
    return [], {1: list(range(len(members)))}


def _cut(
    blocks: Sequence[nn.Module], members: Sequence[Collection[nn.Module]], calls: Sequence[nn.Module]
) -> dict[int, list[int]]:
    """As many stages as keep each member whole. `calls` are the modules in the order in which they ended."""
    done, places = 0, defaultdict(list)
    for module in calls:
        places[module].append(done)
        done += module in blocks
    spans = [[place for layer in member for place in places[layer]] or [len(blocks)] for member in members]
    stop, stages = 0, dict[int, list[int]]()
    for index in sorted(range(len(members)), key=lambda index: min(spans[index])):
        joined = stages.pop(stop) if min(spans[index]) < stop else []
        stop = max(stop, max(spans[index]) + 1)
        stages[stop] = sorted([*joined, index])
    return stages


def _lists(model: nn.Module) -> list[list[nn.Module]]:
    return [list(module) for module in model.modules() if isinstance(module, _LISTS)]


def _stages(blocks: Sequence[nn.Module], weights: Sequence[Weight]) -> dict[int, list[Weight]]:
    members, stages = [set(block.modules()) for block in blocks], dict[int, list[Weight]]()
    for weight in weights:
        homes = [place for place, own in enumerate(members) if own.intersection(weight.owners)]
        if len(homes) == 1 and members[homes[0]].issuperset(weight.owners):
            stages.setdefault(homes[0] + 1, []).append(weight)
    return dict(sorted(stages.items()))


def _size(stages: dict[int, list[Weight]]) -> int:
    return sum(weight.parameter.numel() for own in stages.values() for weight in own)


def _tried(
    model: nn.Module, blocks: Sequence[nn.Module], stages: dict[int, list[nn.Module]], run: Callable[[int], object]
) -> int | None:
    """The most bytes that a batch holds between stages. None unless each layer runs, and meets the same either way."""
    around = callers(model)
    called = {stop: list(dict.fromkeys(around.get(layer, layer) for layer in own)) for stop, own in stages.items()}
    layers = [layer for own in called.values() for layer in own]
    plain, staged, held, chain = _Log(), _Log(), 0, Chain(blocks, run, 1)
    try:
        with plain.of(layers), _until_vocabulary(model, blocks[-1]):
            run(0)
        for stop, own in called.items():
            with staged.of(own):
                next(chain.passes(stop))()
            held = max(held, sum(tensor.nbytes for tensor in floating(chain.outputs[0])))
    except Exception:  # Whatever a model does with stand-ins. Errors of its own come again in the plain pass.
        return None
    return held if plain == staged and plain.keys() == set(layers) else None


@contextmanager
def _until_vocabulary(model: nn.Module, last: nn.Module) -> Iterator[None]:
    """Ends a pass at a very wide layer after the `last` block, since its outputs could take more than all else."""

    def watch(*_: object) -> None:
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features > _VERY_WIDE * layer.in_features:
                hooks.enter_context(layer.register_forward_pre_hook(end_pass))

    with ExitStack() as hooks, last.register_forward_hook(watch), suppress(_Reached):
        yield


class _Log(dict[nn.Module, list[float]]):
    """A checksum of each layer's inputs, for each call."""

    @contextmanager
    def of(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._add))
            yield

    def _add(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.setdefault(layer, []).extend(map(_checksum, floating(arguments)))


def _checksum(tensor: Tensor) -> float:
    return float((tensor.flatten() * torch.linspace(1, 2, tensor.numel(), device=tensor.device)).sum())


@contextmanager
def _returning(blocks: Sequence[nn.Module], output: Any) -> Iterator[None]:
    own = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in blocks:
            vars(block)["forward"] = lambda *_, **__: output
        yield
    finally:
        for block, forward in own.items():
            del vars(block)["forward"]
            if forward:
                vars(block)["forward"] = forward
