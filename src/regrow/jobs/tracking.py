"""wandb, through Lightning's logger, with our defaults for privacy."""

import inspect
import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from regrow.errors import InputError, flag
from regrow.jobs.privacy import public
from regrow.jobs.uploading import unsent_marker
from regrow.jobs.wandb_failures import Failure, logged_failures, request_errors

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
_BOUNDED = {"init_timeout": 30, "finish_timeout": 120, "finish_timeout_raises": True}
_OUTAGE_SECONDS = 600
_outage: dict[str, Any] = {}
"""The last one that this process met. Until it expires runs start offline, or each job of a sweep would wait anew."""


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
        defaults = _PRIVATE | {"silent": offline} | ({} if offline else _BOUNDED)
        settings = {key: own.get(key, value) for key, value in defaults.items()}
        ours = {"project": own.get("project", "regrow"), "resume": None if offline else own.get("resume", "allow")}
        super().__init__(**ours | given | {"mode": mode, "settings": settings | given.get("settings", {})})
        if "anonymous" not in given:  # WandbLogger always passes it, and wandb warns of that.
            self._wandb_init.pop("anonymous", None)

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
def wandb_run(logger: WandbLogger, under_way: bool = False) -> Iterator[None]:
    """A run that is left open would take in the next job's rows.

    A failed request ends the job only if the server refuses it before the job is `under_way`.
    """
    folder = Path(logger.save_dir or ".").absolute()
    unsent = unsent_marker(folder / "wandb", str(logger.version))
    # An offline run cannot be continued. The new one has the same id, and is given the history again.
    for earlier in folder.glob(f"wandb/offline-run-*-{logger.version}"):
        shutil.rmtree(earlier)
    if cause := _start(logger, unsent, under_way):
        logger._wandb_init |= {"mode": "offline", "resume": None}
        if isinstance(logger, Wandb):
            logger._wandb_init["settings"]["silent"] = True  # It would advise `wandb sync`.
        _warn(f"{cause} The job goes on offline.", folder)
    run, status = logger.experiment, 1
    if cause:
        _mark(unsent)
    try:
        yield
        status = 0
    except request_errors() as error:  # Of a request that the user's code has made.
        raise InputError(f"{Failure(str(error))} The same command carries on from the last checkpoint.") from error
    finally:
        if run.offline or run.disabled:
            run.finish(exit_code=status)
        elif failure := _finish(run, status, unsent):
            _warn(f"{failure} The server lacks part of this run, but nothing is lost.", folder)


def _start(logger: WandbLogger, unsent: Path, under_way: bool) -> str | None:
    """Starts the run, or gives the reason why it must be offline."""
    import wandb

    online = logger._wandb_init.get("mode") not in ("offline", "dryrun", "disabled")
    if online and unsent.exists():
        return "wandb's server lacks this run's earlier rows."
    if online and _outage and time.monotonic() < _outage["until"]:
        return _outage["cause"]
    errors: tuple[type[Exception], ...] = (*request_errors(), TimeoutError)
    try:
        _ = logger.experiment
    except errors as error:
        failure = Failure("timed out" if isinstance(error, TimeoutError) else str(error))
        if not online:
            raise InputError(str(failure)) from error
        wandb.teardown()  # It still holds the run's id.
        if not (failure.outage or under_way):
            raise InputError(f"{failure} Or use logger.online=false, and upload later with regrow-sync.") from error
        _remember(failure)
        return str(failure)
    return None


def _finish(run: Any, status: int, unsent: Path) -> Failure | None:
    """The marker comes first, since a scheduler may kill the job while it waits."""
    log, raised = Path(run.settings.log_internal), None
    _mark(unsent)
    try:
        run.finish(exit_code=status)
    except Exception as error:  # Whatever it is, the job has yet to store or report its results.
        raised = Failure(str(error))
    if failure := logged_failures(log).get("", raised):
        _remember(failure)
    else:
        unsent.unlink(missing_ok=True)
    return failure


def _mark(unsent: Path) -> None:
    with suppress(OSError):  # It is not worth a job.
        unsent.touch()


def _remember(failure: Failure) -> None:
    if failure.outage:
        _outage.update(cause=str(failure), until=time.monotonic() + _OUTAGE_SECONDS)


def _warn(text: str, folder: Path) -> None:
    results = folder.parent if (folder / "provenance.json").exists() else folder
    print(f"Warning: {text} To upload it later: regrow-sync results_dir={shlex.quote(str(results))}", file=sys.stderr)
