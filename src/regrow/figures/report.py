"""Draws the figures, judges their claims, and writes the report."""

import base64
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from regrow.figures import beyond, slides, style, thesis
from regrow.figures.claims import Claim, Finding
from regrow.figures.curves import annotated
from regrow.results import Sweep

FIGURES = thesis.FIGURES | slides.FIGURES | beyond.FIGURES


class Section(NamedTuple):
    name: str
    title: str
    picture: str
    """A PNG, in base 64."""
    method: str
    findings: list[tuple[Claim, Finding]]


def section(name: str, sweep: Sweep, folder: Path, reduced: bool) -> Section:
    specification, arms = FIGURES[name], sweep.arms
    title = specification.title + " (reduced scale)" * reduced
    picture = style.save(specification.draw(arms, title), folder / name).read_bytes()
    findings = [(claim, claim.judge(arms)) for claim in specification.claims]
    return Section(name, title, base64.b64encode(picture).decode(), _method(sweep), findings)


def write(sections: Sequence[Section], failures: Mapping[str, str], folder: Path, reduced: bool) -> Path:
    """`report.html` stands alone. `claims.md` has the same tables, and links to the pictures beside it."""
    values: dict[str, Any] = {"sections": sections, "failures": failures, "reduced": reduced}
    for name in "report.html", "claims.md":
        source = (files("regrow.figures") / f"{name}.jinja").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=name.endswith("html"), trim_blocks=True)
        (folder / name).write_text(template.render(values), encoding="utf-8")
    return folder / "report.html"


def _method(sweep: Sweep) -> str:
    results = [result for arm in sweep.arms.values() for result in arm.results]
    seeds = sorted({seed for result in results for seed in result.seeds})
    steps = max(arm.metrics.step.max() for arm in sweep.arms.values())
    hardware = ", ".join(sorted({"{cpu} ({device})".format(**result.provenance["hardware"]) for result in results}))
    troubled = "".join(f" {annotated(label, arm)}." for label, arm in sweep.arms.items() if arm.diverged)
    return f"{len(seeds)} seeds from {seeds[0]}, {steps:,} steps each, on {hardware}.{troubled}"
