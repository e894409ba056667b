"""A comparison as text for the terminal, as CSV and as LaTeX. A number has the digits that its interval allows."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from regrow.results.statistics import Estimate, estimate

if TYPE_CHECKING:
    from regrow.results.comparison import Comparison, Row

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def as_text(comparison: "Comparison") -> str:
    paired = ["difference", "95% interval"] * (comparison.baseline is not None)
    lines: list[Sequence[str]] = [("method", "mean", "95% interval", "seeds", *paired, *comparison.score.also, "")]
    for row, opens_group in _grouped(comparison):
        gap = _with_interval(row.difference) if row.difference else ()
        notes = ["best"] * (row.best and len(comparison.rows) > 1) + _notes(row)
        cells = (*_with_interval(row.estimate), str(len(row.scores)), *gap, *map(str, _also(comparison, row)))
        lines += [[""] * len(lines[0])] * opens_group + [(_one_line(row.label), *cells, "; ".join(notes))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join([_title(comparison), *table, *_caveats(comparison)])


def as_csv(comparison: "Comparison") -> str:
    records = []
    for row, record in zip(comparison.rows, comparison.table().astype(object).to_dict("records"), strict=True):
        record = {key: _inert(value) for key, value in record.items()}
        record |= {name: runs_of(getattr(row, name)) for name in ("diverged", "missing")}
        bands = {"": row.estimate, "difference": row.difference}
        for name, band in (bands | dict(zip(comparison.score.also, _also(comparison, row), strict=True))).items():
            keys = (name, f"{name}_low", f"{name}_high") if name else ("mean", "low", "high")
            if band:
                values = zip(keys, (band.mean, band.low, band.high), strict=True)
                record |= {key: "" if np.isnan(value) else band.rounded(value) for key, value in values}
        records.append(record)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([map(_inert, records[0]), *(record.values() for record in records)])
    return text.getvalue()


def as_latex(comparison: "Comparison") -> str:
    """Labels that only list the settings become a column for each."""
    listed = all(row.label.partition("=")[0] in comparison.varying for row in comparison.rows)
    keys = comparison.varying if listed else []
    numbers = [comparison.score.metric, *["difference"] * (comparison.baseline is not None), *comparison.score.also]
    lines = [" & ".join(map(_escaped, [*(keys or ["method"]), *numbers, "seeds"])) + r" \\", r"\midrule"]
    for row, opens_group in _grouped(comparison):
        names = [row.arm.settings.get(key, "--") for key in keys] or [row.label]
        bands = [*([row.difference] if row.difference else []), *_also(comparison, row)]
        seeds = "; ".join([str(len(row.scores)), *_notes(row)])
        score = _formula(row.estimate, bold=row.best and len(comparison.rows) > 1)
        cells = [*map(_escaped, names), score, *map(_formula, bands), _escaped(seeds)]
        lines += [r"\midrule"] * opens_group + [" & ".join(cells) + r" \\"]
    comments = [f"% {_one_line(line)}" for line in (_title(comparison), "Means with 95% intervals.")]
    opening = rf"\begin{{tabular}}{{{'l' * max(1, len(keys))}{'r' * len(numbers)}l}}"
    return "\n".join([*comments, opening, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def runs_of(seeds: Sequence[int]) -> str:
    """Sorted seeds as, for example, "0-3, 7"."""
    present = set(seeds)
    starts, ends = ([seed for seed in seeds if seed + step not in present] for step in (-1, 1))
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def _title(comparison: "Comparison") -> str:
    better = {"min": ", lower is better", "max": ", higher is better"}.get(comparison.score.direction or "", "")
    return f"{comparison.task}: {comparison.score}{better}"


def _caveats(comparison: "Comparison") -> Iterator[str]:
    rows = comparison.rows
    if len(rows) > 1 and not comparison.score.direction:
        yield f"Not ranked, since {comparison.score.metric} has no known direction. Set score.direction=min or max."
    elif comparison.unlike and not rows[0].arm.contest:
        yield f"Rows that differ in {', '.join(comparison.unlike)} are not ranked against each other."


def _grouped(comparison: "Comparison") -> Iterator[tuple["Row", bool]]:
    """The rows, with those that are ranked together in one block."""
    blocks: dict[int, list[Row]] = {}
    for row in comparison.rows:
        blocks.setdefault(row.group, []).append(row)
    for place, block in enumerate(blocks.values()):
        yield from ((row, place > 0 and row is block[0] and len(blocks) < len(comparison.rows)) for row in block)


def _notes(row: "Row") -> list[str]:
    notes = [f"{name}: seeds {runs_of(seeds)}" for name in ("diverged", "missing") if (seeds := getattr(row, name))]
    notes += [] if row.reached is None else [f"reaches only {row.reached:.1%} sparsity"]
    if row.difference is None or (row.baseline is not row and row.pairs == len(row.scores) > 0):
        return notes
    return [*notes, "baseline" if row.baseline is row else f"{row.pairs} paired" if row.baseline else "no baseline"]


def _also(comparison: "Comparison", row: "Row") -> list[Estimate]:
    return [estimate(row.arm.between(name, 1 - comparison.score.last)) for name in comparison.score.also]


def _with_interval(band: Estimate) -> tuple[str, str]:
    interval = f"{band.rounded(band.low)} to {band.rounded(band.high)}" if np.isfinite(band.low) else "-"
    return band.rounded(band.mean), interval


def _formula(band: Estimate, bold: bool = False) -> str:
    if not np.isfinite(band.mean):
        return "diverged" if np.isinf(band.mean) else "--"
    mantissa, _, exponent = band.rounded(band.mean).partition("e")
    mean = (rf"\mathbf{{{mantissa}}}" if bold else mantissa) + (rf" \cdot 10^{{{int(exponent)}}}" if exponent else "")
    return rf"${mean} \pm {band.rounded(band.margin)}$" if band.uncertain else f"${mean}$"


def _one_line(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text))


def _escaped(text: object) -> str:
    return _one_line(text).translate(_LATEX)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if isinstance(value, float) and np.isnan(value) else value
