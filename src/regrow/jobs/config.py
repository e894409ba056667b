"""From Hydra's composed config to a job's plain, checked one. Importing this is quick."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from regrow.errors import InputError, flag, positive, whole
from regrow.jobs import usage
from regrow.results import score
from regrow.results.schema import CustomTask, JobConfig
from regrow.results.settings import ABSENT, select, targets_in

Config = dict[str, Any]

NAMED_GROUPS = ("task", "data", *usage.METHOD_GROUPS, "optimizer")
"""A job labels each by its option, under `_name_`. The YAML files do not, since `instantiate` would pass that on."""

_UNNAMED = "data", "custom"  # Its `_target_` is its label.
_UNSET = {"share": None, "of": "units", "sequential": True}
"""A merger's keys that are no part of a job at these values, so that its folder is the same without them."""
_MOST_RUNS = 100_000
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)(?:,[^${}]*)?\}")


def resolve(composed: DictConfig, choices: Mapping[str, Any] | None = None) -> Config:
    """A plain, checked copy of the config, with only the Callbacks in use. `choices` has each group's option."""
    config = _checked_keys(_named(composed, choices or {}))
    config["seed"], config["runs"] = whole("seed", config["seed"], least=0), whole("runs", config["runs"])
    if config["runs"] > _MOST_RUNS:
        raise InputError(f"runs must be at most {_MOST_RUNS:,}. Run more in parts, by sweeping over seed.")
    for key in "steps", "threads":
        config[key] = None if config[key] is None else whole(key, config[key])
    flag("kernels", config["kernels"])
    positive("checkpoint_seconds", config["checkpoint_seconds"], zero=True)
    score.check(config["score"])
    config["results_dir"] = str(results_folder(config["results_dir"]))
    if isinstance(merger := select(config, "callbacks.pruner.merger"), dict):
        for node, key in itertools.product((merger, config["pruner"]), _UNSET):
            if node.get(key, ABSENT) == _UNSET[key]:
                del node[key]
    config["callbacks"] = usage.callbacks_in_use(config)
    if is_custom(config):
        _check_custom(config)
    return config


def question_of(config: Config) -> Config:
    """A command's own score, whatever the finished jobs were first run with."""
    return config["score"] | {"metric": config["score"]["metric"] or ""}


def is_custom(config: Config) -> bool:
    return "_target_" not in config["task"]


def references_in(composed: DictConfig) -> dict[str, str]:
    """The keys whose whole value is a reference, such as `${pruner}`, each with the key that it refers to."""
    found = ((key, _REFERENCE.fullmatch(text)) for key, text in _texts(OmegaConf.to_container(composed)))
    return {key: match[1] for key, match in found if match and not key.startswith("hydra.")}


def packaged(name: str) -> Any:
    """One of our files in `conf`, as it is written."""
    return OmegaConf.create((files("regrow.conf") / name).read_text(encoding="utf-8"))


def results_folder(results_dir: object) -> Path:
    if results_dir in (None, ""):
        raise InputError("results_dir is empty. Set it to a folder.")
    return Path(str(results_dir)).expanduser().absolute()


def _named(composed: DictConfig, choices: Mapping[str, Any]) -> DictConfig:
    named = copy.deepcopy(composed)
    with open_dict(named):
        named.pop("hydra", None)
        for group in _our_keys(named).intersection(NAMED_GROUPS):
            option = choices.get(group)
            if isinstance(option, str) and isinstance(named.get(group), DictConfig) and (group, option) != _UNNAMED:
                named[group].setdefault("_name_", option)
    return named


def _our_keys(composed: DictConfig) -> set[str]:
    """A custom task that takes none of our optimizers may have a key of that name for itself."""
    keys = set(JobConfig.__dataclass_fields__)
    return keys if "_target_" in composed.task or "optimizer" in composed.callbacks else keys - {"optimizer"}


def _checked_keys(composed: DictConfig) -> Config:
    try:
        _check_method(composed)  # First, since another task's method may refer to keys that this task lacks.
        config: Config = _canonical(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        for key in "supported_methods", "tuned":  # They have done their work.
            config.pop(key, None)
        config.setdefault("growth", {"_name_": "none"})  # A stored config may be older than the group.
        _drop_users_keys(config, composed)
        _conform(config, JobConfig)
        if is_custom(config):
            _conform({"task": config["task"]}, {"task": CustomTask})
    except ConfigKeyError as error:
        raise InputError(f"Unknown key {error.full_key}. Remove it; `regrow --help` lists the keys.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0].rstrip('.')}. Check the overrides.") from error
    return config


def _drop_users_keys(config: Config, composed: DictConfig) -> None:
    """A key of the user's own, such as `width` or a group `model`, has done its work once it is filled in."""
    texts = " ".join(text for _, text in _texts(OmegaConf.to_container(composed)))
    for key in config.keys() - _our_keys(composed):
        if re.search(rf"\$\{{\s*(oc\.[\w.]+:)?\.*{re.escape(str(key))}\b", texts):
            del config[key]
        elif key == "optimizer":  # The schema, which refuses any other, has this one.
            raise InputError("Nothing reads the key optimizer. Your module makes its own in configure_optimizers.")


def _conform(config: Config, schema: Any) -> None:
    """Only a check: the merged copy's defaults and conversions would change the job's settings."""
    OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(schema), config), throw_on_missing=True)


def _check_method(composed: DictConfig) -> None:
    supported = composed.get("supported_methods")
    if supported and composed.method not in supported:
        raise InputError(
            f"task={composed.task.get('_name_')} cannot use method={composed.method}. "
            f"Use method={' or '.join(supported)}."
        )


def _check_custom(config: Config) -> None:
    flag("task.test", config["task"]["test"])
    limits = {key: config["trainer"].get(key) for key in ("max_epochs", "max_steps")}
    if config["steps"] is not None or not (any(limits.values()) or config["trainer"].get("max_time")):
        raise InputError("Set the length of your own task by trainer.max_epochs or trainer.max_steps, not by steps.")
    if config["trainer"].get("fast_dev_run"):
        raise InputError("trainer.fast_dev_run turns off all logging. For a short run, set trainer.max_steps.")
    for key, limit in limits.items():
        if limit not in (None, -1):
            config["trainer"][key] = whole(f"trainer.{key}", limit)
    if any(str(node["_target_"]).startswith("regrow.optimizers.") for _, node in targets_in("", config["task"])):
        raise InputError(
            "The task is given one of regrow's optimizers, which are Callbacks. Its group `optimizer` is found before "
            "yours, so give your own group or key another name."
        )
    if config["seed"] + config["runs"] > 2**32:
        raise InputError("Lightning's seeds end at 2**32 - 1. Lower seed.")


def _texts(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(value, f"{key}.{name}" if key else str(name))
    elif isinstance(node, str):
        yield key, node


def _canonical(node: Any) -> Any:
    """Whole floats become ints, so that 5e7 and 50_000_000 name the same job."""
    if isinstance(node, dict):
        return {key: _canonical(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_canonical(value) for value in node]
    if isinstance(node, str) and "${" in node:
        raise InputError(f"{node!r} holds '${{', which Hydra would read as a reference. Use another name.")
    return int(node) if isinstance(node, float) and node.is_integer() and abs(node) >= 1000 else node
