"""The figures and targets of the signed weight criterion."""

from regrow.figures.claims import NO_WORSE, Arms, Claim, Finding, each, lower, over
from regrow.figures.specification import Specification, against_steps

_THESIS_CRITERIA = ("magnitude", "activation", "gradient", "dropout")


def _rivals(arms: Arms) -> list[str]:
    return [name for name in _THESIS_CRITERIA if name in arms]


def _weight_claims(method: str) -> list[Claim]:
    def every_tenth(arms: Arms) -> Finding:
        tenths = {f"tenth {n + 1}": over(arms, "rmse", n / 10, (n + 1) / 10) for n in range(10)}
        return each({name: lower(rmse, method, *_rivals(arms), by=NO_WORSE) for name, rmse in tenths.items()})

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


_SIGNED = ("signed", "signed, no labels")
_WEIGHTS = against_steps("rmse", "test_rmse", points=100, log=True)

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
}
