"""Changes the size of layers, and keeps optimizers in step."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from regrow.models.products import is_gpt2_linear, is_layer
from regrow.models.units.groups import Positions, Slice, UnitGroup

Undo = Callable[[], None]

_QUERIES = re.compile(r"(to_|w_?|linear_)?(q|qkv|query|queries)(_\w+)?|c_attn|in_proj", re.IGNORECASE)
_HEAD_SIZES = re.compile(r"(\w+_)?n?heads|n_?head|all_head_size|split_size|inner_dim|attn_dim")


@torch.no_grad()
def keep_units(
    group: UnitGroup, kept: Positions, others: Iterable[UnitGroup] = (), optimizers: Sequence[Optimizer] = ()
) -> Undo:
    """Deletes all other units. `others` may share its tensors. Without optimizers, the result can be undone."""
    own, tensors = set(group), [(module, name, part.tensor) for part in group for module, name in part.holders]
    axes: dict[tuple[int, int], list[Slice]] = {(id(part.tensor), part.axis): [] for part in group}
    for part in dict.fromkeys(part for each in (group, *others) for part in each):
        axes.get((id(part.tensor), part.axis), []).append(part)
    before = [(part, part.positions) for on_axis in axes.values() for part in on_axis]
    modules = [*group.around, *(module for module, _, _ in tensors)]
    sizes = {module: {k: v for k, v in vars(module).items() if type(v) is int} for module in modules}
    going = np.setdiff1d(np.arange(group.count), kept)
    with _counting_heads(group.around):
        for on_axis in axes.values():
            axis, gone = on_axis[0], np.concatenate([part.positions[going].ravel() for part in on_axis if part in own])
            staying = np.setdiff1d(np.arange(axis.tensor.shape[axis.axis]), gone)
            _select(axis, torch.from_numpy(staying).to(axis.tensor.device), optimizers)
            for part in on_axis:
                part.positions = np.searchsorted(staying, part.positions[kept] if part in own else part.positions)

    def undo() -> None:
        for module, name, tensor in tensors:
            setattr(module, name, tensor)
        for module in modules:
            vars(module).update(sizes[module])
        for part, positions in before:
            part.positions = positions

    return undo


def resize_like(model: nn.Module, state_dict: Mapping[str, Tensor], prefix: str = "", *_: object) -> None:
    """Gives layers the shapes that they have in `state_dict`, which is to be loaded next."""
    with _counting_heads(model.modules()):
        for path, module in model.named_modules(prefix=prefix.rstrip(".")):
            if is_layer(module) or isinstance(module, _NormBase | nn.PReLU):
                for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    stored = state_dict.get(f"{path}.{name}".lstrip("."), tensor)
                    if stored.shape != tensor.shape:
                        _put(module, name, _like(tensor, tensor.new_zeros(stored.shape)))


@contextmanager
def _counting_heads(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The sizes that a module of attention states follow the width of its queries, which may change meanwhile."""
    queries = {
        module: (layer, _outputs(layer))
        for module in modules
        for name, layer in module.named_children()
        if _QUERIES.fullmatch(name) and is_layer(layer) and _outputs(layer)
    }
    yield
    for module, (layer, before) in queries.items():
        for name, size in list(vars(module).items()):
            if _HEAD_SIZES.fullmatch(name) and type(size) is int and size * _outputs(layer) % before == 0:
                setattr(module, name, size * _outputs(layer) // before)


def _outputs(layer: Any) -> int:
    """By its stated size, since reading a parametrised weight can change a model."""
    return (
        layer.nf if is_gpt2_linear(layer) else layer.out_channels if isinstance(layer, _ConvNd) else layer.out_features
    )


def _select(part: Slice, index: Tensor, optimizers: Sequence[Optimizer]) -> None:
    # A new Parameter, because autograd remembers an old one's shape for as long as any graph is alive.
    old, dim = part.tensor, part.axis
    new = _like(old, old.index_select(dim, index))
    for module, name in part.holders:
        _put(module, name, new)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
        if old in optimizer.state:
            optimizer.state[new] = {
                key: value.index_select(dim, index)
                if isinstance(value, Tensor) and value.dim() == old.dim() and value.shape[dim] == old.shape[dim]
                else value
                for key, value in optimizer.state.pop(old).items()
            }


def _like(old: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value


def _put(module: nn.Module, name: str, value: Tensor) -> None:
    """Sets a tensor, and the sizes that its module states."""
    old = getattr(module, name)
    setattr(module, name, value)
    if isinstance(module, _NormBase | nn.PReLU):
        setattr(module, "num_parameters" if isinstance(module, nn.PReLU) else "num_features", len(value))
    elif name != "weight":
        return
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = value.shape
    elif isinstance(module, _ConvNd):
        module.groups = len(value) if module.groups == len(old) > 1 == old.shape[1] else module.groups
        sizes = len(value), value.shape[1] * module.groups
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
    elif is_gpt2_linear(module):
        module.nx, module.nf = value.shape  # type: ignore[assignment]
