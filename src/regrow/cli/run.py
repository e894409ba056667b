"""The `regrow` command."""

import math
import sys
import warnings
from pathlib import Path
from typing import cast

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from regrow.cli import plugins
from regrow.cli.arguments import command
from regrow.errors import InputError, SettingWarning, Stopped
from regrow.jobs import stored
from regrow.jobs.building import check_keys, importing
from regrow.jobs.config import question_of
from regrow.jobs.experiments import with_labels
from regrow.jobs.invocation import Invocation, Prepared
from regrow.jobs.sources import forget_sources
from regrow.jobs.usage import idle_overrides
from regrow.results.folders import writable
from regrow.results.score import usual_direction


def main() -> None:
    with command():
        launch(sys.argv[1:])


def launch(arguments: list[str]) -> None:
    """Runs as the command would. A failure raises SystemExit."""
    named = any(text.startswith(("pruner=", "experiment=", "--config", "-cn", "-cp")) for text in arguments)
    merger = ["pruner=least_squares"] if "method=merge" in arguments and not named else []
    sys.argv[1:] = with_labels([*merger, *arguments])  # In Hydra, a group cannot choose for one that comes later.
    if folder := (options := get_args_parser().parse_args()).config_path:
        # Hydra would look for a relative folder beside this file. Of two options, the last counts.
        folder = folder if "://" in folder else str(Path(folder).expanduser().absolute())
        name = stored.register(
            Path(folder) / f"{(options.config_name or 'config').removesuffix('.yaml')}.yaml", options.overrides
        )
        sys.argv += ["--config-path", plugins.CONF, "--config-name", name] if name else ["--config-path", folder]
    forget_sources()
    plugins.register()
    hydra.main(config_path=plugins.CONF, config_name="config", version_base="1.3")(_job)()


def _job(composed: DictConfig, invocation: Invocation | None = None) -> Path | float:
    """Our sweeper passes its `invocation`, and gets the job's folder. Any other gets the job's score."""
    context = cast(DictConfig, HydraConfig.get())
    if invocation:
        return _run(invocation.prepare(composed, context), invocation)
    try:
        return _alone(composed, context)
    except InputError as error:
        sys.exit(f"Error: {error}")  # Hydra would print a traceback for anything else.


def _alone(composed: DictConfig, context: DictConfig) -> float:
    """Runs a job and prints its table. A job with a diverged seed has the worst score."""
    if context.sweeper.get("arms") or (context.sweeper.get("params") and context.mode == RunMode.RUN):
        raise InputError("An experiment is a sweep. Add -m.")
    invocation = Invocation.of(context)
    prepared = invocation.prepare(composed, context)
    question, sought = question_of(prepared.config), _direction_sought(context)
    _check_direction(question["metric"], question.get("direction") or usual_direction(question["metric"]), sought)
    for note in sorted(idle_overrides(*prepared)):
        warnings.warn(note, SettingWarning, stacklevel=1)
    check_keys(prepared.config)
    try:
        folder = _run(prepared, invocation)
    except InputError as error:
        if context.mode == RunMode.MULTIRUN:  # Only this trial's values are at fault, and the sweeper may go on.
            raise CompactHydraException(f"Error: {error}") from None
        raise
    from regrow.figures.summary import summarise
    from regrow.results import Result, Sweep

    print(f"\nResults: {folder}")
    output = Path(context.runtime.output_dir) if invocation.links else folder
    (comparison,) = summarise(Sweep.of([Result(folder)]), output, **question).values()
    _check_direction(comparison.score.metric, comparison.score.direction, sought)
    (row,) = comparison.rows
    return (-math.inf if sought == "max" else math.inf) if row.diverged else float(row.estimate.mean)


def _direction_sought(context: DictConfig) -> str | None:
    """By a sweeper such as Optuna's, which has "minimize" or "maximize"."""
    direction = context.sweeper.get("direction") if context.mode == RunMode.MULTIRUN else None
    return next((way for way in ("min", "max") if f"{way}imize" in str(direction)), None)


def _check_direction(metric: str | None, direction: str | None, sought: str | None) -> None:
    if direction and sought and direction != sought:
        raise InputError(
            f"The sweeper would {sought}imize {metric}. Set hydra.sweeper.direction={direction}imize, "
            f"or score.direction={sought} if that is meant."
        )


def _run(prepared: Prepared, invocation: Invocation) -> Path:
    writable(Path(prepared.config["results_dir"]))
    try:
        with importing():  # A launcher's worker has checked no keys.
            from regrow.jobs.job import Job

        folder = Job(*prepared).run(invocation.sweep).folder
    except Stopped:
        raise
    except SystemExit as error:  # It would end a whole sweep, and perhaps with the status of success.
        raise RuntimeError(f"The job called sys.exit({error.code!r}) before it had finished.") from error
    invocation.link(folder, Path(HydraConfig.get().runtime.output_dir))
    return folder


if __name__ == "__main__":
    main()
