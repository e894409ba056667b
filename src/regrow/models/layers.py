"""Chooses layers by name or type."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from regrow.errors import InputError

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Selector = str | type[nn.Module]
Selection = Selector | Sequence[Selector] | None
"""Names, patterns such as "layer1.*.conv1", or types. A container stands for all the layers in it."""


@dataclass
class Weight:
    """A weight matrix, once, however many modules share it."""

    name: str
    parameter: Tensor
    owners: list[nn.Module]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.parameter), self.parameter[0].numel()


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Under the names that they had before any `torch.compile`."""
    modules = model.named_modules(remove_duplicate=False)
    return {".".join(part for part in name.split(".") if part != "_orig_mod"): module for name, module in modules}


def selected(model: nn.Module, selection: Selection, kinds: type | object) -> dict[str, nn.Module]:
    """The chosen modules of the given kinds, in the model's order."""
    modules = named_modules(model)
    candidates = {name: module for name, module in modules.items() if isinstance(module, kinds)}  # type: ignore[arg-type]
    if selection is None:
        return candidates
    chosen: set[str] = set()
    for selector in [selection] if isinstance(selection, str | type) else selection:
        roots = [
            name
            for name, module in modules.items()
            if (fnmatchcase(name, selector) if isinstance(selector, str) else isinstance(module, selector))
        ]
        found = {name for name in candidates if any(not root or f"{name}.".startswith(f"{root}.") for root in roots)}
        if not found:
            raise InputError(
                f"layers: {getattr(selector, '__name__', selector)} matches no layer that this method can work on. "
                f"Choose among: {', '.join(candidates) or 'none'}."
            )
        chosen |= found
    return {name: module for name, module in candidates.items() if name in chosen}


def owners(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each parameter, by its id."""
    found: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            found.setdefault(id(parameter), []).append(module)
    return found


def weights(model: nn.Module, modules: dict[str, nn.Module]) -> list[Weight]:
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
                found[id(parameter)] = Weight(f"{name}.{attribute}", parameter, holders[id(parameter)])
    if not found:
        raise InputError(f"{type(model).__name__} has no Linear or Conv layer to work on.")
    return list(found.values())
