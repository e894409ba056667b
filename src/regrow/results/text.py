"""A sweep as text for the terminal."""

import math
from collections.abc import Sequence

from regrow.results.statistics import estimate
from regrow.results.sweep import Sweep


def render(task: str, sweep: Sweep) -> str:
    score = next(iter(sweep.arms.values())).config["score"]
    span = {0: "at the end", 1: "over the whole run"}.get(
        score["last"], f"over the last {score['last']:.0%} of the run"
    )
    also = score.get("also", [])
    lines = [("method", "mean", "95% interval", "seeds", *also, "")]
    for row in sweep.table().itertuples():
        notes = ["best"] if row.best and len(sweep.arms) > 1 else []
        notes += [
            f"{name}: seeds {runs_of(seeds)}" for name in ("diverged", "missing") if (seeds := getattr(row, name))
        ]
        mean = "-" if math.isnan(row.mean) else "diverged" if math.isinf(row.mean) else f"{row.mean:.4g}"
        interval = f"{row.low:.4g} to {row.high:.4g}" if math.isfinite(row.low) else "-"
        arm = sweep.arms[row.method]
        more = [str(estimate(arm.between(name, 1 - score["last"]))) if name in arm.metrics else "-" for name in also]
        lines.append((row.method, mean, interval, str(row.seeds), *more, "; ".join(notes)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join([f"{task}: {score['metric']} {span}", *table])


def runs_of(seeds: Sequence[int]) -> str:
    """Sorted seeds as, for example, "0-3, 7"."""
    starts, ends = ([seed for seed in seeds if seed + step not in seeds] for step in (-1, 1))
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
