"""Running averages of a model's weights, such as an EMA, which must follow each change to its structure."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from regrow.errors import InputError
from regrow.models.layers import named_modules, named_parameters
from regrow.models.units.groups import Slice, UnitGroup
from regrow.models.weights import Weight


class Average:
    """A copy of the model, or of one of its modules: the one with the same parameters, and then the nearest values."""

    def __init__(self, model: nn.Module, average: nn.Module) -> None:
        self.module = average.get_submodule("module") if list(average._modules) == ["module"] else average
        own, parameters = set(self.module.modules()), named_parameters(self.module)
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        inside_averages = {m for each in _averaged_models(model) for m in each.modules()}
        sources = [
            module
            for module in dict.fromkeys(named_modules(model).values())
            if module not in own | inside_averages
            and {name: parameter.shape for name, parameter in named_parameters(module).items()} == shapes
        ]
        if not sources:
            raise InputError(
                f"The average {type(self.module).__name__} is a copy of no module of the model. Pass the copy itself."
            )
        source = sources[0] if len(sources) == 1 else min(sources, key=lambda module: _distance(module, parameters))
        twins = named_modules(self.module)
        self._twins = {module: twins[name] for name, module in named_modules(source).items() if name in twins}

    def weight(self, weight: Weight) -> Iterator[Tensor]:
        """Its copies of a weight, if it has any."""
        for owner in weight.owners:
            for name, parameter in owner.named_parameters(recurse=False):
                if parameter is weight.parameter and owner in self._twins:
                    yield self._twins[owner].get_parameter(name)

    def group(self, group: UnitGroup) -> UnitGroup:
        """The same units. Modules that it lacks get stand-ins, whose changes are lost."""
        modules = {module for part in group for module, _ in part.holders} | set(group.around)
        twins = {module: self._twins[module] if module in self._twins else copy.deepcopy(module) for module in modules}

        def mapped(parts: list[Slice]) -> list[Slice]:
            return [replace(part, holders=[(twins[module], name) for module, name in part.holders]) for part in parts]

        producers, readers, per_unit = map(mapped, (group.producers, group.readers, group.per_unit))
        around = [twins[module] for module in group.around]
        return replace(group, producers=producers, readers=readers, per_unit=per_unit, around=around)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter and buffer of the model that it averages, and its own."""
        for module, twin in self._twins.items():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                yield tensor, getattr(twin, name)


def averages_of(model: nn.Module, given: nn.Module | Sequence[nn.Module]) -> list[Average]:
    """Those `given`, and each `AveragedModel` inside the model."""
    modules = [given] if isinstance(given, nn.Module) else list(given)
    if wrong := [type(module).__name__ for module in modules if not isinstance(module, nn.Module)]:
        raise InputError(f"An average must be an nn.Module with the model's parameter names, not a {wrong[0]}.")
    inner = [module for module in _averaged_models(model) if module not in modules]
    return [Average(model, module) for module in [*modules, *inner]]


def _averaged_models(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, AveragedModel)]


@torch.no_grad()
def _distance(module: nn.Module, parameters: dict[str, nn.Parameter]) -> float:
    return sum(float(torch.dist(own, parameters[name].to(own))) for name, own in named_parameters(module).items())
