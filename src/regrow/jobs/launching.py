"""Hands jobs to a launcher, and hears of each failure, wherever the job runs."""

import os
import shutil
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, read_write

from regrow import files, machine
from regrow.errors import InputError, one_line_warnings
from regrow.jobs.devices import sharing_gpus
from regrow.jobs.experiments import job_name
from regrow.jobs.invocation import Invocation
from regrow.jobs.signals import under_submitit
from regrow.results.folders import writable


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
    """Runs in the job's process. It returns a failure, and at once leaves it in `scratch` too."""

    function: Callable[[DictConfig, Invocation], Path]
    invocation: Invocation
    scratch: Path
    kind: str
    visible_gpus: str | None
    """CUDA_VISIBLE_DEVICES, as the command has it."""

    def __call__(self, composed: DictConfig) -> Path | Failure:
        try:
            with one_line_warnings(), self._surroundings():
                return self.function(composed, self.invocation)
        except Exception as error:
            hydra, cause = HydraConfig.get(), str(error) if isinstance(error, InputError) else traceback.format_exc()
            failure = Failure(int(hydra.job.num), f"{job_name(hydra.overrides.task)}: {cause}")
            with suppress(InputError):  # The failure may be a full disk.
                files.write(writable(self.scratch) / f"{failure.number}.txt", failure.text)
            return failure

    def _surroundings(self) -> ExitStack:
        stack = ExitStack()
        if self.kind in ("LocalLauncher", "SlurmLauncher"):
            stack.enter_context(under_submitit())
        if self.kind in ("LocalLauncher", "JoblibLauncher"):
            stack.enter_context(sharing_gpus(self.scratch))
        if self.kind == "LocalLauncher" and not HydraConfig.get().launcher.gpus_per_node:  # It has hidden them all.
            del os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ.update({} if self.visible_gpus is None else {"CUDA_VISIBLE_DEVICES": self.visible_gpus})
        return stack


def launch(
    context: Any, function: Any, config: DictConfig, invocation: Invocation, jobs: Sequence[list[str]], scratch: Path
) -> list[Path | Failure]:
    """Each job's folder or failure. The files in `scratch` only bring the news early from other machines."""
    kind, at_once = _kind(config.hydra.launcher), capacity(config.hydra.launcher, len(jobs))[0]
    reporting = _Reporting(function, invocation, scratch, kind, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if kind == "JoblibLauncher":  # It would cap numba at the cores over n_jobs, whatever a job's `threads`.
        os.environ.setdefault("NUMBA_NUM_THREADS", str(machine.cores()))
        with read_write(config.hydra):
            config.hydra.launcher.n_jobs = _workers(config.hydra.launcher)
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=reporting, config=config)
    outcomes, ended, shown = [], Event(), set[int]()

    def show(failure: Failure) -> None:
        if failure.number not in shown:
            shown.add(failure.number)
            print(f"\nFailed: {failure.text}", file=sys.stderr, flush=True)

    def watch() -> None:
        while not ended.wait(1):
            for path in sorted(scratch.glob("*.txt")):
                show(Failure(int(path.stem), path.read_text(encoding="utf-8")))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            for first in range(0, len(jobs), at_once):
                returns = launcher.launch(jobs[first : first + at_once], initial_job_idx=first)
                outcomes += [returned.return_value for returned in returns]
        except Exception as error:
            if not type(error).__module__.startswith(("submitit", "joblib")):
                raise
            raise InputError(
                f"The launcher has lost a job, perhaps for lack of memory. It says:\n{str(error).strip()}\n"
                "What the jobs have stored is kept, and the same command runs only the rest."
            ) from error
        finally:
            ended.set()
    shutil.rmtree(scratch, ignore_errors=True)
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            show(outcome)
    return outcomes


def capacity(launcher: DictConfig, jobs: int) -> tuple[int, int | None]:
    """Jobs to hand over at a time, and threads for each, so that local launchers share the cores."""
    cores, kind = machine.cores(), _kind(launcher)
    if kind == "JoblibLauncher":
        return jobs, max(1, cores // min(jobs, _workers(launcher)))
    if kind == "LocalLauncher":  # Submitit's starts all that it is given.
        return min(jobs, cores), cores // min(jobs, cores)
    if kind == "SlurmLauncher":
        return jobs, launcher.cpus_per_task or 1
    if kind == "RayLauncher":
        return jobs, max(1, int(launcher.ray.remote.get("num_cpus", 1)))
    return jobs, None


def _kind(launcher: DictConfig) -> str:
    return launcher._target_.rpartition(".")[2]


def _workers(launcher: DictConfig) -> int:
    """joblib counts a negative `n_jobs` back from the cores, but knows nothing of a SLURM allocation."""
    return launcher.n_jobs if launcher.n_jobs >= 0 else max(1, machine.cores() + 1 + launcher.n_jobs)
