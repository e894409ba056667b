"""A score against a setting, or against a size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrow.errors import InputError
from regrow.figures import style
from regrow.results.comparison import Comparison, Row
from regrow.results.statistics import Estimate

_SIZES = "pruner.share", "pruner.widths", "pruner.budget", "pruner.epsilon", "pruner.angle", "schedule.sparsity"


def sensitivity(comparison: Comparison) -> Figure:
    """A curve over `comparison.x` for each choice of the other settings, and with a baseline, their differences.

    A method that lacks the setting, as an unpruned one lacks a sparsity, is a level line.
    """
    if (x := comparison.x) is None:
        raise InputError("A sensitivity curve needs a setting, as in x=task.lr.")
    values = list(dict.fromkeys(row.arm.settings[x] for row in comparison.rows if x in row.arm.settings))
    numeric = all(type(value) in (int, float) for value in values)
    places = {value: value if numeric else place for place, value in enumerate(values)}
    lines = _lines(comparison, x)
    figure, axes = style.panels(1 + (comparison.baseline is not None), f"{comparison.task}: {comparison.score}")
    for (label, rows), look in zip(lines.items(), style.lines(lines).values(), strict=True):
        troubled = [str(row.arm.settings.get(x, "any")) for row in rows if row.diverged or row.missing]
        label += f" (seeds diverged or missing at {', '.join(troubled)})" * bool(troubled)
        positions = [places[row.arm.settings[x]] for row in rows if x in row.arm.settings]
        _draw(axes[0], positions, [row.estimate for row in rows], label, look)
        if gaps := [row.difference for row in rows if row.difference]:
            _draw(axes[1], positions, gaps, label, look)
    for panel, quantity in zip(axes, (comparison.score.metric, "difference from the baseline"), strict=False):
        if numeric and min(values) > 0 and max(values) >= 20 * min(values):
            panel.set_xscale("log")
        if len(values) <= 8 or not numeric:
            panel.set_xticks(list(places.values()), map(str, values), parse_math=False)
            panel.minorticks_off()
        panel.set_xlabel(x, parse_math=False)
        panel.set_ylabel(style.AXIS_LABELS.get(quantity, quantity), parse_math=False)
    style.legend(figure)
    return figure


def trade_off(comparison: Comparison) -> Figure:
    """A curve over the metric `comparison.x`, through the jobs that differ only in the size that they ask for."""
    x, lines = comparison.x or "", dict[str, list[Row]]()
    keys = [key for key in comparison.varying if key not in _SIZES]
    for row in comparison.rows:
        lines.setdefault(row.arm.label(keys) or comparison.task, []).append(row)
    figure, (panel,) = style.panels(1, f"{comparison.task}: {comparison.score}")
    for (label, rows), look in zip(lines.items(), style.lines(lines).values(), strict=True):
        label += " (seeds diverged or missing)" * any(row.diverged or row.missing for row in rows)
        _draw(panel, [row.arm.between(x, 1).mean() for row in rows], [row.estimate for row in rows], label, look)
    means = [mean for row in comparison.rows if np.isfinite(mean := row.estimate.mean)]
    if means and min(means) > 0 and max(means) >= 20 * min(means):
        panel.set_yscale("log")
    if x.endswith("parameters"):
        panel.xaxis.set_major_formatter(style.COUNTS)
    panel.set_xlabel(style.AXIS_LABELS.get(x, x), parse_math=False)
    panel.set_ylabel(style.AXIS_LABELS.get(comparison.score.metric, comparison.score.metric), parse_math=False)
    style.legend(figure)
    return figure


def _lines(comparison: Comparison, x: str) -> dict[str, list[Row]]:
    """A group's own keys, such as `pruner.decay` under `x=pruner`, come with its options and part no lines."""
    others = [key for key in comparison.varying if key != x]
    for keys in [key for key in others if not key.startswith(f"{x}.")], others:
        lines: dict[str, list[Row]] = {}
        for row in comparison.rows:
            label = (row.arm.label(keys) or comparison.task) if x in row.arm.settings else row.label
            lines.setdefault(label, []).append(row)
        if all(len({row.arm.settings.get(x) for row in rows}) == len(rows) for rows in lines.values()):
            break
    return lines


def _draw(panel: Axes, positions: list[float], bands: Sequence[Estimate], label: str, look: Mapping[str, Any]) -> None:
    means, margins = np.array(bands, dtype=float).T
    means[np.isinf(means)] = np.nan
    if positions:
        panel.errorbar(positions, means, margins, label=label, marker="o", markersize=4, capsize=3, **look)
    elif np.isfinite(means[0]):
        panel.axhline(means[0], label=label, linewidth=1, **look)
        if np.isfinite(margins[0]):
            panel.axhspan(means[0] - margins[0], means[0] + margins[0], color=look["color"], alpha=0.1, linewidth=0)
