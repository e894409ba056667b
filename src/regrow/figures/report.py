"""Draws the figures, judges their claims, and writes the report."""

import base64
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import jinja2

from regrow.figures import brantley2016, plasticity, refit, shah2023, signed, style
from regrow.figures.curves import annotated
from regrow.results import Sweep

FIGURES = shah2023.FIGURES | brantley2016.FIGURES | signed.FIGURES | refit.FIGURES | plasticity.FIGURES


def section(name: str, sweep: Sweep, folder: Path, command: str, reduced: bool) -> None:
    """Writes a figure, and its findings as JSON. `command` made the sweep."""
    specification, arms = FIGURES[name], sweep.arms
    title = specification.title + " (reduced scale)" * reduced
    style.save(specification.draw(arms, title), folder / name)
    findings = [{"claim": c.text, "published": c.published, **c.judge(arms)._asdict()} for c in specification.claims]
    record = {"title": title, "reduced": reduced, "command": command, "method": _method(sweep), "findings": findings}
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write(folder: Path, failures: Mapping[str, str]) -> Path:
    """Gathers all the folder's figures, whenever they were made, but for those that have just failed.

    `report.html` stands alone. `claims.md` has the same tables, and links to the pictures beside it.
    """
    sections = [
        json.loads((folder / f"{name}.json").read_bytes())
        | {"name": name, "picture": base64.b64encode((folder / f"{name}.png").read_bytes()).decode()}
        for name in FIGURES
        if name not in failures and all((folder / f"{name}.{kind}").is_file() for kind in ("json", "png"))
    ]
    values = {"sections": sections, "failures": failures, "reduced": any(each["reduced"] for each in sections)}
    for name in "report.html", "claims.md":
        source = (files("regrow.figures") / f"{name}.jinja").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=name.endswith("html"), trim_blocks=True)
        (folder / name).write_text(template.render(values), encoding="utf-8")
    return folder / "report.html"


def _method(sweep: Sweep) -> str:
    results = [result for arm in sweep.arms.values() for result in arm.results]
    seeds = sorted({seed for result in results for seed in result.seeds})
    *shorter, steps = sorted({arm.metrics.step.max() for arm in sweep.arms.values()})
    hardware = ", ".join(sorted({"{cpu} ({device})".format(**result.provenance["hardware"]) for result in results}))
    troubled = "".join(f" {annotated(label, arm)}." for label, arm in sweep.arms.items() if arm.diverged)
    return (
        f"{len(seeds)} seeds from {seeds[0]}, {'up to ' * bool(shorter)}{steps:,} steps each, on {hardware}.{troubled}"
    )
