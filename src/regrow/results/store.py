"""One job's folder."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet
import yaml
from omegaconf import OmegaConf

from regrow import files
from regrow.errors import Damaged, InputError
from regrow.results import integrity, settings

FORMAT = 1
DIGEST = re.compile(r".*-([0-9a-f]{12})")
"""In the name of a job's folder."""

_ADVICE = "Run the job's command again, which rebuilds it, or delete that job's folder."


class Result:
    """The metrics are written last, so a job is finished exactly if they exist."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.metrics_path = self.folder / "metrics.parquet"

    @property
    def finished(self) -> bool:
        return self.metrics_path.exists()

    @cached_property
    def config(self) -> dict[str, Any]:
        with files.reading(self.folder / "config.yaml", _ADVICE) as file:
            config = yaml.load(file.read(), yaml.CSafeLoader)  # OmegaConf takes 30 times as long.
            _require(config.keys() >= {*settings.DECISIVE, "score"})
        return config

    @cached_property
    def provenance(self) -> dict[str, Any]:
        with files.reading(self.folder / "provenance.json", _ADVICE) as file:
            provenance = json.load(file)
            is_newer = provenance["format"] > FORMAT
            _require(is_newer or provenance.keys() >= {"methods", "data"})
        if is_newer:
            raise InputError(f"{self.folder} was written by a newer regrow. Upgrade to read it.")
        return provenance

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self.table("metrics")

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

    def table(self, name: str) -> pd.DataFrame:
        path, checksums = self.folder / f"{name}.parquet", self.provenance.get("checksums")
        with files.reading(path, _ADVICE) as file:
            content = file.read()
            if checksums:
                _require(checksums[path.name] == integrity.checksum(content))
            stored = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read(use_threads=False)
            table = stored.to_pandas(use_threads=False, ignore_metadata=True)
            if not checksums:
                _require(not integrity.has_hole(content))
                _require(name != "metrics" or not integrity.contradicts_checkpoints(table, self.folder))
        return table

    def verify_description(self) -> None:
        """Raises an InputError unless the config and the provenance are those that gave the folder its name."""
        provenance, named = self.provenance, DIGEST.fullmatch(self.folder.name)
        if named and named[1] != settings.job_digest(self.config, provenance["methods"], provenance["data"]):
            raise Damaged(self.folder / "config.yaml", _ADVICE, "not that of this job, or provenance.json is not")

    def verify(self) -> None:
        """The same for all but the checkpoints, which are verified as they are read."""
        self.verify_description()
        if self.finished:
            _ = self.metrics
            for name in self.provenance.get("checksums") or [path.name for path in self.folder.glob("*.parquet")]:
                if name != self.metrics_path.name:
                    self.table(name.removesuffix(".parquet"))

    def describe(self, config: dict[str, Any], provenance: dict[str, Any]) -> None:
        files.write(self.folder / "config.yaml", OmegaConf.to_yaml(OmegaConf.create(config)))
        self._write_provenance(provenance)

    def finish(self, metrics: pd.DataFrame, tables: dict[str, pd.DataFrame], provenance: dict[str, Any]) -> None:
        contents = {f"{name}.parquet": t.to_parquet(index=False) for name, t in (tables | {"metrics": metrics}).items()}
        checksums = {name: integrity.checksum(content) for name, content in contents.items()}
        self._write_provenance(provenance | {"checksums": checksums})
        for name, content in contents.items():
            files.write(self.folder / name, content)

    def _write_provenance(self, provenance: dict[str, Any]) -> None:
        files.write(self.folder / "provenance.json", json.dumps({"format": FORMAT} | provenance, indent=2) + "\n")


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it is not as it was written")
