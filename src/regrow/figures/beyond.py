"""The figures and targets of the methods that go beyond the two papers."""

import pandas as pd

from regrow.figures.claims import Arms, Claim, Finding, at_most, each, lower, over
from regrow.figures.specification import Specification, against_steps

_THESIS_CRITERIA = ("magnitude", "activation", "gradient", "dropout")
_SAME = -0.02
"""A method counts as no worse if it is at most 2% above its rival."""


def _rivals(arms: Arms) -> list[str]:
    return [name for name in _THESIS_CRITERIA if name in arms]


def _weight_claims(method: str) -> list[Claim]:
    def every_tenth(arms: Arms) -> Finding:
        tenths = {f"tenth {n + 1}": over(arms, "rmse", n / 10, (n + 1) / 10) for n in range(10)}
        return each({name: lower(rmse, method, *_rivals(arms), by=_SAME) for name, rmse in tenths.items()})

    def last_tenth(arms: Arms) -> Finding:
        rmse = over(arms, "rmse", 0.9)
        return lower({name: rmse[name] - rmse["none"] for name in (method, "dropout")}, method, by=2 / 3)

    return [
        Claim(f"{method}: no tenth is over 2% worse than the best thesis criterion", "", every_tenth),
        Claim(f"{method}: in the last tenth, at most a third of dropout's RMSE above the unpruned", "", last_tenth),
        _wins(method, "test_rmse", "on the test set"),
    ]


def _wins(method: str, metric: str, where: str) -> Claim:
    text = f"{method}: beats every thesis criterion {where}"
    return Claim(text, "", lambda arms: lower(over(arms, metric, 0), method, *_rivals(arms)))


def _late(text: str, metric: str, *order: str, by: float = 0.0, published: str = "") -> Claim:
    return Claim(text, published, lambda arms: lower(over(arms, metric, 0.8), *order, by=by))


def _equal_time(rival: str) -> Claim:
    def judge(arms: Arms) -> Finding:
        seconds = {name: sum(r.provenance["cpu_seconds"] for r in arms[name].results) for name in ("screened", rival)}
        share = min(1, seconds[rival] / seconds["screened"])
        scores = {
            "screened": arms["screened"].between("mse", 0.8 * share, share),
            rival: arms[rival].between("mse", 0.8),
        }
        found = lower(scores, "screened")
        return found._replace(
            value=f"{found.value}; a step takes {seconds['screened'] / seconds[rival]:.1f} times as long"
        )

    return Claim(f"Screened beats {rival} in the same processor time", "", judge)


def _feature_claims(rival: str, target: float | None = None, published: str = "") -> list[Claim]:
    def reaches(arms: Arms) -> Finding:
        return at_most(arms["screened"].between("mse", 0.8), target or 0)

    return [
        _late(f"Refit is no more than 2% worse than {rival}", "mse", "refit", rival, by=_SAME),
        *([Claim(f"Screened, with refit, reaches {target}", published, reaches)] if target else []),
        _equal_time(rival),
    ]


def _plasticity_claims(metric: str, published: str) -> list[Claim]:
    def decline(arms: Arms) -> Finding:
        phases: dict[str, pd.Series] = {
            "early": arms["none"].between(metric, 0.01, 0.05),
            "late": arms["none"].between(metric, 0.95),
        }
        return lower(phases, "early")

    return [
        Claim("Plain SGD gets worse with time", published, decline),
        _late("Continual backprop beats plain SGD", metric, "adaptable", "none"),
        _late("Continual backprop beats L2", metric, "adaptable", "l2"),
        _late("Open: decorrelation improves on continual backprop", metric, "adaptable, decorrelated", "adaptable"),
        _late("Open: refit improves on continual backprop", metric, "refit", "adaptable"),
    ]


_SIGNED = ("signed", "signed, no labels")
_WEIGHTS = against_steps("rmse", "test_rmse", points=100, log=True)
_FEATURES = against_steps("mse", points=100, log=True)
_HEALTH = ("dead_pct", "weight_size", "effective_rank")

FIGURES = {
    "signed": Specification(
        "The signed criterion", _WEIGHTS, [c for method in _SIGNED for c in _weight_claims(method)]
    ),
    "signed_fast": Specification(
        "The signed criterion, with a prune every 100 steps",
        _WEIGHTS,
        [_wins(m, "rmse", "over the run") for m in _SIGNED],
    ),
    "signed_fashion": Specification(
        "The signed criterion on Fashion-MNIST, not tuned", _WEIGHTS, [c for m in _SIGNED for c in _weight_claims(m)]
    ),
    "refit_low": Specification("Refit and screening: low capacity", _FEATURES, _feature_claims("ideal", 0.72, "1.04")),
    "refit_high": Specification(
        "Refit and screening: high capacity", _FEATURES, _feature_claims("none", 0.017, "0.043")
    ),
    "refit_other": Specification(
        "Refit and screening: a teacher of 50, not tuned", _FEATURES, _feature_claims("ideal")
    ),
    "slow_regression": Specification(
        "Slowly changing regression",
        against_steps("mse", *_HEALTH, points=30),
        [
            *_plasticity_claims("mse", "0.62 to 1.25"),
            _late(
                "Plain SGD ends worse than a linear learner",
                "mse",
                "none, linear",
                "none",
                published="0.88 against 1.25",
            ),
        ],
    ),
    "permuted_mnist": Specification(
        "Permuted MNIST",
        against_steps("accuracy_pct", *_HEALTH, points=30),
        _plasticity_claims("error_pct", "6.7 to 12"),
    ),
}
