"""Draws the figures, judges their claims, and writes the report."""

import base64
import io
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from regrow import files
from regrow.figures import brantley2016, plasticity, refit, rewiring, shah2023, signed, style
from regrow.figures.curves import annotated
from regrow.results import Sweep

FIGURES = shah2023.FIGURES | brantley2016.FIGURES | signed.FIGURES | refit.FIGURES | plasticity.FIGURES
FIGURES |= rewiring.FIGURES


def section(name: str, sweep: Sweep, folder: Path, command: str, reduced: bool) -> None:
    """Writes a figure, and its findings as JSON. `command` made the sweep."""
    specification, arms = FIGURES[name], sweep.arms
    title = specification.title + " (reduced scale)" * reduced
    style.save(specification.draw(arms, title), folder / name)
    findings = [{"claim": c.text, "published": c.published, **c.judge(arms)._asdict()} for c in specification.claims]
    record = {"title": title, "reduced": reduced, "command": command, "method": _method(sweep), "findings": findings}
    files.write(folder / f"{name}.json", json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def write(folder: Path, failures: Mapping[str, str]) -> Path:
    """Gathers all the folder's figures, whenever they were made, but for those that have just failed.

    `report.html` stands alone. `claims.md` has the same tables, and links to the pictures beside it.
    """
    sections = [
        _stored_section(folder, name)
        for name in FIGURES
        if name not in failures and all((folder / f"{name}.{kind}").is_file() for kind in ("json", "png"))
    ]
    values = {"sections": sections, "failures": failures, "reduced": any(each["reduced"] for each in sections)}
    for name in "report.html", "claims.md":
        source = (resources.files("regrow.figures") / f"{name}.jinja").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=name.endswith("html"), trim_blocks=True)
        files.write(folder / name, template.render(values))
    return folder / "report.html"


def _stored_section(folder: Path, name: str) -> dict[str, Any]:
    advice = f"Draw it again with figures=[{name}], or delete it."
    with files.reading(folder / f"{name}.png", advice) as file:
        Image.open(io.BytesIO(picture := file.read())).verify()
    with files.reading(folder / f"{name}.json", advice) as file:
        return json.load(file) | {"name": name, "picture": base64.b64encode(picture).decode()}


def _method(sweep: Sweep) -> str:
    results = [result for arm in sweep.arms.values() for result in arm.results]
    seeds = sorted({seed for result in results for seed in result.seeds})
    *shorter, steps = sorted({arm.metrics.step.max() for arm in sweep.arms.values()})
    hardware = ", ".join(sorted({"{cpu} ({device})".format(**result.provenance["hardware"]) for result in results}))
    troubled = "".join(f" {annotated(label, arm)}." for label, arm in sweep.arms.items() if arm.diverged)
    return (
        f"{len(seeds)} seeds from {seeds[0]}, {'up to ' * bool(shorter)}{steps:,} steps each, on {hardware}.{troubled}"
    )
