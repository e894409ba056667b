"""Keeps a Hugging Face config true to its model's widths. Only `load_folder` imports `transformers`."""

import copy
import json
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regrow.errors import InputError, SettingWarning
from regrow.models.products import is_from_transformers
from regrow.models.surgery import resize_like

log = logging.getLogger("regrow")
_Change = Mapping[tuple[tuple[str, ...], str], int | float]
"""New values, each under the path to a config and its key there."""


def is_pretrained(module: nn.Module) -> bool:
    return is_from_transformers(module, "PreTrainedModel")


def outside_blocks(model: nn.Module) -> set[nn.Module]:
    """Such as a pooler or a classifier's hidden layer, which a config makes as wide as the residual stream."""
    modules = {module for outer in _outermost(model) for module in outer.modules()}
    lists = (module for module in modules if isinstance(module, nn.ModuleList | nn.Sequential))
    return modules - {module for blocks in lists for module in blocks.modules()}


def restate_widths(model: nn.Module) -> None:
    """Changes the config of each Hugging Face model in it, so that it builds the present shapes as far as it can.

    Architectures name their widths as they like, so each likely key is tried on a model without storage.
    """
    for outer in _outermost(model):
        name, shapes = type(outer).__name__, {key: tuple(value.shape) for key, value in outer.state_dict().items()}
        if (wrong := _misfits(outer, outer.config, shapes)) is None:
            message = f"{name} cannot be built from its config alone, so that keeps the old widths."
            warnings.warn(f"{message} Save the state_dict, for regrow.models.load.", SettingWarning, stacklevel=1)
            continue
        for change in list(_changes(outer.config, wrong, shapes)):
            fewer = _misfits(outer, _changed(copy.deepcopy(outer.config), change), shapes) if wrong else None
            if fewer is not None and fewer.keys() < wrong.keys():
                wrong = fewer
                _changed(outer.config, change)  # In place, since a model around this one may share it.
        if wrong:
            log.info(f"The config of {name} cannot state its new widths. Load it with regrow.models.load(folder).")


def import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise InputError("This needs the package transformers. Install regrow's extra `transformers`.") from error
    return transformers


def load_folder(folder: Path) -> nn.Module:
    """What `save_pretrained` wrote. `from_pretrained` names the shapes that differ, and then fills a resized model."""
    transformers = import_transformers()
    try:
        name = json.loads((folder / "config.json").read_text("utf-8-sig"))["architectures"][0]
        kind = getattr(transformers, name)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder} has no config.json that names one of transformers' own models ({error})."
        ) from error

    verbosity = transformers.logging.get_verbosity()
    try:
        transformers.logging.set_verbosity_error()
        model, report = kind.from_pretrained(folder, ignore_mismatched_sizes=True, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    shapes = {key: torch.empty(stored, device="meta") for key, stored, _ in report["mismatched_keys"]}
    if not (shapes or report["missing_keys"]):
        return model
    del model

    def build(model: Any, config: Any, **settings: Any) -> None:
        kind.__init__(model, config, **settings)
        resize_like(model, shapes)

    resizing: Any = type(name, (kind,), {"__init__": build, "__module__": kind.__module__})
    model = resizing.from_pretrained(folder)
    model.__class__ = kind
    return model


def _outermost(module: nn.Module) -> list[Any]:
    return [module] if is_pretrained(module) else [found for child in module.children() for found in _outermost(child)]


def _parts(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, config
    for key in config.sub_configs:
        if hasattr(part := getattr(config, key, None), "sub_configs"):
            yield from _parts(part, (*path, key))


def _misfits(model: Any, config: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]] | None:
    """The shapes that `config` gives, where they are not the model's. None if it is not valid."""
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            blank = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # Each architecture has its own checks.
        return None
    built = {name: tuple(tensor.shape) for name, tensor in blank.state_dict().items()}
    return {name: shape for name, shape in built.items() if shapes.get(name, shape) != shape}


def _changes(
    config: Any, wrong: Mapping[str, tuple[int, ...]], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[_Change]:
    """For each width that has changed alike everywhere: the keys that equal it, ratios, and the counts of heads."""
    widths: dict[int, set[int]] = defaultdict(set)
    for name, shape in wrong.items():
        for old, new in zip(shape, shapes[name], strict=False):
            widths[old] |= {new} - {old}
    for old, new in ((old, min(own)) for old, own in widths.items() if len(own) == 1):
        for path, part in _parts(config):
            numbers = {key: value for key, value in vars(part).items() if type(value) in (int, float)}
            unset = ["n_inner"] if vars(part).get("n_inner", 0) is None else []  # GPT-2's default is 4 times as wide.
            yield from ({(path, key): new} for key in [*unset, *(key for key in numbers if numbers[key] == old)])
            for keys in *([key] for key in numbers if "ratio" in key), [key for key in numbers if "heads" in key]:
                if keys:
                    yield {(path, key): type(numbers[key])(numbers[key] * new / old) for key in keys}


def _changed(config: Any, change: _Change) -> Any:
    parts = dict(_parts(config))
    for (path, key), value in change.items():
        vars(parts[path])[key] = value
    return config
