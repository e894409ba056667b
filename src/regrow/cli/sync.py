"""The `regrow-sync` command: uploads the wandb runs of a results folder. It needs `wandb login`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from regrow.cli.arguments import command, settings
from regrow.errors import InputError
from regrow.jobs.config import results_folder
from regrow.jobs.uploading import is_running, is_uploaded, stored_runs, upload
from regrow.jobs.wandb_failures import requesting

_KEYS = """keys:
  results_dir       where the jobs are, or one job's folder (default: results)
  entity, project   where the runs go (default: where they were logged to)"""


def main() -> None:
    with command():
        given = settings("regrow-sync", __doc__, _KEYS, verbatim=("entity", "project"))
        if unknown := given.keys() - {"results_dir", "entity", "project"}:
            raise InputError(f"There is no key {min(unknown)}. Give results_dir, entity or project.")
        results = results_folder(given.pop("results_dir", "results"))
        if not (runs := stored_runs(results)):
            cause = "has no offline wandb runs" if results.exists() else "does not exist"
            raise InputError(f"{results} {cause}. Set results_dir to the folder that holds the jobs.")
        waiting = [run for run in runs if not is_uploaded(run)]
        ready = [run for run in waiting if not is_running(run)]
        uploaded = _upload(ready, [f"--{key}={value}" for key, value in given.items()]) if ready else 0
        print(f"Runs: {uploaded} uploaded, {len(runs) - len(waiting)} uploaded earlier", end=", ")
        print(f"{len(waiting) - len(ready)} left until their jobs end.")
        if missing := len(ready) - uploaded:
            raise InputError(f"{missing} of {len(runs)} runs were not uploaded. The same command tries only those.")


def _upload(runs: Sequence[Path], options: Sequence[str]) -> int:
    uploaded = 0
    with requesting():
        import wandb

        if not wandb.login(verify=True, force=True):
            raise InputError("wandb has no login. Run `wandb login`.")
        for run, failure in tqdm(upload(runs, options), "Uploading", len(runs), unit=" runs"):
            if failure:
                tqdm.write(f"Failed: {run.parent}: {failure}", sys.stderr)
            else:
                uploaded += 1
    return uploaded


if __name__ == "__main__":
    main()
