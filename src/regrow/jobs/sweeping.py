"""Plans a sweep's jobs, checks them all before any starts, and sums up."""

import json
import secrets
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, read_write

from regrow import files
from regrow.errors import InputError, SettingWarning
from regrow.jobs.building import check_keys
from regrow.jobs.config import question_of
from regrow.jobs.experiments import Planned, expand, on_edges, quoted
from regrow.jobs.invocation import Invocation, Prepared
from regrow.jobs.launching import Failure, capacity, launch
from regrow.jobs.usage import idle_overrides
from regrow.results.folders import slug, writable
from regrow.results.score import usual_direction

if TYPE_CHECKING:
    from regrow.results import Sweep


def sweep(context: Any, function: Any, config: DictConfig, arguments: list[str], **settings: Any) -> None:
    try:
        _Sweep(context, function, config, arguments, **settings).run()
    except InputError as error:
        sys.exit(f"Error: {error}")  # Hydra would print a traceback for anything else.


def _stand_in_for_job(config: DictConfig, output: Path, number: int = 0) -> None:
    """Fills in what `${hydra:...}` finds only in a running job."""
    with read_write(config.hydra):
        config.hydra.runtime.output_dir, config.hydra.job.id, config.hydra.job.num = str(output), str(number), number
    HydraConfig.instance().set_config(config)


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
        self.experiment = slug(config.hydra.runtime.choices.get("experiment") or "sweep")
        self.name = f"{self.experiment}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        _stand_in_for_job(config, Path(config.hydra.runtime.cwd, "results"))
        self.invocation = replace(Invocation.of(config.hydra), sweep=self.name)
        self.results = self.invocation.results(config)
        self.folder = self.invocation.chosen or self.results / "sweeps" / self.name
        self.manifest = Path(manifest) if manifest else self.folder / "jobs.json"
        arguments = [*(f"{key}={value}" for key, value in (params or {}).items()), *arguments]
        parser = OverridesParser.create(config_loader=context.config_loader)
        self.jobs = expand(arms or {}, arguments, self.results / "selected" if use_own_searches else None, parser)

    def run(self) -> None:
        overrides = [[*job.overrides, f"hydra.sweep.dir={quoted(self.folder)}"] for job in self.jobs]
        prepared = [self._prepare(own, number) for number, own in enumerate(overrides)]
        for note in sorted(set.intersection(*(idle_overrides(*job) for job in prepared))):
            warnings.warn(note, SettingWarning, stacklevel=1)
        if threads := capacity(self.config.hydra.launcher, len(overrides))[1]:
            for own, job in zip(overrides, prepared, strict=True):
                own += [f"threads={threads}"] * (job.config["threads"] is None)
        with read_write(self.config.hydra):
            self.config.hydra.sweep.dir = str(
                writable(self.folder, "hydra.sweep.dir" if self.invocation.chosen else "results_dir")
            )
        scratch = self.folder / f".{self.name}"
        outcomes = launch(self.context, self.function, self.config, self.invocation, overrides, scratch)
        by_score: dict[str, list[tuple[Planned, Path]]] = {}
        for planned, outcome, job in zip(self.jobs, outcomes, prepared, strict=True):
            if not isinstance(outcome, Failure):
                by_score.setdefault(json.dumps(question_of(job.config), sort_keys=True), []).append((planned, outcome))
        failures = [outcome.line for outcome in outcomes if isinstance(outcome, Failure)]
        self._report(by_score, complete=not failures)
        if failures:
            listing = "".join(f"\n  {line}" for line in failures)
            count = f"{len(failures)} of {len(self.jobs)}"
            raise InputError(f"{count} jobs failed. The same command runs only those.{listing}")

    def _prepare(self, overrides: list[str], number: int) -> Prepared:
        """As the job will, so that a key that is mistyped or of no use is refused before any job starts."""
        composed = self.context.config_loader.load_sweep_config(self.config, overrides)
        _stand_in_for_job(composed, self.folder / str(number), number)
        prepared = self.invocation.prepare(composed, composed.hydra)
        check_keys(prepared.config)
        score = prepared.config["score"]
        if self.select and score["metric"] and not (score.get("direction") or usual_direction(score["metric"])):
            raise InputError(f"A search needs to know what is better. Set score.direction for {score['metric']}.")
        return prepared

    def _report(self, by_score: Mapping[str, list[tuple[Planned, Path]]], complete: bool) -> None:
        """Each question gets its own table. It is this command's, whatever a finished job was first run with."""
        from regrow.figures.summary import summarise

        manifest, selected = dict[str, list[str]](), dict[str, str]()
        for place, (score, finished) in enumerate(by_score.items()):
            named, question = self._named(finished), json.loads(score)
            summarise(named, self.folder / f"score-{place}" if len(by_score) > 1 else self.folder, **question)
            manifest |= {label: [result.folder.name for result in arm.results] for label, arm in named.arms.items()}
            if self.select:
                best = (label for label, is_best in named.table(**question)[["method", "best"]].values if is_best)
                selected |= {(arm := named.arms[label].contest): label.removeprefix(arm).strip() for label in best}
        if complete:
            files.write(self.manifest, json.dumps(manifest, indent=2) + "\n")
            if self.select:
                self._store(selected)

    def _named(self, finished: list[tuple[Planned, Path]]) -> "Sweep":
        from regrow.results import Result, Sweep
        from regrow.results.arm import Arm

        if not self.jobs[0].arm:
            return Sweep.of(map(Result, dict.fromkeys(folder for _, folder in finished)))
        pooled: dict[str, Arm] = {}
        for job, folder in finished:
            swept = (text for text in job.swept if not text.startswith(("seed=", "runs=", "score.")))
            arm = pooled.setdefault(" ".join([job.arm, *swept]), Arm([], job.arm if self.select else ""))
            arm.results.append(Result(folder))
        return Sweep(pooled)

    def _store(self, selected: dict[str, str]) -> None:
        if lost := {job.arm for job in self.jobs} - selected.keys():
            raise InputError(f"Every setting of {min(lost)} has a seed that diverged. Search over smaller step sizes.")
        path = writable(self.results / "selected") / f"{self.experiment}.yaml"
        files.write(path, OmegaConf.to_yaml(selected))
        print(f"Selected, in {path}:\n{OmegaConf.to_yaml(selected)}")
        if edges := on_edges(self.jobs, selected):
            print(f"On the edge of the grid, so a wider one may find better: {'; '.join(edges)}.")
