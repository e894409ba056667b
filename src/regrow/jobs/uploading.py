"""Uploads stored wandb runs with `wandb sync`, and finds out which of them arrived.

On its own, that command succeeds whatever happens, uploads nothing if one file has a damaged header, and marks a run as
synced even if the server has refused its rows.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from regrow import files
from regrow.jobs.wandb_failures import Failure, logged_failures

_BATCH = 20


def unsent_marker(folder: Path, identifier: str) -> Path:
    """It exists while the server lacks part of a run that was meant to be online. `folder` is the `wandb` one."""
    return folder / f"{identifier}.unsent"


def stored_runs(results: Path) -> list[Path]:
    """The file of each offline run, and of each online one that was cut off, in a results folder or a job's."""
    runs: list[Path] = []
    for folder in [results / "wandb", *sorted(results.glob("*/wandb"))]:
        cut_off = [sorted(folder.glob(f"run-*/run-{marker.stem}.wandb")) for marker in folder.glob("*.unsent")]
        online = [attempt for attempts in cut_off for attempt in attempts[-1:]]
        # An offline run has the whole history, and so replaces any other with its id.
        runs += {run.name: run for run in [*online, *sorted(folder.glob("offline-run-*/*.wandb"))]}.values()
    return runs


def is_uploaded(run: Path) -> bool:
    return _synced(run).exists() and not _unconfirmed(run).exists()


def is_running(run: Path) -> bool:
    """Its job holds the lock. The rows so far would pass for the whole run."""
    if not (lock := run.parents[2] / ".lock").exists():
        return False
    try:
        with FileLock(lock, blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def upload(runs: Sequence[Path], options: Sequence[str]) -> Iterator[tuple[Path, Failure | None]]:
    """Each run with its failure, if any. It stops early if the server is out for a whole batch."""
    for first in range(0, len(runs), _BATCH):
        outcomes = _upload(runs[first : first + _BATCH], options)
        yield from outcomes.items()
        if all(failure and failure.outage for failure in outcomes.values()):
            return


def _upload(runs: Sequence[Path], options: Sequence[str]) -> dict[Path, Failure | None]:
    for run in runs:
        files.write(_unconfirmed(run), "")
        _synced(run).unlink(missing_ok=True)
    failures, outcomes = _sync(runs, options), dict[Path, Failure | None]()
    for run in runs:
        if run in failures:
            _synced(run).unlink(missing_ok=True)  # Or `wandb clean` would delete the run.
            outcomes[run] = failures[run]
        elif _synced(run).exists():
            unsent_marker(run.parents[1], run.stem.removeprefix("run-")).unlink(missing_ok=True)
            _unconfirmed(run).unlink(missing_ok=True)
            outcomes[run] = None
        else:  # One file that cannot be read stops the batch.
            outcomes |= _upload([run], options)
    return outcomes


def _sync(runs: Sequence[Path], options: Sequence[str]) -> dict[Path, Failure]:
    """Only wandb's log has every failure, with its cause. Of a single run, any other is known too."""
    import wandb

    settings = wandb.setup().settings
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, redirect_stderr(io.StringIO()) as printed:
        from wandb.cli.cli import sync

        settings.root_dir = scratch
        try:
            sync.main(["--include-online", "-n", str(_BATCH // 2), *options, *map(str, runs)], standalone_mode=False)
        except Exception as error:  # They are of many kinds, as when wandb's helper process has died.
            return dict.fromkeys(runs, Failure(str(error) or repr(error)))
        logs = [logged_failures(log) for log in Path(scratch).rglob("debug-sync*.log")]
    named = {Path(name).resolve(): failure for log in logs for name, failure in log.items()}
    failures = {run: named[run.resolve()] for run in runs if run.resolve() in named}
    if len(runs) == 1 and not _synced(runs[0]).exists():
        errors = [line.partition("ERROR")[2] for line in printed.getvalue().splitlines() if "ERROR" in line]
        failures.setdefault(runs[0], Failure(" ".join(errors) or "it gives no reason"))
    return failures


def _synced(run: Path) -> Path:
    return run.with_suffix(".wandb.synced")


def _unconfirmed(run: Path) -> Path:
    """It overrules wandb's marker, which may be left behind if this process is stopped."""
    return run.with_suffix(".wandb.unconfirmed")
