"""The table, analyses and claims of Brantley (2016)."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrow.figures import style
from regrow.figures.claims import Arms, Claim, Finding, at_least, at_most, each, late, lower
from regrow.figures.curves import annotated, draw
from regrow.figures.specification import Specification
from regrow.results.arm import Arm
from regrow.results.statistics import estimate

_PUBLISHED_ERRORS = {"sigmoid": 1.60, "sigmoid, dropout": 1.35, "relu, dropout": 1.25, "bcap": 1.17}


def _merges(arm: Arm, method: str, setting: str, column: str = "test_error_pct") -> pd.DataFrame:
    """A row for each value of the setting, and a column for each seed."""
    table = pd.concat(result.table("merges") for result in arm.results)
    rows = table[(table.method == method) & (table.setting == setting)]
    return rows.pivot(index="value", columns="seed", values=column)


def _band(panel: Axes, x: object, values: pd.DataFrame, method: str, label: str | None = None) -> None:
    band = estimate(values)
    colour = style.METHOD_COLOURS[method.removesuffix("_pairs").replace("weight_norm", "magnitude")]
    dashes = "--" if method.endswith("_pairs") else "-"
    panel.plot(x, band.mean, dashes, marker="o", markersize=3, color=colour, label=label)  # type: ignore[arg-type]
    panel.fill_between(x, band.low.clip(band.mean / 2), band.high, color=colour, alpha=0.12, linewidth=0)  # type: ignore[arg-type]


def _table(arms: Arms, title: str) -> Figure:
    figure, (panel,) = style.panels(1, title)
    widths = ("-".join(f"{arm.between(f'width_{n}', 1).mean():.0f}" for n in (1, 2)) for arm in arms.values())
    names = [f"{annotated(*item)} ({width})" for item, width in zip(arms.items(), widths, strict=True)]
    bands = [estimate(arm.between("test_error_pct", 1)) for arm in arms.values()]
    style.dot_plot(panel, names, bands, [style.METHOD_COLOURS.get(label, style.BLACK) for label in arms])
    panel.containers[0].set_label("ours")
    for place, label in enumerate(arms):
        if label in _PUBLISHED_ERRORS:
            panel.plot(_PUBLISHED_ERRORS[label], place, "x", color=style.GREY, label="published")
    panel.set_xlabel("test error (%)")
    style.legend(figure)
    return figure


def _threshold(arms: Arms, title: str) -> Figure:
    figure, axes = style.panels(3, title, columns=3)
    columns = {"mmse": "MMSE", "test_error_pct": "test error (%)", "width_1": "hidden units"}
    for panel, (column, label) in zip(axes, columns.items(), strict=True):
        values = _merges(arms["iris"], "bcap", "angle", column)
        _band(panel, values.index, values, "bcap")
        panel.set(xlabel="angle (degrees)", ylabel=label)
    return figure


def _size(arms: Arms, title: str) -> Figure:
    figure, axes = style.panels(len(arms), title)
    for panel, (name, arm) in zip(axes, arms.items(), strict=True):
        for method in "bcap", "bcap_pairs", "least_squares", "weight_norm":
            sizes = _merges(arm, method, "share", "parameters").mean(axis=1)
            _band(panel, sizes, _merges(arm, method, "share"), method, method.replace("_", " "))
        panel.set(title=annotated(name, arm), xlabel="parameters", ylabel="test error (%)", yscale="log")
        panel.xaxis.set_major_formatter(style.COUNTS)
        panel.set_yticks([1, 2, 5, 10, 20, 50, 90], ["1", "2", "5", "10", "20", "50", "90"])
        panel.minorticks_off()
    style.legend(figure)
    return figure


def _epoch(arms: Arms, title: str) -> Figure:
    figure, axes = style.panels(4, title)
    for row, activation in zip((axes[:2], axes[2:]), ("relu", "sigmoid"), strict=True):
        own = {label.partition(", ")[2]: arm for label, arm in arms.items() if label.startswith(activation)}
        for panel, metric in zip(row, ("test_error_pct", "width_1"), strict=True):
            draw(panel, own, metric)
            panel.set_title(activation)
    style.legend(figure)
    return figure


def _final(text: str, published: str, *order: str, metric: str = "test_error_pct") -> Claim:
    return late(text, published, metric, *order, start=1)


def _reaches(text: str, published: str, method: str, bound: float, metric: str = "test_error_pct") -> Claim:
    return Claim(text, published, lambda arms: at_most(arms[method].between(metric, 1), bound))


def _rise(arm: Arm, method: str, setting: str, value: float) -> pd.Series:
    """Of the test error, in points, from merging."""
    return _merges(arm, method, setting).loc[value] - arm.between("test_error_pct", 1)


def _harmless(name: str, points: float) -> Claim:
    def judge(arms: Arms) -> Finding:
        defaults = {"bcap": 0.001, "least_squares": 0.0001}
        rises = {method: _rise(arms[name], method, "budget", budget) for method, budget in defaults.items()}
        found = each({method: at_most(rise, points) for method, rise in rises.items()})
        return found._replace(value="; ".join(f"{method}: {estimate(rise)}" for method, rise in rises.items()))

    return Claim(f"Ours: on {name}, the default budget raises the test error (%) by under {points}", "", judge)


def _best_at_size(arms: Arms) -> Finding:
    methods = ("least_squares", "bcap", "bcap_pairs", "weight_norm")
    return lower({method: _merges(arms["mnist"], method, "share").loc[0.45] for method in methods}, "least_squares")


FIGURES = {
    "bcap_table": Specification(
        "BCAP: test errors on MNIST, with the final widths",
        _table,
        [
            _reaches("BCAP reaches 1.17% test error at 795-509", "1.17", "bcap", 1.17),
            _final("BCAP beats the same network unpruned", "1.17 against 1.25", "bcap", "relu, dropout"),
            _final("Dropout helps sigmoid units", "1.35 against 1.60", "sigmoid, dropout", "sigmoid"),
            _final("With dropout, ReLU beats sigmoid", "1.25 against 1.35", "relu, dropout", "sigmoid, dropout"),
            _reaches("Ours: least squares reaches 1.17% with half the parameters", "", "least_squares", 1.17),
        ],
    ),
    "bcap_threshold": Specification(
        "BCAP: error against the threshold, on Iris",
        _threshold,
        [
            Claim(
                "8.6 degrees add at most 2 points of error",
                "1",
                lambda a: at_most(_rise(a["iris"], "bcap", "angle", 8.6), 2),
            ),
            Claim("17 degrees add over 5 points", "10", lambda a: at_least(_rise(a["iris"], "bcap", "angle", 17), 5)),
            Claim(
                "At 36 degrees the error is near chance, over 60%",
                "67",
                lambda a: at_least(_merges(a["iris"], "bcap", "angle").loc[36], 60),
            ),
            _harmless("iris", 1),
        ],
    ),
    "bcap_size": Specification(
        "BCAP: error against size, before any retraining",
        _size,
        [
            Claim(
                "Thyroid: 4.7 degrees remove a unit or more",
                "96 of 100 stay",
                lambda a: at_most(_merges(a["thyroid"], "bcap", "angle", "width_1").loc[4.7], 99),
            ),
            Claim(
                "MNIST: 30 degrees leave under 700 units in layer 2",
                "610",
                lambda a: at_most(_merges(a["mnist"], "bcap", "angle", "width_2").loc[30], 700),
            ),
            Claim("Ours: at 360-360, least squares has the lowest error", "", _best_at_size),
            _harmless("mnist", 0.1),
            _harmless("thyroid", 0.2),
        ],
    ),
    "bcap_epoch": Specification(
        "BCAP: when to prune, on Thyroid",
        _epoch,
        [
            _final("Unpruned, ReLU beats sigmoid", "2.3 against 3.7", "relu, unpruned", "sigmoid, unpruned"),
            _reaches(
                "Pruned from the start, sigmoid collapses to under 2 units",
                "1",
                "sigmoid, from the start",
                2,
                "width_1",
            ),
            _final(
                "ReLU keeps more units than sigmoid",
                "1 against 13",
                "sigmoid, from the start",
                "relu, from the start",
                metric="width_1",
            ),
            Claim(
                "Ours: the default budget keeps sigmoid from collapsing",
                "",
                lambda a: at_least(a["sigmoid, default budget"].between("width_1", 1), 9),
            ),
        ],
    ),
}
