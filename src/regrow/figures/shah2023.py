"""The figures and claims of Shah (2023). Published values are read by eye from its plots."""

from collections.abc import Callable

from matplotlib.figure import Figure

from regrow.figures import style
from regrow.figures.claims import Arms, Claim, Finding, at_least, at_most, late, lower, over
from regrow.figures.curves import annotated
from regrow.figures.specification import Specification, against_steps
from regrow.results.statistics import estimate

_RUN_AT_65_PERCENT = 0.65 * 5540 / 5000
_LAST_HALF_MILLION = 0.975


def _rmse(text: str, start: float, stop: float, *order: str, published: str = "") -> Claim:
    return Claim(text, published, lambda arms: lower(over(arms, "rmse", start, stop), *order))


def _share(text: str, published: str, method: str, side: Callable[..., Finding], bound: float) -> Claim:
    return Claim(text, published, lambda arms: side(arms[method].between("correlated_pct", 0.8), bound))


def _closes_the_gap(arms: Arms) -> Finding:
    rmse = over(arms, "rmse", 0)
    gaps = {"gap at k=8": rmse["dropout, k=8"] - rmse["gradient"], "gap at k=1": rmse["dropout"] - rmse["gradient"]}
    return lower(gaps, *gaps, by=0.5)


def _against_pairs(arms: Arms, title: str) -> Figure:
    figure, axes = style.panels(2, title)
    tried = {arm.settings["estimator.pairs"]: label for label, arm in arms.items() if "estimator.pairs" in arm.settings}
    troubled = [annotated(label, arms[label]) for label in tried.values() if arms[label].diverged]
    for panel, metric in zip(axes, ("mse", "correlated_pct"), strict=True):
        scores, pairs = over(arms, metric, _LAST_HALF_MILLION), list(tried)
        for method in "none", "random", "ideal":
            band = estimate([scores[tried[n] if method == "random" else method] for n in pairs])
            colour = style.METHOD_COLOURS[method]
            label = ", ".join([method, *troubled]) if method == "random" else annotated(method, arms[method])
            panel.plot(pairs, band.mean, label=label, color=colour, marker="o" * (method == "random"))
            panel.fill_between(pairs, band.low, band.high, color=colour, alpha=0.15, linewidth=0)
        panel.set(xscale="log", xlabel="random pairs", ylabel=style.AXIS_LABELS[metric])
        panel.set_xticks(pairs, map(str, pairs))
        panel.minorticks_off()
    style.legend(figure)
    return figure


_FIVE_CRITERIA = [
    _rmse("At low sparsity (first half) dropout is worse than gradient", 0, 0.5, "gradient", "dropout"),
    _rmse("From 65% sparsity on, dropout is best", _RUN_AT_65_PERCENT, 1, "dropout"),
    _rmse("Dropout is already best between 65% and 72% sparsity", _RUN_AT_65_PERCENT, 0.8, "dropout"),
]
_LOW_CAPACITY = [
    late("The ideal decorrelator lowers the error", "1.04 against 1.32", "mse", "ideal", "none"),
    late("The random decorrelator lowers the error", "1.11 against 1.32", "mse", "random", "none"),
    late("The ideal decorrelator beats L2", "1.04 against 1.17", "mse", "ideal", "l2"),
    _share("With no decorrelator, most mature features are correlated", "60%", "none", at_least, 50),
    _share("L2 leaves over a third correlated", "44%", "l2", at_least, 100 / 3),
    _share("The random decorrelator leaves under 5%", "3%", "random", at_most, 5),
    _share("The ideal decorrelator leaves under 5%", "0%", "ideal", at_most, 5),
]
_ERROR_AND_CORRELATION = against_steps("mse", "correlated_pct", points=100)

FIGURES = {
    "fig4_1": Specification("Figure 4.1: five criteria", against_steps("rmse", "test_rmse"), _FIVE_CRITERIA),
    "fig4_1_as_written": Specification("Figure 4.1 as written: centre crops", against_steps("rmse"), _FIVE_CRITERIA),
    "fig4_2": Specification(
        "Figure 4.2: a delayed start",
        against_steps("rmse", "mae"),
        [
            _rmse("Dropout is best in the first tenth of the pruning", 20 / 70, 25 / 70, "dropout"),
            _rmse("At moderate sparsity it is worse than gradient", 35 / 70, 50 / 70, "gradient", "dropout"),
            _rmse("It is best in the last tenth", 65 / 70, 1, "dropout"),
            late("Mean absolute error at the end", "0.10 against 0.24", "mae", "dropout", "magnitude", start=0.99),
            late("Mean absolute error at the end", "0.37 against 0.50", "mae", "activation", "random", start=0.99),
        ],
    ),
    "fig4_3": Specification(
        "Figure 4.3: the dropout rate",
        against_steps("rmse", log=True),
        [
            _rmse("At high sparsity (last tenth) a high p wins", 0.9, 1, "p=0.01", "p=0.0001"),
            _rmse("At low sparsity (first half) a low p wins", 0, 0.5, "p=0.0001", "p=0.01"),
        ],
    ),
    "fig4_4": Specification(
        "Figure 4.4: more forward passes",
        against_steps("rmse"),
        [
            _rmse("A larger k helps at low sparsity (first third)", 0, 1 / 3, "k=8", "k=1"),
            _rmse("A larger k helps at moderate sparsity (second third)", 1 / 3, 2 / 3, "k=8", "k=1"),
        ],
    ),
    "fig4_5": Specification(
        "Figure 4.5: a prune every 100 steps",
        against_steps("rmse", points=100),
        [
            _rmse("Gradient is best over the whole run", 0, 1, "gradient"),
            _rmse("Dropout is poor early (first third)", 0, 1 / 3, "magnitude", "dropout"),
            Claim("k=8 closes most of the gap to gradient", "", _closes_the_gap),
        ],
    ),
    "fig6_2": Specification("Figure 6.2: low capacity, published step size", _ERROR_AND_CORRELATION, _LOW_CAPACITY),
    "fig6_2_tuned": Specification("Figure 6.2 with tuned step sizes", _ERROR_AND_CORRELATION, _LOW_CAPACITY),
    "fig6_2_as_written": Specification(
        "Figure 6.2 as written",
        against_steps("mse", "correlated_pct", points=100, log=True),
        [
            late("The decorrelator lowers the error by a tenth", "21%", "mse", "ideal", "none", by=0.1),
            late("The same with a centred teacher", "21%", "mse", "ideal, centred", "none, centred", by=0.1),
        ],
    ),
    "fig6_3": Specification(
        "Figure 6.3: high capacity",
        against_steps("mse", "correlated_pct", points=100, log=True),
        [
            late("The decorrelator raises the error", "0.043 against 0.105", "mse", "none", "ideal"),
            _share("With no decorrelator, over 80% are correlated", "88%", "none", at_least, 80),
            _share("The ideal decorrelator leaves under 20%", "7%", "ideal", at_most, 20),
        ],
    ),
    "fig6_4": Specification(
        "Figure 6.4: the number of random pairs",
        _against_pairs,
        [
            late(
                "3 pairs halve the correlated share",
                "30% against 60%",
                "correlated_pct",
                "n=3",
                "none",
                by=0.5,
                start=_LAST_HALF_MILLION,
            ),
            late(
                "300 pairs are within 5% of the ideal's error",
                "the same",
                "mse",
                "n=300",
                "ideal",
                by=-0.05,
                start=_LAST_HALF_MILLION,
            ),
        ],
    ),
    "fig6_5": Specification(
        "Figure 6.5: switching the decorrelator off",
        _ERROR_AND_CORRELATION,
        [late("Correlation returns once it is off", "", "correlated_pct", "ideal", "ideal, then off")],
    ),
}
