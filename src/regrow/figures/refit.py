"""The figures and targets of the refit criterion and the screened generator."""

from regrow.figures.claims import NO_WORSE, Arms, Claim, Finding, at_most, late, lower
from regrow.figures.specification import Specification, against_steps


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
        late(f"Refit is no more than 2% worse than {rival}", "", "mse", "refit", rival, by=NO_WORSE),
        *([Claim(f"Screened, with refit, reaches {target}", published, reaches)] if target else []),
        _equal_time(rival),
    ]


_FEATURES = against_steps("mse", points=100, log=True)

FIGURES = {
    "refit_low": Specification("Refit and screening: low capacity", _FEATURES, _feature_claims("ideal", 0.72, "1.04")),
    "refit_high": Specification(
        "Refit and screening: high capacity", _FEATURES, _feature_claims("none", 0.017, "0.043")
    ),
    "refit_other": Specification(
        "Refit and screening: a teacher of 50, not tuned", _FEATURES, _feature_claims("ideal")
    ),
}
