"""The `regrow` command."""

import gc
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig

from hydra_plugins.regrow_sweeper import RegrowSweeper
from regrow.cli.arguments import command
from regrow.errors import InputError
from regrow.jobs.config import resolve
from regrow.jobs.sweeping import FAILURE, job_name
from regrow.results.folders import writable


def main() -> None:
    with command():
        launch(sys.argv[1:])


def launch(arguments: list[str]) -> None:
    """Runs as the command would. A failure raises SystemExit."""
    sys.argv[1:] = arguments
    Plugins.instance().register(RegrowSweeper)
    hydra.main(config_path="pkg://regrow.conf", config_name="config", version_base="1.3")(_job)()


def _job(composed: DictConfig) -> str | None:
    """Returns the job's folder. In a sweep it leaves any failure where the sweeper is watching."""
    context = HydraConfig.get()
    name = job_name(context.overrides.task)
    if context.mode == RunMode.MULTIRUN:
        try:
            return str(_run(composed, name))
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else traceback.format_exc()
            (Path(context.runtime.output_dir) / FAILURE).write_text(f"{name}: {cause}", encoding="utf-8")
            return None
    try:
        if context.sweeper.get("arms"):
            raise InputError("An experiment is a sweep. Add -m.")
        folder = _run(composed, name)
        from regrow.figures.summary import summarise
        from regrow.results import Result, Sweep

        print(f"\nResults: {folder}")
        summarise(Sweep.of([Result(folder)]), folder)
    except InputError as error:
        sys.exit(f"Error: {error}")  # Hydra would print a traceback for anything else.
    return str(folder)


def _run(composed: DictConfig, name: str) -> Path:
    config = resolve(composed)
    writable(Path(config["results_dir"]))
    gc.disable()  # Importing Lightning makes a million objects that never die.
    try:
        from regrow.jobs.job import Job
    finally:
        gc.enable()
    return Job(config, name).run().folder


if __name__ == "__main__":
    main()
