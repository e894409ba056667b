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

from regrow.jobs.wandb_failures import Failure, logged_failures

_BATCH = 20


def unsent_marker(folder: Path, identifier: str) -> Path:
    """It exists while the server lacks part of a run that was meant to be online. `folder` is the `wandb` one."""
    return folder / f"{identifier}.unsent"


def stored_runs(results: Path) -> list[Path]:
    """The file of each offline run, and of each online one that was cut off, in a results folder or a job's."""
    runs = []
    for folder in [results / "wandb", *sorted(results.glob("*/wandb"))]:
        cut_off = [sorted(folder.glob(f"run-*/run-{marker.stem}.wandb")) for marker in folder.glob("*.unsent")]
        online = [attempt for attempts in cut_off for attempt in attempts[-1:]]
        # An offline run has the whole history, and so replaces any other with its id.
        runs += {run.name: run for run in [*online, *sorted(folder.glob("offline-run-*/*.wandb"))]}.values()
    return runs


def is_uploaded(run: Path) -> bool:
    return _synced_marker(run).exists()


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
    arrived = set()
    try:
        failures = _sync(runs, options)
        arrived = {run for run in runs if is_uploaded(run) and run not in failures}
    finally:
        for run in set(runs) - arrived:
            _synced_marker(run).unlink(missing_ok=True)
    outcomes: dict[Path, Failure | None] = {}
    for run in runs:
        if run in arrived:
            unsent_marker(run.parents[1], run.stem.removeprefix("run-")).unlink(missing_ok=True)
        if run in arrived or run in failures:
            outcomes[run] = failures.get(run)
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
        sync.main(["--include-online", "-n", str(_BATCH // 2), *options, *map(str, runs)], standalone_mode=False)
        logs = [logged_failures(log) for log in Path(scratch).rglob("debug-sync*.log")]
    named = {Path(name).resolve(): failure for log in logs for name, failure in log.items()}
    failures = {run: named[run.resolve()] for run in runs if run.resolve() in named}
    if len(runs) == 1 and not is_uploaded(runs[0]):
        errors = [line.partition("ERROR")[2] for line in printed.getvalue().splitlines() if "ERROR" in line]
        failures.setdefault(runs[0], Failure(" ".join(errors) or "cannot write beside the file to mark it as uploaded"))
    return failures


def _synced_marker(run: Path) -> Path:
    return run.with_suffix(".wandb.synced")
