"""The look that all plots share."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter

from regrow.files import replacing
from regrow.results.statistics import Estimate

# Paul Tol's muted and Okabe and Ito's palettes, both made for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GREY, BLACK, INDIGO, WINE, OLIVE = "#888888", "#000000", "#332288", "#882255", "#999933"

METHOD_COLOURS = {
    "none": BLACK,
    "random": GREY,
    "magnitude": ORANGE,
    "activation": GREEN,
    "gradient": BLUE,
    "dropout": RED,
    "ideal": PINK,
    "l2": SKY,
    "mixed": OLIVE,
    "signed": INDIGO,
    "refit": WINE,
    "screened": INDIGO,
    "contribution": GREEN,
    "adaptable": ORANGE,
    "bcap": RED,
    "least_squares": BLUE,
    "ours": INDIGO,
    "net_worth": INDIGO,
    "set": ORANGE,
    "continual_set": GREEN,
    "rigl": BLUE,
    "deep_r": RED,
    "fixed": GREY,
    "dense": BLACK,
    "sgd": BLACK,
    "decorrelated": INDIGO,
    "adam": GREY,
    "l2_init": ORANGE,
    "shrink_perturb": OLIVE,
    "clipping": PINK,
    "upgd": RED,
    "redo": BLUE,
    "swr": WINE,
}
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 4)))

COUNTS = FuncFormatter(lambda value, _: EngFormatter(sep="")(value))
AXIS_LABELS = {
    "width_1": "hidden units",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "mse": "mean squared error",
    "test_rmse": "test RMSE",
    "test_error_pct": "test error (%)",
    "validation_error_pct": "validation error (%)",
    "correlated_pct": "correlated mature features (%)",
    "accuracy_pct": "online accuracy (%)",
    "dead_pct": "dead units (%)",
}


def lines(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A method keeps its colour everywhere and its variants differ in dashes. A parameter's values get a ramp."""
    labels = list(labels)
    methods = [label.split(" ")[0].split("=")[-1].rstrip(",") for label in labels]
    known = all(method in METHOD_COLOURS for method in methods)
    if known and (len(labels) == 1 or len(set(methods)) > 1):
        dashes = {method: itertools.cycle(_DASHES) for method in methods}
        return {
            label: {"color": METHOD_COLOURS[method], "linestyle": next(dashes[method])}
            for label, method in zip(labels, methods, strict=True)
        }
    ramp = colormaps["viridis"]
    return {label: {"color": ramp(0.9 * place / max(1, len(labels) - 1))} for place, label in enumerate(labels)}


def panels(count: int, title: str, columns: int = 2) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(7.5 if columns == 1 else 5.2 * columns, 0.9 + 3.5 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for panel in axes:
        panel.grid(alpha=0.25, linewidth=0.6)
    return figure, axes


def dot_plot(panel: Axes, names: Sequence[str], bands: Sequence[Estimate], colours: Sequence[Any]) -> None:
    """A row for each name, from the top down, with its mean and 95% interval."""
    for place, (band, colour) in enumerate(zip(bands, colours, strict=True)):
        panel.errorbar(band.mean, place, xerr=band.margin, fmt="o", color=colour, capsize=3)
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.5, -0.5)


def legend(figure: Figure) -> None:
    entries = {
        label: handle for panel in figure.axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        fits = max(1, int(figure.get_figwidth() * 12 / (8 + max(map(len, entries)))))
        figure.set_figheight(figure.get_figheight() + 0.22 * ((len(entries) - 1) // fits))
        box = figure.legend(entries.values(), entries, loc="outside lower center", ncols=fits, frameon=False)
        for text in box.get_texts():
            text.set_parse_math(False)


def save(figure: Figure, stem: Path, formats: Sequence[str] = ("png", "pdf")) -> Path:
    """Writes a file in each format, and returns the first."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix in formats:
        with replacing(Path(f"{stem}.{suffix}")) as path:
            figure.savefig(path, format=suffix, dpi=100)
    return Path(f"{stem}.{formats[0]}")
