"""One job, from its config to its results folder."""

import secrets
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from filelock import AcquireReturnProxy, FileLock, Timeout

from regrow import files, machine
from regrow.errors import Damaged
from regrow.jobs import archives, identity, parts
from regrow.jobs.config import Config, is_custom
from regrow.jobs.experiments import job_name
from regrow.jobs.loggers import Run
from regrow.jobs.module_runner import ModuleRunner
from regrow.jobs.privacy import public_overrides
from regrow.jobs.runner import Rows
from regrow.jobs.task_runner import TaskRunner
from regrow.jobs.usage import loggers_in
from regrow.models.loading import verify_archive
from regrow.ops import use_kernels
from regrow.ops.regression import blas_threads
from regrow.results import settings
from regrow.results.folders import writable
from regrow.results.store import Result
from regrow.results.tables import runs_of

_DEFAULT_THREADS = min(torch.get_num_threads(), machine.cores())


class Job:
    """It is named by its `overrides`. `references` are the keys of its config that repeat others."""

    def __init__(self, config: Config, overrides: Sequence[str], references: Mapping[str, str]) -> None:
        self.config, self.name = config, job_name(overrides)
        self._public_name, self._references = job_name(public_overrides(overrides)), references
        torch.set_num_threads(config["threads"] or _DEFAULT_THREADS)
        bytes(2**25 - 2**16)  # Once it has freed such a block, glibc stops handing each step's memory back.
        with use_kernels(config["kernels"]):
            self._runner = (ModuleRunner if is_custom(config) else TaskRunner)(config, self.name)
        self._methods = identity.method_versions(config)
        name = identity.folder_name(config, self._methods, self._runner.fingerprint)
        self.result = Result(Path(config["results_dir"]) / name)

    def run(self, sweep: str | None = None) -> Result:
        if self._damage() or not self.result.finished:
            run = Run(self.result.folder, secrets.token_hex(6), self._public_name, sweep)
            device = self._runner.check(run)
            with self._locked(), use_kernels(self.config["kernels"]), blas_threads(torch.get_num_threads()):
                self._clear_damage()
                if not self.result.finished:
                    self._run(run, device)
                    return Result(self.result.folder)
        print(f"{self.name}: already finished, in {self.result.folder}", file=sys.stderr)
        if new := loggers_in(self.config["logger"]).keys() - loggers_in(self.result.config["logger"]).keys():
            print(f"It is not logged again, so {min(new)} gets nothing from it.", file=sys.stderr)
        return self.result

    def _damage(self) -> Damaged | None:
        self.result = Result(self.result.folder)  # What it has read may have changed.
        try:
            if self.result.finished or (self.result.folder / "provenance.json").exists():
                self.result.verify()
        except Damaged as damage:
            return damage
        return None

    def _clear_damage(self) -> None:
        """The job then runs again from its final checkpoints, which takes no steps."""
        if damage := self._damage():
            files.set_aside(damage)
            files.back_up(self.result.metrics_path)

    def _run(self, run: Run, device: torch.device) -> None:
        for partial in self.result.folder.glob(".*.partial"):  # Of a process that was killed as it wrote.
            partial.unlink()
        provenance = identity.provenance(device) | {"methods": self._methods, "data": self._runner.fingerprint}
        if (self.result.folder / "provenance.json").exists():
            run = run._replace(identifier=self.result.provenance["run_id"])
            provenance["built_on"] = self.result.provenance.get("built_on", [])
        else:
            provenance["built_on"] = self._inherit(provenance)
        provenance |= {"run_id": run.identifier, "references": settings.references(self.config, self._references)}
        self.result.describe(self.config, provenance)

        def store(rows: Rows) -> None:
            spent = zip(("seconds", "cpu_seconds"), rows.seconds.round(decimals=2).tolist(), strict=True)
            self.result.finish(rows.metrics, rows.tables, provenance | dict(spent))

        self._runner.run(parts.divide(self.result, self._runner.seeds, self._runner.together), run, store)

    def _inherit(self, provenance: Config) -> list[str]:
        """Copies in the checkpoints of other jobs that save work, and returns the names of those jobs."""
        seeds, used = self._runner.seeds, []
        taken = {seed for part in parts.stored_parts(self.result, seeds) for seed in part.seeds}
        for other in parts.relatives(self.result, self.config, provenance, self._runner.length_keys):
            before = set(taken)
            for theirs in parts.stored_parts(other, other.seeds):
                if taken.isdisjoint(theirs.seeds) and any(seed in seeds for seed in theirs.seeds):
                    taken.update(theirs.seeds if self._take_over(other, theirs) else ())
            if gained := sorted(seed for seed in taken - before if seed in seeds):
                print(f"{self.name}: seeds {runs_of(gained)} build on {other.folder}", file=sys.stderr)
                used.append(other.folder.name)
        return used

    def _take_over(self, other: Result, theirs: parts.Part) -> bool:
        """As copies, so that either job's folder can be deleted."""
        ours = parts.Part.of(theirs.seeds, self.result, self._runner.seeds)
        try:
            places = self._runner.inheritance(other, theirs, ours)
            for source in places:
                verify_archive(source, archives.ADVICE)
        except Damaged as damage:
            print(f"{self.name}: cannot build on {damage.path}, which is {damage.state}", file=sys.stderr)
            return False
        for source, destination in places.items():
            with files.replacing(destination) as partial:
                shutil.copyfile(source, partial)
        return bool(places)

    def _locked(self) -> AcquireReturnProxy:
        lock = FileLock(writable(self.result.folder) / ".lock")
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            print(f"{self.name}: waiting for the process that is running this job", file=sys.stderr)
        return lock.acquire()
