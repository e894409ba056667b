"""The `regrow-dashboard` command: saves a ready wandb workspace. It needs `wandb login`."""

from typing import Any

from regrow.cli.arguments import command, settings
from regrow.errors import InputError
from regrow.jobs.wandb_failures import requesting

_KEYS = """keys:
  entity    your wandb user or team
  project   the project that the runs are in (default: regrow)"""

SECTIONS = {
    "Weight pruning": ("rmse", "mae", "test_rmse", "sparsity"),
    "Generate and test": ("mse", "correlated_pct"),
    "Merging": ("validation_error_pct", "test_error_pct", "parameters", "loss"),
    "Plasticity": ("accuracy_pct", "dead_pct", "weight_size", "effective_rank"),
    "Health": ("diverged_seeds",),
}


def workspace(entity: str, project: str = "regrow") -> Any:
    """A panel for each metric, with its 95% interval, against the stream step."""
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports.v2 import LinePlot
    except ImportError as error:
        raise InputError('The dashboard needs its extra. In the checkout, run: pip install ".[dashboard]"') from error

    def panel(metric: str) -> Any:
        return LinePlot(title=metric, x="step", y=[metric, f"{metric}_low", f"{metric}_high"])

    sections = [
        workspaces.Section(name=name, panels=list(map(panel, own)), is_open=True) for name, own in SECTIONS.items()
    ]
    shown = workspaces.WorkspaceSettings(x_axis="step", max_runs=50)
    return workspaces.Workspace(entity=entity, project=project, name="regrow", sections=sections, settings=shown)


def main() -> None:
    with command():
        given = settings("regrow-dashboard", __doc__, _KEYS, verbatim=("entity", "project"))
        if "entity" not in given or given.keys() - {"entity", "project"}:
            raise InputError("Give entity=YOUR_USER_OR_TEAM, and project=NAME if it is not regrow.")
        with requesting():
            print(workspace(**given).save().url)
