"""Runs a job from its stored config, in which references have become copies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from regrow.errors import InputError
from regrow.files import reading
from regrow.jobs.config import NAMED_GROUPS, packaged
from regrow.results import settings

_NAME = "stored_job"


def register(path: Path, overrides: Sequence[str]) -> str | None:
    """If `path` is a job's config, hands it to Hydra with its references restored, and returns its name there.

    An override of `pruner.decay` then reaches the Callback, as it does in a config that is composed.
    """
    if not path.is_file():
        return None
    with reading(path, "It is not valid YAML.") as file:
        config: Any = OmegaConf.to_container(OmegaConf.create(file.read().decode("utf-8-sig")))
    if not isinstance(config, dict) or "defaults" in config or not {"task", "callbacks", "score"} <= config.keys():
        return None
    if groups := {text.partition("=")[0].lstrip("+") for text in overrides} & {*NAMED_GROUPS, "method", "schedule"}:
        raise InputError(
            f"A stored config has its {min(groups)} filled in. Override its keys, or leave out the config."
        )
    recorded = {}
    if (provenance := path.with_name("provenance.json")).is_file():
        with reading(provenance, "Delete it, and run the job again.") as file:
            recorded = json.load(file).get("references", {})
    config.pop("task_defaults", None)  # Of 0.1.0, where they are already filled in.
    config["score"] = {"direction": None, "also": []} | config["score"]
    stored = OmegaConf.create(config)
    references = settings.references(config, recorded)
    for copy in sorted(references, key=len, reverse=True):  # What is inside a copy goes with it.
        OmegaConf.update(stored, copy, f"${{{references[copy]}}}", merge=False)
    ours = packaged("config.yaml")
    of_hydra = [entry for entry in OmegaConf.to_container(ours.defaults) or () if "hydra/" in str(entry)]
    head = {"defaults": ["_self_", {"logger": _NAME}, *of_hydra], "hydra": OmegaConf.to_container(ours.hydra)}
    ConfigStore.instance().store(_NAME, stored.pop("logger"), group="logger")
    ConfigStore.instance().store(_NAME, OmegaConf.merge(head, stored))
    return _NAME
