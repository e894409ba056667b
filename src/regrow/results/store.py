"""One job's folder."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet
import yaml
from omegaconf import OmegaConf

from regrow.errors import InputError
from regrow.results import settings
from regrow.results.folders import replacing

FORMAT = 1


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
        # OmegaConf takes 30 times as long, which a summary of many jobs would wait for.
        return self._read("config.yaml", partial(yaml.load, Loader=yaml.CSafeLoader))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        provenance = self._read("provenance.json", json.loads)
        if provenance["format"] > FORMAT:
            raise InputError(f"{self.folder} was written by a newer regrow. Upgrade to read it.")
        return provenance

    @cached_property
    def metrics(self) -> pd.DataFrame:
        try:
            with pyarrow.parquet.ParquetFile(self.metrics_path) as file:
                return file.read(use_threads=False).to_pandas(use_threads=False, ignore_metadata=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.metrics_path} is damaged. Delete it and run the job again.") from error

    @property
    def seeds(self) -> range:
        return range(self.config["seed"], self.config["seed"] + self.config["runs"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that can change a seed's results, under the keys that set it on the command line."""
        return settings.in_effect(self.config, self.provenance["methods"], self.provenance["data"])

    @cached_property
    def references(self) -> dict[str, str]:
        """The keys of the config that only repeat another, each with that other."""
        return settings.references(self.config, self.provenance.get("references", {}))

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

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
        try:
            if not isinstance(content := parse((self.folder / name).read_bytes()), dict):
                raise ValueError("it has no keys")
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"{self.folder / name} is damaged. Restore it, or delete that job's folder.") from error
        return content
