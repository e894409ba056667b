"""One job's folder."""

import json
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
from omegaconf import OmegaConf

from regrow.errors import InputError
from regrow.results.folders import replacing
from regrow.results.schema import Settings

FORMAT = 1
PATHS = ("data_dir", "results_dir")


class Result:
    """The metrics are written last, so a job is finished exactly if they exist."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.metrics_path = self.folder / "metrics.parquet"

    @property
    def finished(self) -> bool:
        return self.metrics_path.is_file()

    @cached_property
    def config(self) -> dict[str, Any]:
        return OmegaConf.to_container(OmegaConf.load(self.folder / "config.yaml"))  # type: ignore[return-value]

    @cached_property
    def provenance(self) -> dict[str, Any]:
        provenance = json.loads((self.folder / "provenance.json").read_bytes())
        if provenance["format"] > FORMAT:
            raise InputError(f"{self.folder} was written by a newer regrow. Upgrade to read it.")
        return provenance

    @cached_property
    def metrics(self) -> pd.DataFrame:
        try:
            return pd.read_parquet(self.metrics_path)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.metrics_path} is damaged. Delete it and run the job again.") from error

    @property
    def seeds(self) -> range:
        return range(self.config["seed"], self.config["seed"] + self.config["runs"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that can change a seed's results, under the keys that set it on the command line."""
        keys = {field.name for field in fields(Settings)}
        settings = dict(flatten({key: value for key, value in self.config.items() if key in keys}))
        settings.pop("trainer.enable_progress_bar", None)
        versions = {f"{key}.version": version for key, version in self.provenance["methods"].items()}
        return settings | versions | {"data.fingerprint": self.provenance["data"]}

    def describe(self, config: dict[str, Any], provenance: dict[str, Any]) -> None:
        with replacing(self.folder / "config.yaml") as path:
            OmegaConf.save(OmegaConf.create(config), path)
        with replacing(self.folder / "provenance.json") as path:
            path.write_text(json.dumps({"format": FORMAT} | provenance, indent=2) + "\n")

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(self.folder / f"{name}.parquet")

    def finish(self, metrics: pd.DataFrame, tables: dict[str, pd.DataFrame]) -> None:
        for name, table in (tables | {"metrics": metrics}).items():
            with replacing(self.folder / f"{name}.parquet") as path:
                table.to_parquet(path, index=False)


def flatten(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and hashable values, without paths. A group's own key holds the name of its option."""
    if name := node.get("_name_", node.get("_target_")):
        yield prefix[:-1], name
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif key not in ("_name_", *PATHS):
            yield (f"{prefix}{key}", json.dumps(value, separators=(",", ":")) if isinstance(value, list) else value)
