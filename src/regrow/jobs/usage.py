"""Refuses a setting that would be recorded and then have no effect."""

from collections.abc import Iterable, Mapping
from typing import Any

from regrow.errors import InputError
from regrow.results.settings import ABSENT, ARGUMENTS, idle_groups, select, targets_in

METHOD_GROUPS = ("pruner", "estimator", "generator", "growth")
_SERVED = {"generator": "replace", "growth": "prune"}
_WANDB_SHORTHANDS = ("online", "project", "entity", "group")


def callbacks_in_use(config: Mapping[str, Any]) -> dict[str, Any]:
    """A Callback named after a group runs only if that group's option has a `_target_`. A null one never runs."""
    callbacks = {key: node for key, node in config["callbacks"].items() if node is not None}
    task = f"task={config['task'].get('_name_')}"
    for copy, original in ARGUMENTS.items():
        if select(config, copy) not in (ABSENT, None, select(config, original)):
            raise InputError(f"{copy} differs from {original}. A setting lives in one place: set only {original}.")
    used = [node for _, node in targets_in("", [config["task"], callbacks])]
    for group in "data", *METHOD_GROUPS, "optimizer":
        node, plain = config.get(group, {}), "sgd" if group == "optimizer" else "none"
        if "_target_" not in node and (extra := node.keys() - {"_name_"}):
            raise InputError(
                f"Unknown key {group}.{min(extra)}: {group}={plain} has no settings. Choose another {group}."
            )
        idle = "pruner" not in callbacks and _SERVED.get(group) == config.get("method", "replace")
        if "_target_" in node and not idle and node not in used:
            raise InputError(f"{task} cannot use {group}={node.get('_name_', node['_target_'])}. Use {group}=none.")
    _check_schedule(config["schedule"], callbacks.get("pruner"), config.get("method"), task)
    callbacks = {key: node for key, node in callbacks.items() if key not in METHOD_GROUPS or "_target_" in config[key]}
    if "pruner" in callbacks and "_target_" not in config["growth"]:
        if select(config, "callbacks.pruner.growth") == config["growth"]:
            del callbacks["pruner"]["growth"]
        if _swaps_nothing(config):
            del callbacks["pruner"]
            config["pruner"].clear()
            config["pruner"]["_name_"] = "none"
    for key, node in callbacks.items():
        if not (isinstance(node, dict) and "_target_" in node):
            raise InputError(f"Unknown key callbacks.{key}: a Callback needs a _target_.")
    loggers_in(config["logger"])
    return callbacks


def loggers_in(group: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The group is one logger, or holds any number under their names."""
    if "_target_" in group:
        return {"logger": dict(group)}
    loggers = {f"logger.{key}": node for key, node in group.items() if isinstance(node, dict) and "_target_" in node}
    for key, value in group.items():
        shorthand = key in _WANDB_SHORTHANDS and select(group, f"wandb.{key}") in (value, value or ABSENT)
        if not (key == "_name_" or value is None or f"logger.{key}" in loggers or shorthand):
            place = f"Set it as {next(iter(loggers))}.{key} alone" if loggers else "logger=none has no settings"
            raise InputError(f"Unknown key logger.{key}. {place}.")
    return loggers


def idle_overrides(config: Mapping[str, Any], overrides: Iterable[str], references: Mapping[str, str]) -> set[str]:
    """A note for each override of a Callback that does not run. It is no error, as a sweep's baseline needs them."""
    read = {original for copy, original in references.items() if copy.startswith("task.")}
    idle = idle_groups(config)
    if _swaps_nothing(config):
        idle = {key: "growth" if group == "pruner" else group for key, group in idle.items()} | {"pruner": "growth"}
    return {
        f"{key} has no effect with {group}=none."
        for key, _, value in (text.lstrip("+").partition("=") for text in overrides)
        for name, group in idle.items()
        if (key == name or key.startswith(f"{name}.")) and key not in read and value != "none"
    }


def _swaps_nothing(config: Mapping[str, Any]) -> bool:
    """Then the pruner has nothing to do."""
    swaps = select(config, "schedule._name_") == "swaps" and config["schedule"]["amount"] == 0
    return swaps and "_target_" not in config["growth"]


def _check_schedule(schedule: Mapping[str, Any], pruner: Any, method: str | None, task: str) -> None:
    if pruner is None and method != "none":  # A stored config of `pruner=none` has kept no Callback to compare with.
        return
    for key, value in schedule.items():
        if key != "_name_" and (pruner or {}).get(key, ABSENT) != value:
            if key in (pruner or {}):
                raise InputError(f"callbacks.pruner.{key} differs from schedule.{key}. Set only schedule.{key}.")
            advice = "Use schedule=continual" if (key, method) == ("rate", "replace") else "Use its own schedule"
            raise InputError(f"{task} cannot use schedule.{key} with method={method}. {advice}.")
    if schedule.get("rate") is not None and (idle := schedule.keys() & {"every", "share"}):
        raise InputError(f"schedule.{min(idle)} has no effect beside a rate. Remove it, or use schedule=rounds.")
