"""The figures and claims of the loss-of-plasticity benchmarks (Dohare et al. 2024; Elsayed and Mahmood 2024)."""

import pandas as pd
from matplotlib.figure import Figure

from regrow.figures import curves, style
from regrow.figures.claims import Arms, Claim, Finding, at_least, late, lower, over
from regrow.figures.specification import Specification, against_steps
from regrow.results.statistics import estimate


def _decline(metric: str, label: str, published: str) -> Claim:
    def judge(arms: Arms) -> Finding:
        phases: dict[str, pd.Series] = {
            "early": arms[label].between(metric, 0.01, 0.05),
            "late": arms[label].between(metric, 0.95),
        }
        return lower(phases, "early")

    return Claim("Plain SGD gets worse with time", published, judge)


def _plasticity_claims(metric: str, published: str) -> list[Claim]:
    return [
        _decline(metric, "none", published),
        late("Continual backprop beats plain SGD", "", metric, "adaptable", "none"),
        late("Continual backprop beats L2", "", metric, "adaptable", "l2"),
        late("Open: decorrelation improves on continual backprop", "", metric, "adaptable, decorrelated", "adaptable"),
        late("Open: refit improves on continual backprop", "", metric, "refit", "adaptable"),
    ]


def _ranking(arms: Arms, title: str) -> Figure:
    """A table of the accuracies over the whole run, and then how each method got there."""
    figure, (table, *panels) = style.panels(4, title)
    accuracies, lines = over(arms, "accuracy_pct", 0), style.lines(arms)
    order = sorted(arms, key=lambda label: -accuracies[label].mean())
    names = [f"{curves.annotated(label, arms[label])}: {accuracies[label].mean():.1f}" for label in order]
    bands = [estimate(accuracies[label]) for label in order]
    style.dot_plot(table, names, bands, [lines[label]["color"] for label in order])
    table.set_xlabel("online accuracy over the whole run (%)")
    for panel, metric in zip(panels, ("accuracy_pct", "dead_pct", "weight_size"), strict=True):
        curves.draw(panel, arms, metric, points=20)
    style.legend(figure)
    return figure


_HEALTH = ("dead_pct", "weight_size", "effective_rank")
_RIVALS = {
    "sgd": ("plain SGD", ""),
    "adam": ("Adam", "28.1"),
    "l2": ("L2", ""),
    "l2_init": ("L2-init", ""),
    "shrink_perturb": ("shrink and perturb", ""),
    "clipping": ("weight clipping", ""),
    "upgd": ("UPGD", "22.1"),
    "redo": ("ReDo", ""),
    "swr": ("selective weight reinitialisation", ""),
    "contribution": ("continual backprop", ""),
}
"""Each arm's name, and its error at the published settings, as others have rerun them."""

FIGURES = {
    "slow_regression": Specification(
        "Slowly changing regression",
        against_steps("mse", *_HEALTH, points=30),
        [
            *_plasticity_claims("mse", "0.62 to 1.25"),
            late("Plain SGD ends worse than a linear learner", "0.88 against 1.25", "mse", "none, linear", "none"),
        ],
    ),
    "permuted_mnist": Specification(
        "Permuted MNIST",
        against_steps("accuracy_pct", *_HEALTH, points=30),
        _plasticity_claims("error_pct", "6.7 to 12"),
    ),
    "plasticity_methods": Specification(
        "Short permuted MNIST: all methods, after equal searches",
        _ranking,
        [
            _decline("error_pct", "sgd", ""),
            Claim(
                "Ours: at its defaults for this task, its accuracy is at least 88%",
                "87.1, the best found",
                lambda arms: at_least(arms["decorrelated"].between("accuracy_pct", 0), 88),
            ),
            *(
                late(
                    f"Ours: with an equal search it beats {name} (error, %)",
                    published,
                    "error_pct",
                    "decorrelated, plain",
                    label,
                    start=0,
                )
                for label, (name, published) in _RIVALS.items()
            ),
        ],
    ),
}
