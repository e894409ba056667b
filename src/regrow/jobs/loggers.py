"""Lightning's loggers, set up for one job or one seed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from regrow.errors import InputError, checked
from regrow.jobs.building import build, locate
from regrow.jobs.config import Config
from regrow.jobs.privacy import public
from regrow.jobs.tracking import wandb_run, wandb_settings
from regrow.jobs.usage import loggers_in
from regrow.results.settings import PATHS, without


class Run(NamedTuple):
    """What loggers call a job, or one `seed` of it. `name` holds no path."""

    folder: Path
    identifier: str
    name: str
    group: str | None
    seed: int | None = None

    def named(self, name: str | None = None) -> str:
        """The folder's digest tells any two jobs apart, even where their overrides are alike."""
        seed = "" if self.seed is None else f" seed {self.seed}"
        return f"{name or self.name} [{self.folder.name.rpartition('-')[2]}]{seed}"


def make_loggers(config: Config, run: Run) -> list[Logger]:
    """None of them writes anything before it is used."""
    loggers = []
    for key, node in loggers_in(config["logger"]).items():
        given, kind = {name: value for name, value in node.items() if value is not None}, locate(key, node)
        if isinstance(kind, type) and issubclass(kind, WandbLogger):
            ours = _for_wandb(run, given.pop("name", None)) | {"config": _shared(config)}
        elif isinstance(kind, type) and issubclass(kind, CSVLogger | TensorBoardLogger):
            ours = _for_files(run, kind, elsewhere="save_dir" in given)
        else:
            ours = {}
        logger = build(key, given, **{name: value for name, value in ours.items() if name not in given})
        loggers.append(checked("logger", logger, Logger, "wandb, csv or tensorboard"))
    return loggers


@contextmanager
def logging_to(config: Config, run: Run) -> Iterator[list[Logger]]:
    with ExitStack() as stack:
        loggers, later_seed = make_loggers(config, run), run.seed not in (None, config["seed"])
        for logger in loggers:
            opened = wandb_run(logger, under_way=later_seed) if isinstance(logger, WandbLogger) else _finalized(logger)
            stack.enter_context(opened)
            logger.log_hyperparams(_shared(config))
        yield loggers


def starting_afresh(loggers: Sequence[Logger]) -> list[Logger]:
    """Those that must be given a resumed job's earlier rows again. Only an online wandb run carries on."""
    return [logger for logger in loggers if not (isinstance(logger, WandbLogger) and logger.experiment.resumed)]


def _shared(config: Config) -> Config:
    return public(without(config, (*PATHS, "logger")))


def _for_wandb(run: Run, name: str | None) -> dict[str, Any]:
    own = wandb_settings()
    if "run_id" in own and (run.group or run.seed is not None):
        raise InputError("WANDB_RUN_ID would merge this command's runs into one. Unset it.")
    return {
        "name": run.named(name or own.get("run_name")),
        "id": own.get("run_id") or run.identifier + ("" if run.seed is None else f"s{run.seed}"),
        "save_dir": os.environ.get("WANDB_DIR") or str(run.folder),
        "group": own.get("run_group") or run.group,
    }


def _for_files(run: Run, kind: type, elsewhere: bool) -> dict[str, Any]:
    """In a folder that the user has chosen, each job gets its own."""
    name, version = "csv" if issubclass(kind, CSVLogger) else "tensorboard", f"seed_{run.seed}" * (run.seed is not None)
    places = {"save_dir": str(run.folder), "name": run.folder.name if elsewhere else name, "version": version}
    if name == "csv":
        return places
    if not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise InputError("logger=tensorboard needs the extra of that name: pip install tensorboard")
    return places | {"purge_step": 0}  # Hides an earlier attempt's rows, which are sent again.


@contextmanager
def _finalized(logger: Logger) -> Iterator[None]:
    status = "failed"
    try:
        yield
        status = "success"
    finally:
        logger.finalize(status)
