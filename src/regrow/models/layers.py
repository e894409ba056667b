"""Chooses layers by name or type."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from regrow.errors import InputError


class Group(NamedTuple):
    """Declares hidden units, where a run cannot show them. Give it in `layers`.

    Unit i is output i of each producer, entry i of each per-unit tensor, and the i-th equal block of each reader's
    inputs. It is taken on trust for replacement, and checked by running the model for merging.

    Args:
        producers: Names of the layers that compute the units.
        readers: Names of the layers that read them. `(name, start, stop)` reads them in those inputs alone.
        per_unit: Names of the modules between, such as norms, whose parameters and buffers have an entry a unit.

    Example:
        >>> replacer = GenerateAndTest(Magnitude(), every=10, share=0.25, layers=Group(["0"], ["2"]))
        >>> train(model, replacer)["regrow/replaced"]
        8
    """

    producers: Sequence[str]
    readers: Sequence[str | tuple[str, int, int]]
    per_unit: Sequence[str] = ()


Selector = str | type[nn.Module] | Group
Selection = Selector | Sequence[Selector] | None
"""Names, patterns such as "layer1.*.conv1", or types. A container stands for all the layers in it."""
Trained = Callable[[Tensor], bool]
"""Whether a parameter learns."""
Item = TypeVar("Item")

NOTHING_TRAINED = "No optimizer trains any layer that it works on. To change frozen ones, name them in `layers`."


def named_modules(model: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Under the names that they had before any `torch.compile`, Fabric or DistributedDataParallel."""
    found = {name: model}
    for part, child in model._modules.items():
        wrapped = part in ("_orig_mod", "_forward_module") or isinstance(model, DistributedDataParallel)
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


def selectors(selection: Selection) -> list[Selector]:
    return [] if selection is None else [selection] if isinstance(selection, str | type | Group) else list(selection)


def selected(
    model: nn.Module, selection: Selection, exclude: Selection, usable: Callable[[nn.Module], bool]
) -> list[dict[str, nn.Module]]:
    """For each selector but a `Group`, its usable modules. With no selection, one entry has them all."""
    modules, left_out = named_modules(model), excluded(model, exclude)
    candidates = {name: module for name, module in modules.items() if usable(module)}
    groups = [candidates] if selection is None else []
    for selector in selectors(selection):
        if not isinstance(selector, Group):
            groups.append({name: candidates[name] for name in _inside(modules, selector) if name in candidates})
            if not groups[-1]:
                raise InputError(
                    f"layers: {getattr(selector, '__name__', selector)} matches no layer that this method can work on. "
                    f"Choose among: {', '.join(candidates) or 'none'}."
                )
    kept = [{name: module for name, module in group.items() if module not in left_out} for group in groups]
    if any(groups) and not any(kept):
        raise InputError("`exclude` leaves none of the chosen layers.")
    return [group for group in kept if group]


def excluded(model: nn.Module, exclude: Selection) -> set[nn.Module]:
    modules, found = named_modules(model), set[nn.Module]()
    for selector in selectors(exclude):
        if isinstance(selector, Group) or not (names := _inside(modules, selector)):
            raise InputError(f"exclude: {getattr(selector, '__name__', selector)} matches no module of the model.")
        found.update(modules[name] for name in names)
    return found


def _inside(modules: dict[str, nn.Module], selector: str | type[nn.Module]) -> list[str]:
    if not isinstance(selector, str | type):
        raise InputError(f"Layers are chosen by name or by type, not by a {type(selector).__name__}.")
    roots = {
        name
        for name, module in modules.items()
        if (fnmatchcase(name, selector) if isinstance(selector, str) else isinstance(module, selector))
    }
    return [name for name in modules if any(".".join(name.split(".")[:n]) in roots for n in range(name.count(".") + 2))]


def usually(group: dict[str, Item], usual: Callable[[Item], bool], selection: Selection) -> dict[str, Item]:
    """The usual members of a selector's group, such as those that learn. A selector of others alone means those."""
    found = {name: item for name, item in group.items() if usual(item)}
    return found if found or selection is None else group


def layer_learns(layer: nn.Module, trained: Trained) -> bool:
    return any(trained(parameter) for name, parameter in layer.named_parameters() if "bias" not in name)


def holders(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """By the id of each parameter and buffer: the modules that hold it, each with its name there."""
    found: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                found.setdefault(id(tensor), []).append((module, name))
    return found
