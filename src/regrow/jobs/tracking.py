"""wandb, through Lightning's logger, with our defaults for privacy."""

import inspect
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from regrow.errors import InputError, flag
from regrow.jobs.privacy import public

_PRIVATE = {
    "host": "",
    "username": "",
    "program": "regrow",
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Wandb(WandbLogger):
    """Lightning's WandbLogger, offline and private unless it is told otherwise.

    Its arguments come first, then wandb's environment variables and settings files, then our defaults.
    """

    def __init__(self, online: bool | None = None, **arguments: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        known = {*inspect.signature(WandbLogger).parameters, *inspect.signature(wandb.init).parameters}
        if unknown := arguments.keys() - known:
            raise InputError(f"Neither WandbLogger nor wandb.init has an argument {min(unknown)}. Remove it.")
        own = wandb_settings()
        given = {key: value for key, value in arguments.items() if value is not None}
        given |= {key: str(given[key]) for key in ("project", "entity", "group") if key in given}
        if "offline" in given:  # WandbLogger would set WANDB_MODE, for all later jobs too.
            online = not flag("offline", given.pop("offline"))
        mode = own.get("mode", "offline") if online is None else "online" if flag("online", online) else "offline"
        offline = (mode := given.pop("mode", mode)) in ("offline", "dryrun")
        settings = {key: own.get(key, value) for key, value in (_PRIVATE | {"silent": offline}).items()}
        ours = {"project": own.get("project", "regrow"), "resume": None if offline else own.get("resume", "allow")}
        super().__init__(**ours | given | {"mode": mode, "settings": settings | given.get("settings", {})})

    def log_hyperparams(self, params: Any) -> None:
        super().log_hyperparams(public(params if isinstance(params, Mapping) else vars(params)))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics if step is None else {**metrics, "step": step}, step)


def wandb_settings() -> dict[str, Any]:
    """Those that the user has set, in wandb's files or in the environment."""
    import wandb

    settings = wandb.Settings(quiet=True)
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return {key: getattr(settings, key) for key in settings.model_fields_set}


@contextmanager
def wandb_run(logger: WandbLogger) -> Iterator[None]:
    """A run that is left open would take in the next job's rows."""
    import wandb

    # An offline run cannot be continued. The new one has the same id, and is given the history again.
    for earlier in Path(logger.save_dir or ".").glob(f"wandb/offline-run-*-{logger.version}"):
        shutil.rmtree(earlier)
    try:
        run, status = logger.experiment, 1
    except wandb.Error as error:
        raise InputError(f"wandb: {error} Run `wandb login`, or use logger.online=false.") from error
    try:
        yield
        status = 0
    finally:
        run.finish(exit_code=status)
