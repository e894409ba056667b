"""What a command's jobs share: where their output goes, and how Hydra's config for each becomes its own."""

import copy
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from regrow.errors import InputError
from regrow.jobs.config import Config, references_in, resolve, results_folder
from regrow.results.folders import digest

_DEFAULT_RESULTS, _DEFAULT_FOLDERS = "results", (".", "${results_dir}/sweeps/sweep-${now:%Y%m%d-%H%M%S-%f}")


class Prepared(NamedTuple):
    config: Config
    overrides: list[str]
    references: dict[str, str]


@dataclass(frozen=True)
class Invocation:
    """`chosen` is `hydra.run.dir` or `hydra.sweep.dir` if the user has set it. `sweep` groups the loggers' runs."""

    start: Path
    chosen: Path | None
    sweep: str | None
    links: bool
    """Whether each job's Hydra folder gets a link to its results."""

    @classmethod
    def of(cls, hydra: DictConfig) -> "Invocation":
        start, multirun = Path(hydra.runtime.cwd), hydra.mode == RunMode.MULTIRUN
        node = hydra.sweep if multirun else hydra.run
        written: Any = OmegaConf.to_container(node)
        if written["dir"] in _DEFAULT_FOLDERS:
            own_subdir = written.get("subdir", "${hydra.job.num}") != "${hydra.job.num}"
            return cls(start, None, Path(node.dir).name if multirun else None, own_subdir)
        chosen = start / str(node.dir)
        return cls(start, chosen, f"sweep-{digest(str(chosen))}" if multirun else None, links=True)

    def results(self, composed: DictConfig) -> Path:
        """Hydra's folder stands in for a `results_dir` that is not set."""
        try:
            folder = composed.results_dir
        except OmegaConfBaseException as error:
            raise InputError(f"results_dir: {str(error).splitlines()[0].rstrip('.')}. Check the overrides.") from error
        if folder == _DEFAULT_RESULTS and self.chosen:
            return self.chosen
        return results_folder(folder and self._anchored(folder))

    def prepare(self, composed: DictConfig, hydra: DictConfig) -> Prepared:
        """Paths and the user's modules are found from where the command started, even with `hydra.job.chdir`."""
        if str(self.start) not in sys.path:
            sys.path.append(str(self.start))
        anchored = copy.deepcopy(composed)
        anchored.results_dir = str(self.results(composed))
        if hydra.job.chdir and composed.get("data_dir"):
            anchored.data_dir = str(self._anchored(composed.data_dir))
        return Prepared(resolve(anchored, hydra.runtime.choices), list(hydra.overrides.task), references_in(composed))

    def link(self, job: Path, output: Path) -> None:
        if self.links and not (link := output / job.name).exists() and not link.is_symlink():
            link.symlink_to(os.path.relpath(job.resolve(), output.resolve()), target_is_directory=True)

    def _anchored(self, path: object) -> Path:
        return self.start / Path(str(path)).expanduser()
