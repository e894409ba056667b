"""The tables and plots that end every run."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from regrow import files
from regrow.figures import style
from regrow.figures.curves import curves
from regrow.figures.sensitivity import sensitivity, trade_off
from regrow.results import Comparison, Sweep
from regrow.results.folders import slug, writable

_MOST_CURVES = 12


def summarise(
    sweep: Sweep, folder: Path | str, formats: tuple[str, ...] = ("png",), **question: Any
) -> dict[str, Comparison]:
    """Prints each task's `Comparison`, and writes it into `folder` as CSV, as LaTeX and as plots."""
    comparisons = sweep.compare(**question)
    for task, comparison in comparisons.items():
        print(f"\n{comparison.text()}")
        stem = writable(Path(folder)) / slug(task)
        for suffix, text in ("csv", comparison.csv()), ("tex", comparison.latex()):
            files.write(Path(f"{stem}.{suffix}"), text)
        print(f"Table: {stem}.csv and .tex")
        if formats:
            print(f"Plot: {style.save(_against_steps(comparison), stem, formats)}")
        if formats and comparison.x:
            figure = (trade_off if comparison.x_is_metric else sensitivity)(comparison)
            print(f"Plot: {style.save(figure, Path(f'{stem}-{slug(comparison.x)}'), formats)}")
    return comparisons


def _against_steps(comparison: Comparison) -> Figure:
    score, rows, title = comparison.score, comparison.rows, comparison.task
    means = np.array([row.estimate.mean for row in rows]) * (-1 if score.direction == "max" else 1)
    shown = set(np.argsort(np.where(np.isfinite(means), means, np.inf), kind="stable")[:_MOST_CURVES].tolist())
    if len(shown) < len(rows):
        end = "highest" if score.direction == "max" else "lowest"
        title += f": the {len(shown)} of {len(rows)} settings with the {end} {score.metric}"
    if troubled := sum(bool(row.diverged or row.missing) for place, row in enumerate(rows) if place not in shown):
        title += f" ({troubled} others have diverged or missing seeds)"
    metrics = score.plot if score.metric in score.plot else (score.metric, *score.plot)
    return curves({rows[place].label: rows[place].arm for place in sorted(shown)}, metrics, title)
