"""The table and plot that end every run."""

from pathlib import Path

from regrow.figures import style
from regrow.figures.curves import curves
from regrow.results import Sweep
from regrow.results.folders import slug
from regrow.results.text import render

_MOST_CURVES = 12


def summarise(sweep: Sweep, folder: Path, formats: tuple[str, ...] = ("png",)) -> None:
    """Prints a table for each task, and draws its curves into `folder`."""
    for task, part in sweep.by_task().items():
        print(f"\n{render(task, part)}")
        shown = set(part.table().sort_values("mean").method[:_MOST_CURVES])
        arms = {label: arm for label, arm in part.arms.items() if label in shown}
        title = task if len(arms) == len(part.arms) else f"{task}: the best {len(arms)} of {len(part.arms)} settings"
        if troubled := sum(bool(arm.diverged or arm.missing) for label, arm in part.arms.items() if label not in shown):
            title += f" ({troubled} others have diverged or missing seeds)"
        figure = curves(arms, next(iter(arms.values())).config["score"]["plot"], title)
        print(f"Plot: {style.save(figure, folder / slug(task), formats)}")
