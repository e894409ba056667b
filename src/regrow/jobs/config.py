"""Checks a job's config, and builds what it names. Importing this is quick."""

import re
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from regrow.errors import InputError, flag, fraction, positive, whole
from regrow.results.schema import JobConfig

Config = dict[str, Any]

METHOD_GROUPS = ("pruner", "estimator", "generator")
_MOST_RUNS = 100_000


def resolve(composed: DictConfig) -> Config:
    """A plain, checked copy of the config, with only the Callbacks whose group is in use."""
    config = _checked_keys(composed)
    config["seed"], config["runs"] = whole("seed", config["seed"], least=0), whole("runs", config["runs"])
    if config["runs"] > _MOST_RUNS:
        raise InputError(f"runs must be at most {_MOST_RUNS:,}. Run more in parts, by sweeping over seed.")
    for key in "steps", "threads":
        config[key] = None if config[key] is None else whole(key, config[key])
    flag("kernels", config["kernels"])
    positive("checkpoint_seconds", config["checkpoint_seconds"], zero=True)
    fraction("score.last", config["score"]["last"], zero=True, one=True)
    config["results_dir"] = str(results_folder(config["results_dir"]))
    config["callbacks"] = _in_use(config)
    for key, value in config["schedule"].items():
        if key != "_name_" and config["callbacks"].get("pruner", {key: value}).get(key, ...) != value:
            raise InputError(f"task={config['task'].get('_name_')} cannot use schedule.{key}. Use its own schedule.")
    return config


def results_folder(results_dir: object) -> Path:
    if results_dir in (None, ""):
        raise InputError("results_dir is empty. Set it to a folder.")
    return Path(str(results_dir)).expanduser().absolute()


def build(key: str, node: Config, **arguments: Any) -> Any:
    """Instantiates the `_target_` under `key`. `_name_` is a label, and is not passed on."""
    try:
        return instantiate(without(node, ("_name_",)), _convert_="all", _partial_=True)(**arguments)
    except (InstantiationException, InputError, TypeError) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(cause)):
            raise InputError(f"Unknown key {key}.{unknown[1]}. Remove it; `--cfg job` lists the keys.") from error
        if isinstance(cause, ImportError):
            raise InputError(f"{key}: {str(cause).splitlines()[0]} Check its _target_ and PYTHONPATH.") from error
        if isinstance(cause, InputError) or "required positional argument" in str(cause):
            raise InputError(f"{key}: {cause}") from error
        raise


def without(node: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(node, dict):
        return {key: without(value, keys) for key, value in node.items() if key not in keys}
    return node


def _checked_keys(composed: DictConfig) -> Config:
    try:
        _check_method(composed)  # First, since another task's method may refer to keys that this task lacks.
        config: Config = _canonical(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        config.pop("supported_methods", None)
        if "method" not in config:  # A config stored by 0.1.0, in which these defaults are already filled in.
            config.pop("task_defaults", None)
        # Only a check: the merged copy's defaults and conversions would change the job's settings.
        OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(JobConfig), config), throw_on_missing=True)
    except ConfigKeyError as error:
        raise InputError(f"Unknown key {error.full_key}. Remove it; `regrow --help` lists the keys.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0].rstrip('.')}. Check the overrides.") from error
    return config


def _check_method(composed: DictConfig) -> None:
    supported = composed.get("supported_methods")
    if supported and composed.method not in supported:
        raise InputError(
            f"task={composed.task.get('_name_')} cannot use method={composed.method}. "
            f"Use method={' or '.join(supported)}."
        )


def _in_use(config: Config) -> Config:
    """A Callback named after a group runs only if that group's option has a `_target_`."""
    chosen = {group for group in METHOD_GROUPS if "_target_" in config[group]}
    for group in METHOD_GROUPS:
        if group not in chosen and (extra := config[group].keys() - {"_name_"}):
            raise InputError(f"Unknown key {group}.{min(extra)}: {group}=none has no settings. Choose another {group}.")
    callbacks = {key: node for key, node in config["callbacks"].items() if key in chosen or key not in METHOD_GROUPS}
    wired = {*config["callbacks"], *config["callbacks"].get("pruner", ())}
    if unused := chosen - wired:
        group = min(unused)
        name = config[group].get("_name_", config[group]["_target_"])
        raise InputError(f"task={config['task'].get('_name_')} cannot use {group}={name}. Use {group}=none.")
    return callbacks


def _canonical(node: Any) -> Any:
    """Whole floats become ints, so that 5e7 and 50_000_000 name the same job."""
    if isinstance(node, dict):
        return {key: _canonical(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_canonical(value) for value in node]
    if isinstance(node, str) and "${" in node:
        raise InputError(f"{node!r} holds '${{', which Hydra would read as a reference. Use another name.")
    return int(node) if isinstance(node, float) and node.is_integer() and abs(node) >= 1000 else node
