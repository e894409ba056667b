"""The figures and claims of rewiring on multi-MNIST (Meyer, Freeman and Sutton, 2026)."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from regrow.figures.claims import Arms, Claim, Finding, at_least, at_most, late, over
from regrow.figures.specification import Specification, against_steps

_MOST_PANELS = 4
_TOLERANCE = 2.0
"""In points. The authors' seeds spread by about that."""


def wiring(table: pd.DataFrame, title: str = "The hidden units' inputs") -> Figure:
    """Of the first seed in a job's table "wiring": a panel for each of some steps, and in it a row for each unit."""
    table = table[table.seed == table.seed.min()]
    steps = table.step.unique()
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MOST_PANELS).round().astype(int))]
    counts = [np.stack(table.inputs[table.step == step]) for step in steps]
    order = np.lexsort((-counts[-1].max(axis=1), counts[-1].argmax(axis=1)))
    figure = Figure(figsize=(1.5 + 2.4 * len(steps), 4.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for panel, step, own in zip(axes, steps, counts, strict=True):
        shares = (own / own.sum(axis=1, keepdims=True).clip(1))[order]
        image = panel.imshow(shares, aspect="auto", interpolation="nearest", cmap="Blues", vmin=0, vmax=1)
        panel.set(title=f"step {step:,}", xlabel="task")
        panel.xaxis.get_major_locator().set_params(integer=True)
    axes[0].set_ylabel("unit, sorted by its last task")
    figure.colorbar(image, ax=axes, label="share of the unit's inputs")
    return figure


def _wiring(arms: Arms, title: str) -> Figure:
    return wiring(arms["ours"].results[0].table("wiring"), title)


def _gain(arms: Arms, start: float, stop: float = 1.0, on: str = "") -> pd.Series:
    """Over the ideal wiring, in points."""
    accuracies = over(arms, "accuracy_pct", start, stop)
    return accuracies[f"ours{on}"] - accuracies[f"ideal{on}"]


def _reproduces(label: str, name: str, published: float) -> Claim:
    def judge(arms: Arms) -> Finding:
        found = arms[label].between("accuracy_pct", 0.9)
        return at_most((found - published).abs(), _TOLERANCE)._replace(value=at_least(found, 0).value)

    return Claim(f"{name} is within {_TOLERANCE:g} points of its published accuracy", str(published), judge)


def _beats(text: str, *order: str) -> Claim:
    return late(f"{text} (error, %)", "", "error_pct", *order, start=0.75)


_CURVES = against_steps("accuracy_pct", "purity", points=40)

FIGURES = {
    "multi_mnist": Specification(
        "Multi-MNIST: our method and the ideal wiring",
        against_steps("accuracy_pct", "purity", "output_connections", points=50),
        [
            Claim(
                "Ours: from step 180,000 to 200,000 it is at most 0.5 points under the ideal wiring",
                "",
                lambda arms: at_least(_gain(arms, 0.09, 0.1), -0.5),
            ),
            Claim("Ours: from step 600,000 on it is a point above it", "", lambda arms: at_least(_gain(arms, 0.3), 1)),
        ],
    ),
    "multi_mnist_wiring": Specification(
        "Multi-MNIST: the units sort themselves into tasks",
        _wiring,
        [
            Claim(
                "Ours: the purity ends at over five times that of a random wiring, 0.0625",
                "",
                lambda arms: at_least(arms["ours"].between("purity", 1), 5 / 16),
            )
        ],
    ),
    "multi_mnist_published": Specification(
        "Multi-MNIST: the published rows",
        against_steps("accuracy_pct", points=40),
        [
            _reproduces("ideal", "The ideal wiring", 86.3),
            _reproduces("set", "SET", 63.3),
            _reproduces("fixed", "A fixed random wiring", 47.6),
            _reproduces("dense", "The dense network", 19.2),
        ],
    ),
    "multi_mnist_baselines": Specification(
        "Multi-MNIST: the methods of rewiring",
        _CURVES,
        [
            _beats(f"Ours: it beats {name}", "ours", label)
            for label, name in {
                "continual_set": "Continual SET",
                "rigl": "RigL",
                "set": "SET",
                "deep_r": "DEEP-R",
            }.items()
        ],
    ),
    "multi_mnist_criteria": Specification(
        "Multi-MNIST: the thesis's criteria, with the same growth",
        _CURVES,
        [
            _beats("Open: activation beats magnitude", "activation", "magnitude"),
            _beats("Open: gradient beats activation", "gradient", "activation"),
            _beats("Open: the dropout pruner beats gradient", "dropout", "gradient"),
            _beats("Open: the dropout pruner beats random", "dropout", "random"),
            _beats("Ours: net worth beats them all", "net_worth"),
        ],
    ),
    "multi_mnist_other": Specification(
        "Multi-MNIST: the same settings on other problems",
        _CURVES,
        [
            Claim(
                f"Ours: {where} it ends above the ideal wiring, in points",
                "",
                lambda arms, on=on: at_least(_gain(arms, 0.75, on=on), 0),  # type: ignore[misc]
            )
            for where, on in (("with 4 tasks", ", 4 tasks"), ("on Fashion-MNIST", ", fashion"))
        ],
    ),
    "permuted_mnist_sparse": Specification(
        "Permuted MNIST with 6,400 weights",
        against_steps("accuracy_pct", points=30),
        [_beats("Ours: it beats a fixed wiring", "ours", "fixed"), _beats("Ours: it beats SET", "ours", "set")],
    ),
}
