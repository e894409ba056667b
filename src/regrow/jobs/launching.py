"""Hands jobs to a launcher, and hears of each failure, wherever the job runs."""

import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from regrow.errors import InputError
from regrow.jobs.experiments import job_name
from regrow.jobs.invocation import Invocation
from regrow.results.folders import replacing, writable


class Failure(NamedTuple):
    number: int
    text: str

    @property
    def line(self) -> str:
        """Of a traceback, the job's name and the error."""
        first, *rest = self.text.strip().splitlines()
        return first.removesuffix("Traceback (most recent call last):") + "".join(rest[-1:])


@dataclass
class _Reporting:
    """Runs in the job's process. It returns a failure, and at once leaves it in `failures` too."""

    function: Callable[[DictConfig, Invocation], Path]
    invocation: Invocation
    failures: Path

    def __call__(self, composed: DictConfig) -> Path | Failure:
        try:
            return self.function(composed, self.invocation)
        except Exception as error:
            hydra, cause = HydraConfig.get(), str(error) if isinstance(error, InputError) else traceback.format_exc()
            failure = Failure(int(hydra.job.num), f"{job_name(hydra.overrides.task)}: {cause}")
            with replacing(writable(self.failures) / f"{failure.number}.txt") as path:
                path.write_text(failure.text, encoding="utf-8")
            return failure


def launch(
    context: Any, function: Any, config: DictConfig, invocation: Invocation, jobs: Sequence[list[str]], failures: Path
) -> list[Path | Failure]:
    """Each job's folder or failure. The files in `failures` only bring the news early from other machines."""
    reporting, at_once = _Reporting(function, invocation, failures), capacity(config.hydra.launcher, len(jobs))[0]
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=reporting, config=config)
    outcomes, ended, shown = [], Event(), set[int]()

    def show(failure: Failure) -> None:
        if failure.number not in shown:
            shown.add(failure.number)
            print(f"\nFailed: {failure.text}", file=sys.stderr, flush=True)

    def watch() -> None:
        while not ended.wait(1):
            for path in sorted(failures.glob("*.txt")):
                show(Failure(int(path.stem), path.read_text(encoding="utf-8")))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            for first in range(0, len(jobs), at_once):
                returns = launcher.launch(jobs[first : first + at_once], initial_job_idx=first)
                outcomes += [returned.return_value for returned in returns]
        finally:
            ended.set()
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            show(outcome)
    return outcomes


def capacity(launcher: DictConfig, jobs: int) -> tuple[int, int | None]:
    """Jobs to hand over at a time, and threads for each, so that local launchers share the cores."""
    import joblib

    cores, kind = joblib.cpu_count(), launcher._target_.rsplit(".", 1)[-1]
    if kind == "JoblibLauncher":
        return jobs, max(1, cores // min(jobs, joblib.effective_n_jobs(launcher.n_jobs)))
    if kind == "LocalLauncher":  # Submitit's starts all that it is given.
        return min(jobs, cores), cores // min(jobs, cores)
    if kind == "SlurmLauncher":
        return jobs, launcher.cpus_per_task or 1
    if kind == "RayLauncher":
        return jobs, max(1, int(launcher.ray.remote.get("num_cpus", 1)))
    return jobs, None
