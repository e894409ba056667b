"""Launches a sweep's jobs, reports failures as they happen, and sums up."""

import json
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from regrow.errors import InputError
from regrow.jobs.config import results_folder
from regrow.jobs.experiments import Planned, decisive, expand, quoted
from regrow.results.folders import slug, writable

FAILURE = "failure.txt"


def job_name(overrides: Sequence[str]) -> str:
    """The overrides that say what a job is, without any path."""
    kept = [text for text in decisive(overrides) if not text.lstrip("+~").startswith(("experiment", "hydra"))]
    return " ".join(kept) or "regrow"


def sweep(context: Any, function: Any, config: DictConfig, arguments: list[str], **settings: Any) -> None:
    try:
        _Sweep(context, function, config, arguments, **settings).run()
    except InputError as error:
        sys.exit(f"Error: {error}")  # Hydra would print a traceback for anything else.


class _Sweep:
    def __init__(
        self,
        context: Any,
        function: Any,
        config: DictConfig,
        arguments: list[str],
        arms: Mapping[str, str] | None = None,
        params: Mapping[str, str] | None = None,
        select: bool = False,
        use_own_searches: bool = False,
        manifest: str | None = None,
    ) -> None:
        self.context, self.function, self.config, self.select = context, function, config, select
        self.results = writable(results_folder(config.results_dir))
        self.experiment = config.hydra.runtime.choices.get("experiment")
        self.name = f"{slug(self.experiment or 'sweep')}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.folder = self.results / "sweeps" / self.name
        self.manifest = Path(manifest) if manifest else self.folder / "jobs.json"
        arguments = [*(f"{key}={value}" for key, value in (params or {}).items()), *arguments]
        parser = OverridesParser.create(config_loader=context.config_loader)
        self.jobs = expand(arms or {}, arguments, self.results / "selected" if use_own_searches else None, parser)
        self.failures: dict[Path, str] = {}

    def run(self) -> None:
        at_once, threads = self._capacity()
        overrides = [self._overrides(job, threads) for job in self.jobs]
        with read_write(self.config), open_dict(self.config):
            self.config.hydra.sweep.dir = str(writable(self.folder))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=self.context, task_function=self.function, config=self.config
        )
        folders, ended = [], Event()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._watch, ended)
            try:
                for first in range(0, len(overrides), at_once):
                    returns = launcher.launch(overrides[first : first + at_once], initial_job_idx=first)
                    folders += [returned.return_value for returned in returns]
            finally:
                ended.set()
        self._report([(job, Path(folder)) for job, folder in zip(self.jobs, folders, strict=True) if folder])
        if self.failures:
            lines = [text if len(text.splitlines()) == 1 else _ends(text) for text in self.failures.values()]
            listing = "".join(f"\n  {line}" for line in lines)
            raise InputError(
                f"{len(lines)} of {len(self.jobs)} jobs failed. The same command runs only those.{listing}"
            )

    def _overrides(self, job: Planned, threads: int | None) -> list[str]:
        """Composing each job here refuses a mistyped key before any job starts."""
        overrides = [*job.overrides, f"hydra.sweep.dir={quoted(self.folder)}"]
        composed = self.context.config_loader.load_sweep_config(self.config, overrides)
        if composed.logger.get("group", "") is None:
            overrides.append(f"logger.group={quoted(self.name)}")
        return overrides + ([f"threads={threads}"] if threads and composed.threads is None else [])

    def _capacity(self) -> tuple[int, int | None]:
        """Jobs to hand over at a time, and threads for each, so that local launchers share the cores."""
        import joblib

        launcher, cores, jobs = self.config.hydra.launcher, joblib.cpu_count(), len(self.jobs)
        kind = launcher._target_.rsplit(".", 1)[-1]
        if kind == "JoblibLauncher":
            return jobs, max(1, cores // min(jobs, joblib.effective_n_jobs(launcher.n_jobs)))
        if kind == "LocalLauncher":  # Submitit's starts all that it is given.
            return min(jobs, cores), cores // min(jobs, cores)
        if kind == "SlurmLauncher":
            return jobs, launcher.cpus_per_task or 1
        if kind == "RayLauncher":
            return jobs, max(1, int(launcher.ray.remote.get("num_cpus", 1)))
        return jobs, None

    def _watch(self, ended: Event) -> None:
        """Jobs may run on other machines, whose output nobody sees."""
        while True:
            last_look = ended.wait(1)
            for path in sorted(self.folder.glob(f"*/{FAILURE}")):
                if path not in self.failures and (text := path.read_text(encoding="utf-8")):
                    self.failures[path] = text
                    print(f"\nFailed: {text}", file=sys.stderr, flush=True)
            if last_look:
                return

    def _report(self, finished: list[tuple[Planned, Path]]) -> None:
        from regrow.figures.summary import summarise
        from regrow.results import Result, Sweep
        from regrow.results.sweep import Arm

        if not finished:
            return
        pooled: dict[str, Arm] = {}
        for job, folder in finished:
            label = " ".join([job.arm, *(text for text in job.swept if not text.startswith("seed="))]).strip()
            pooled.setdefault(label, Arm([], job.arm if self.select else "")).results.append(Result(folder))
        named = Sweep(pooled) if self.jobs[0].arm else Sweep.of(Result(folder) for _, folder in finished)
        summarise(named, self.folder)
        if not self.failures:
            manifest = {label: [result.folder.name for result in arm.results] for label, arm in named.arms.items()}
            self.manifest.write_text(json.dumps(manifest, indent=2) + "\n")
            if self.select:
                self._select(named.table())

    def _select(self, table: Any) -> None:
        selected = dict(label.partition(" ")[::2] for label in table.method[table.best])
        if lost := {job.arm for job in self.jobs} - selected.keys():
            raise InputError(f"Every setting of {min(lost)} has a seed that diverged. Search over smaller step sizes.")
        path = writable(self.results / "selected") / f"{slug(self.experiment or 'sweep')}.yaml"
        OmegaConf.save(OmegaConf.create(selected), path)
        print(f"Selected, in {path}:\n{OmegaConf.to_yaml(selected)}")


def _ends(traceback: str) -> str:
    lines = traceback.strip().splitlines()
    return f"{lines[0].removesuffix('Traceback (most recent call last):')}{lines[-1]}"
