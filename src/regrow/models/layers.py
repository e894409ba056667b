"""Chooses layers by name or type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from regrow.errors import InputError

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Selector = str | type[nn.Module]
Selection = Selector | Sequence[Selector] | None
"""Names, patterns such as "layer1.*.conv1", or types. A container stands for all the layers in it."""
Trained = Callable[[Tensor], bool]
"""Whether a parameter learns."""
Item = TypeVar("Item")


@dataclass(eq=False)
class Weight:
    """A weight matrix, once, however many modules share it."""

    name: str
    parameter: Tensor
    owners: list[nn.Module]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.parameter), self.parameter[0].numel()

    @property
    def layer_name(self) -> str:
        return self.name.removesuffix(".weight").removesuffix("_weight")


def named_modules(model: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Under the names that they had before any `torch.compile` or DistributedDataParallel."""
    found = {name: model}
    for part, child in model._modules.items():
        wrapped = part == "_orig_mod" or isinstance(model, DistributedDataParallel)
        if child is not None:
            found |= named_modules(child, name if wrapped else f"{name}.{part}".lstrip("."))
    return found


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        f"{path}.{name}".lstrip("."): parameter
        for path, module in named_modules(model).items()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(model: nn.Module, optimizers: Sequence[Optimizer]) -> Trained:
    """An average inside the model is not trained, even if an optimizer was given its parameters."""
    averaged = {id(p) for module in model.modules() if isinstance(module, AveragedModel) for p in module.parameters()}
    ids = {id(p) for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad} - averaged
    return lambda parameter: id(parameter) in ids


def selected(model: nn.Module, selection: Selection, kinds: type | object) -> list[dict[str, nn.Module]]:
    """For each selector, its modules of the given kinds."""
    modules = named_modules(model)
    candidates = {name: module for name, module in modules.items() if isinstance(module, kinds)}  # type: ignore[arg-type]
    if selection is None:
        return [candidates]
    groups = []
    for selector in [selection] if isinstance(selection, str | type) else selection:
        roots = [
            name
            for name, module in modules.items()
            if (fnmatchcase(name, selector) if isinstance(selector, str) else isinstance(module, selector))
        ]
        inside = [name for name in candidates if any(not root or f"{name}.".startswith(f"{root}.") for root in roots)]
        if not inside:
            raise InputError(
                f"layers: {getattr(selector, '__name__', selector)} matches no layer that this method can work on. "
                f"Choose among: {', '.join(candidates) or 'none'}."
            )
        groups.append({name: candidates[name] for name in inside})
    return groups


def unless_frozen(group: dict[str, Item], learns: Callable[[Item], bool], selection: Selection) -> dict[str, Item]:
    """The members of a selector's group that learn. A selector of frozen layers alone can only mean those."""
    learning = {name: item for name, item in group.items() if learns(item)}
    return learning if learning or selection is None else group


def layer_learns(layer: nn.Module, trained: Trained) -> bool:
    return any(trained(parameter) for name, parameter in layer.named_parameters() if "bias" not in name)


def chosen_weights(model: nn.Module, selection: Selection, trained: Trained) -> list[Weight]:
    """In the model's order."""
    groups = selected(model, selection, Layer | nn.MultiheadAttention)
    names = {n for group in groups for n in unless_frozen(group, lambda m: layer_learns(m, trained), selection)}
    if any(groups) and not names:
        raise InputError(NOTHING_TRAINED)
    return weights(model, {name: module for name, module in named_modules(model).items() if name in names})


NOTHING_TRAINED = (
    "No optimizer trains any layer that this method works on. To change frozen ones, name them in `layers`."
)


def owners(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each parameter, by its id."""
    found: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            found.setdefault(id(parameter), []).append(module)
    return found


def weights(model: nn.Module, modules: Mapping[str, nn.Module]) -> list[Weight]:
    found, holders = {}, owners(model)
    for name, module in modules.items():
        attention = isinstance(module, nn.MultiheadAttention)
        for attribute in [f"{part}_proj_weight" for part in ("in", "q", "k", "v")] if attention else ["weight"]:
            if (parameter := getattr(module, attribute)) is None:
                continue
            if not isinstance(parameter, nn.Parameter) or nn.parameter.is_lazy(parameter):
                raise InputError(
                    f"The weight of {name} is computed or not yet initialised. "
                    "Remove its parametrisation, run one forward pass first, or leave it out of `layers`."
                )
            if id(parameter) not in found:
                found[id(parameter)] = Weight(f"{name}.{attribute}".lstrip("."), parameter, holders[id(parameter)])
    if not found:
        raise InputError(f"{type(model).__name__} has no Linear or Conv layer to work on.")
    return list(found.values())
