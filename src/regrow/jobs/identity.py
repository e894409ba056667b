"""What makes one job another: its folder's name, and the provenance stored there."""

import contextlib
import importlib.metadata
import inspect
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import torch
from hydra.utils import get_object

from regrow.jobs.config import METHOD_GROUPS, Config, without
from regrow.results.folders import digest, slug
from regrow.results.store import PATHS


def folder_name(config: Config, methods: dict[str, Any], data: str) -> str:
    decisive = {key: config[key] for key in ("task", "callbacks", "trainer", "seed", "runs", "steps", "kernels")}
    decisive = without(decisive, (*PATHS, "enable_progress_bar"))
    names = [config[group].get("_name_", "custom") for group in ("task", "pruner", "estimator")]
    return f"{slug('-'.join(name for name in names if name != 'none'))}-{digest([decisive, methods, data])}"


def method_versions(config: Config) -> dict[str, Any]:
    """Our classes carry a `version`. For anyone else's, the version is a digest of its source file."""
    return dict(_versions({key: config[key] for key in ("task", *METHOD_GROUPS, "callbacks")}))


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


def _versions(node: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if "_target_" in node:
        target = get_object(node["_target_"])
        classes = getattr(target, "__mro__", [target])
        foreign = [kind for kind in classes if kind.__module__.split(".")[0] not in _KNOWN_PACKAGES]
        sources = [Path(inspect.getfile(kind)).read_bytes().hex() for kind in foreign]
        version = getattr(target, "version", 1)
        yield prefix[:-1], f"{version}+{digest(sources)}" if sources else version
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _versions(value, f"{prefix}{key}.")


_KNOWN_PACKAGES = ("regrow", "torch", "lightning", "builtins", "abc", "typing")


def _commit() -> str | None:
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    return None
