"""What makes one job another: its folder's name, and the provenance stored there."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding
import torch
from hydra.utils import get_object
from lightning import LightningModule

from regrow.callbacks import GenerateAndTest, WeightPruner
from regrow.criteria import Criterion, Signed
from regrow.jobs.building import locate
from regrow.jobs.config import Config, is_custom
from regrow.jobs.sources import sources_of
from regrow.jobs.usage import METHOD_GROUPS
from regrow.merging import LeastSquares, Merger
from regrow.results.folders import digest, slug
from regrow.results.settings import PATHS, flatten, job_digest, targets_in
from regrow.tasks import MnistPrune, PermutedMnist, SlowRegression


class Correction(NamedTuple):
    """A fix to `target` that changed the numbers of only some jobs. Raising its `version` would discard them all.

    Where `affects(arguments of the target, class of the task)`, the target's version gains `name`. Those jobs get
    new folders, and are not pooled with earlier ones. So never rename, reorder or remove a correction.
    """

    name: str
    target: type
    affects: Callable[[Config, type], bool]


def _on_a_plasticity_task(arguments: Config, task: type) -> bool:
    return issubclass(task, (SlowRegression, PermutedMnist))


def _has_rate_and_start(arguments: Config, task: type) -> bool:
    """With a rate, 0.1.0 ignored `start`."""
    return arguments.get("rate") is not None and bool(arguments.get("start"))


def _is_anchored(arguments: Config, task: type) -> bool:
    """0.1.0 ranked by the published formulas everywhere. A job that sets `anchor` has a folder of its own anyway."""
    kind = get_object(arguments["criterion"]["_target_"]) if arguments.get("criterion") else None
    if arguments.get("anchor") is not None or not (isinstance(kind, type) and issubclass(kind, Criterion)):
        return False
    if not issubclass(task, MnistPrune):
        return kind.anchored is not Criterion.anchored
    return kind.anchored_on_streams(arguments.get("amount") or 1, arguments.get("end"))


def _has_a_budget(arguments: Config, task: type) -> bool:
    """0.1.0 kept it only on the records that were fitted."""
    return all(arguments.get(key) is None for key in ("widths", "epsilon", "angle", "share"))


def _has_a_size(arguments: Config, task: type) -> bool:
    """0.1.0 chose and refitted for each next layer alone."""
    return arguments.get("widths") is not None


CORRECTIONS = (
    Correction("plasticity-tasks", Signed, _on_a_plasticity_task),
    Correction("rate-start", GenerateAndTest, _has_rate_and_start),
    Correction("anchored", WeightPruner, _is_anchored),
    Correction("held-out", Merger, _has_a_budget),
    Correction("output-weighted", LeastSquares, _has_a_size),
)


def folder_name(config: Config, methods: dict[str, Any], data: str) -> str:
    names = [config[group].get("_name_", "custom") for group in ("task", "pruner", "estimator")]
    return f"{slug('-'.join(name for name in names if name != 'none'))}-{job_digest(config, methods, data)}"


def method_versions(config: Config) -> dict[str, Any]:
    """Our classes carry a `version`. Anyone else's also have a digest of their source, and of what it imports."""
    task = LightningModule if is_custom(config) else locate("task", config["task"])
    nodes = targets_in("", {key: config[key] for key in ("task", *METHOD_GROUPS, "callbacks", "trainer")})
    return {key: _version(locate(key, node), node, task) for key, node in nodes}


def custom_fingerprint(task: Config) -> str:
    """Of the paths that a folder's name otherwise leaves out, and the content of each file that `data` names."""
    paths = {key: value for key, value in flatten(task) if key.rpartition(".")[2] in PATHS}
    files = {}
    for key, value in flatten(task["data"]):
        if isinstance(value, str) and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
            with Path(path).open("rb") as file:
                files[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest([paths, files]) if paths or files else ""


def provenance(device: torch.device) -> dict[str, Any]:
    packages = ("regrow", "torch", "lightning", "numba", "numpy", "hydra-core")
    hardware = {"cpu": f"{platform.machine()} {llvmlite.binding.get_host_cpu_name()}", "device": device.type}
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_device_name"):
        hardware["device"] = module.get_device_name(device)
    return {
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in packages},
        "commit": _commit(),
        "hardware": hardware | {"threads": torch.get_num_threads()},
    }


def _version(target: Any, arguments: Config, task: type) -> Any:
    version = version if isinstance(version := getattr(target, "version", 1), int | str) else 1
    classes = getattr(target, "__mro__", ())
    marks = [fix.name for fix in CORRECTIONS if fix.target in classes and fix.affects(arguments, task)]
    marks += [digest(sources)] if (sources := sources_of(target)) else []
    return "+".join([str(version), *marks]) if marks else version


def _commit() -> str | None:
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    return None
