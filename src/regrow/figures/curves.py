"""Metrics against the stream step, as means over seeds with 95% bands."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from regrow.figures import style
from regrow.results.arm import Arm
from regrow.results.statistics import estimate
from regrow.results.tables import runs_of


def curves(arms: Mapping[str, Arm], metrics: Sequence[str], title: str, points: int = 200, log: bool = False) -> Figure:
    figure, axes = style.panels(len(metrics), title)
    for panel, metric in zip(axes, metrics, strict=True):
        draw(panel, arms, metric, points)
        if log and metric.endswith(("mse", "mae")):
            _logarithmic(panel)
    style.legend(figure)
    return figure


def draw(panel: Axes, arms: Mapping[str, Arm], metric: str, points: int = 200) -> None:
    """Each seed's rows are averaged down to `points`. A curve ends where one of its seeds diverges."""
    settled = []
    for (label, arm), line in zip(arms.items(), style.lines(arms).values(), strict=True):
        if metric not in arm.metrics or (table := arm.curves(metric)).empty:
            panel.plot([], [], label=annotated(label, arm), **line)
            continue
        bins = np.arange(len(table)) * min(points, len(table)) // len(table)
        steps, band = table.index.to_series().groupby(bins).mean(), estimate(table.groupby(bins).mean())
        panel.plot(steps, band.mean, label=annotated(label, arm), linewidth=1.5, marker="." * (len(steps) < 3), **line)
        panel.fill_between(steps, band.low, band.high, color=line["color"], alpha=0.15, linewidth=0)
        if not arm.diverged:
            settled += [np.nanmin(np.fmin(band.low, band.mean)), np.nanmax(np.fmax(band.high, band.mean))]
    if settled and (margin := 0.05 * np.ptp(settled)) > 0 and any(arm.diverged for arm in arms.values()):
        panel.set_ylim(min(settled) - margin, max(settled) + margin)
    panel.set(xlabel="step", xlim=(0, None))
    panel.set_ylabel(style.AXIS_LABELS.get(metric, metric.replace("_", " ")), parse_math=False)
    panel.xaxis.set_major_formatter(style.COUNTS)
    _sparsity_axis(panel, list(arms.values()))


def _logarithmic(panel: Axes) -> None:
    """The means set the range, since a band may reach 0."""
    means = np.concatenate([line.get_ydata() for line in panel.lines])
    panel.set_yscale("log")
    if len(means := means[np.isfinite(means) & (means > 0)]):
        margin = 1.1 * (means.max() / means.min()) ** 0.06
        panel.set_ylim(means.min() / margin, means.max() * margin)
        if means.max() < 100 * means.min():
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter("{x:g}" if means.max() < 2 * means.min() else "")


def annotated(label: str, arm: Arm) -> str:
    notes = [f"seeds {runs_of(seeds)} {name}" for name in ("diverged", "missing") if (seeds := getattr(arm, name))]
    return f"{label} ({'; '.join(notes)})" if notes else label


def _sparsity_axis(panel: Axes, arms: list[Arm]) -> None:
    """Only where all the pruned arms follow one schedule."""
    paths = [arm.curves("sparsity").max(axis=1) for arm in arms if "sparsity" in arm.metrics]
    paths = [path for path in paths if path.max() > 0]
    if paths and all(path.equals(paths[0]) for path in paths):
        rising = paths[0].drop_duplicates(keep="last")
        levels = [level for level in range(0, 100, 10) if level <= 100 * rising.max()]
        top = panel.secondary_xaxis("top")
        top.set_xticks(np.interp(levels, 100 * rising, rising.index), map(str, levels))
        top.set_xlabel("sparsity (%)")
