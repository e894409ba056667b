"""A job's config as flat settings, and which of its keys only repeat others."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from regrow.results.folders import digest
from regrow.results.schema import Schedule, Settings

PATHS = ("data_dir", "results_dir")
DECISIVE = ("task", "callbacks", "trainer", "seed", "runs", "steps", "kernels")
ABSENT: Any = object()

ARGUMENTS = {
    "callbacks.pruner.criterion": "pruner",
    "callbacks.pruner.merger": "pruner",
    "callbacks.pruner.generator": "generator",
    "callbacks.pruner.growth": "growth",
    "callbacks.optimizer": "optimizer",
    "callbacks.estimator": "decorrelator",
    "decorrelator.estimator": "estimator",
}
"""Where the method groups are handed to the Callbacks."""

_REFERENCES = {
    **ARGUMENTS,
    **{f"callbacks.pruner.{field.name}": f"schedule.{field.name}" for field in fields(Schedule)},
    "task.data": "data",
    "task.data_dir": "data_dir",
    "data.data_dir": "data_dir",
    "task.networks.results_dir": "results_dir",
}
_ROWS_AT_EVENTS = {"task.log_every": "schedule.every", "task.log_start": "schedule.start"}
_METHODS = {"WeightPruner": "prune", "GenerateAndTest": "replace", "BCAP": "merge"}
_SETTINGS = {field.name for field in fields(Settings)}


def select(config: Mapping[str, Any], key: str) -> Any:
    """The value at a dotted key, or `ABSENT`."""
    node: Any = config
    for part in key.split("."):
        node = node.get(part, ABSENT) if isinstance(node, dict) else ABSENT
    return node


def references(config: Mapping[str, Any], recorded: Mapping[str, str]) -> dict[str, str]:
    """Each key of a resolved config that repeats another. 0.1.0 has `recorded` none, so those of `conf` are listed."""
    pruning = select(config, "task._target_") == "regrow.tasks.MnistPrune"
    return {
        copy: original
        for copy, original in (_REFERENCES | (_ROWS_AT_EVENTS if pruning else {}) | dict(recorded)).items()
        if ABSENT is not select(config, copy) == select(config, original)
    }


def idle_groups(config: Mapping[str, Any]) -> dict[str, str]:
    """The keys whose Callback does not run, each with the group that is `none`."""
    served = {"pruner": ("schedule", "generator", "growth", "method"), "estimator": ("decorrelator",)}
    return {
        key: group
        for group, keys in served.items()
        if group not in config["callbacks"]
        for key in (*keys, f"callbacks.{group}")
    }


def in_effect(config: Mapping[str, Any], versions: Mapping[str, Any], fingerprint: str) -> dict[str, Any]:
    """The settings that ran. `method` is read off the Callback, since the configs of 0.1.0 do not name it."""
    settings = dict(flatten({key: value for key, value in config.items() if key in _SETTINGS}))
    settings.pop("trainer.enable_progress_bar", None)
    settings |= {f"{key}.version": version for key, version in versions.items()} | {"data.fingerprint": fingerprint}
    if settings.get("growth") == "none":  # As in the configs that are older than the group.
        del settings["growth"]
    if settings.get("task") in ("permuted_mnist", "slow_regression"):  # Likewise.
        settings.setdefault("optimizer", "sgd")
    callback = str(settings.get("callbacks.pruner")).rpartition(".")[2]
    settings["method"], idle = _METHODS.get(callback, callback), idle_groups(config)
    return {key: value for key, value in settings.items() if key.partition(".")[0] not in idle}


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and hashable values. A group's own key holds the name of its option.

    The paths of our own classes are left out, since the data's fingerprint stands for them.
    """
    if name := node.get("_name_", node.get("_target_")):
        yield prefix[:-1], name
    skipped = ("_name_", *PATHS) if str(node.get("_target_", "regrow.")).startswith("regrow.") else ("_name_",)
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif key not in skipped:
            yield f"{prefix}{key}", hashable(value)


def targets_in(key: str, node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, dict) and "_target_" in node:
        yield key, node
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from targets_in(f"{key}.{name}".lstrip("."), value)


def hashable(value: Any) -> Any:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else value


def job_digest(config: Mapping[str, Any], methods: Mapping[str, Any], data: str) -> str:
    """Of all that can change a job's results. Its folder's name ends with it."""
    decisive = {key: config[key] for key in DECISIVE}
    return digest([without(decisive, (*PATHS, "enable_progress_bar")), methods, data])


def without(node: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(node, dict):
        return {key: without(value, keys) for key, value in node.items() if key not in keys}
    return node
