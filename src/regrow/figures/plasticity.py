"""The figures and claims of the loss-of-plasticity benchmarks (Dohare et al. 2024)."""

import pandas as pd

from regrow.figures.claims import Arms, Claim, Finding, late, lower
from regrow.figures.specification import Specification, against_steps


def _plasticity_claims(metric: str, published: str) -> list[Claim]:
    def decline(arms: Arms) -> Finding:
        phases: dict[str, pd.Series] = {
            "early": arms["none"].between(metric, 0.01, 0.05),
            "late": arms["none"].between(metric, 0.95),
        }
        return lower(phases, "early")

    return [
        Claim("Plain SGD gets worse with time", published, decline),
        late("Continual backprop beats plain SGD", "", metric, "adaptable", "none"),
        late("Continual backprop beats L2", "", metric, "adaptable", "l2"),
        late("Open: decorrelation improves on continual backprop", "", metric, "adaptable, decorrelated", "adaptable"),
        late("Open: refit improves on continual backprop", "", metric, "refit", "adaptable"),
    ]


_HEALTH = ("dead_pct", "weight_size", "effective_rank")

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
}
