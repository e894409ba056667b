"""Changes the size of layers, and keeps optimizers in step."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from regrow.models.coupling import Coupling
from regrow.models.layers import Layer


def moments(parameter: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    """The optimizers' state that has an entry for each of the parameter's."""
    for optimizer in optimizers:
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                yield value


def unit_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and buffers that have an entry, or a row, for each unit."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in tensors if tensor.dim()}


def by_unit(columns: Tensor, count: int) -> Tensor:
    """A view [outputs, count, ...] of a tensor shaped like a consumer's weight."""
    return columns.unflatten(1, (count, -1))


@torch.no_grad()
def keep_units(coupling: Coupling, kept: Tensor, optimizers: Sequence[Optimizer] = ()) -> None:
    """Deletes all other units."""
    count, kept = coupling.count, kept.to(coupling.producer.weight.device)
    for consumer in coupling.consumers:
        columns = torch.arange(consumer.weight.shape[1], device=kept.device).view(count, -1)[kept].flatten()
        _select(consumer, "weight", 1, columns, optimizers)
    for module in coupling.producer, *coupling.per_unit:
        for name in unit_tensors(module):
            _select(module, name, 0, kept, optimizers)


def resize_like(model: nn.Module, state_dict: Mapping[str, Tensor], prefix: str = "", *_: object) -> None:
    """Gives layers the shapes that they have in `state_dict`, which is to be loaded next."""
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        for name, tensor in unit_tensors(module).items() if isinstance(module, Layer | _NormBase | nn.PReLU) else ():
            stored = state_dict.get(f"{path}.{name}".lstrip("."), tensor)
            if stored.shape != tensor.shape:
                _put(module, name, tensor.new_zeros(stored.shape))


def _select(module: nn.Module, name: str, dim: int, index: Tensor, optimizers: Sequence[Optimizer]) -> None:
    # A new Parameter, because autograd remembers an old one's shape for as long as any graph is alive.
    old = getattr(module, name)
    new = _put(module, name, old.index_select(dim, index))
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


def _put(module: nn.Module, name: str, value: Tensor) -> Tensor:
    old = getattr(module, name)
    setattr(module, name, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value)
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        module.out_channels, module.in_channels = len(module.weight), module.weight.shape[1] * module.groups
    else:
        setattr(module, "num_parameters" if isinstance(module, nn.PReLU) else "num_features", len(value))
    return getattr(module, name)
