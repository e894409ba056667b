"""What to score: a question that is asked of stored rows. Importing this is quick."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from regrow.errors import InputError, fraction, one_of

_WORDS = {
    "min": "loss error err mse rmse mae mape nll perplexity ppl wer cer fid dead dormant correlated parameters",
    "max": "acc accuracy auc auroc f1 precision recall iou miou dice bleu rouge r2 psnr ssim reward effective",
}


class Score(NamedTuple):
    """A seed's score is the mean of `metric` over the `last` share of its run, or with 0 its last value.

    `direction` is "min" or "max", or None if neither is known to be better. Tables show the metrics in `also` beside
    the score, and figures those in `plot`.
    """

    metric: str
    last: float
    direction: str | None
    also: tuple[str, ...]
    plot: tuple[str, ...]

    @classmethod
    def of(cls, asked: Mapping[str, Any], logged: Sequence[str]) -> "Score":
        """From the keys of `score`, for jobs whose rows have the metrics `logged`."""
        check(asked)
        metric = asked["metric"] or min(logged, key=_as_default, default="")
        also, plot = asked.get("also") or (), asked.get("plot") or ()
        for key, names in ("metric", [metric]), ("also", also), ("plot", plot):
            if logged and (unknown := [name for name in names if name not in logged]):
                raise InputError(f"score.{key} must be one of {', '.join(logged)}, not {unknown[0]!r}.")
        direction = asked.get("direction") or usual_direction(metric)
        return cls(metric, asked["last"], direction, tuple(name for name in also if name != metric), tuple(plot))

    def __str__(self) -> str:
        part = f"over the last {100 * self.last:g}% of the run"
        return f"{self.metric or 'no metric'} " + {0.0: "at the end", 1.0: "over the whole run"}.get(self.last, part)


def check(asked: Mapping[str, Any]) -> None:
    fraction("score.last", asked["last"], zero=True, one=True)
    if asked.get("direction") is not None:
        one_of("score.direction", asked["direction"], tuple(_WORDS))


def usual_direction(metric: str) -> str | None:
    """By the words in its name, as in `val/acc_top5` or `MulticlassF1Score`. None if they say nothing, or both."""
    found = [direction for direction, known in _WORDS.items() if words(metric) & set(known.split())]
    return found[0] if len(found) == 1 and not words(metric) & {"neg", "negative"} else None


def words(metric: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", metric).lower()
    return {*re.findall(r"[a-z]+\d*", spaced), *re.findall(r"[a-z]+", spaced)}


def is_bookkeeping(metric: str) -> bool:
    """Whether Lightning or regrow has logged it, and not the task."""
    return metric == "epoch" or metric.startswith("regrow/")


def _as_default(metric: str) -> tuple[bool | str, ...]:
    """A validation loss, or what comes nearest. Never the test set, if there is anything else."""
    own = words(metric)
    faults = is_bookkeeping(metric), "test" in own, not own & {"val", "valid", "validation"}, "loss" not in own
    return *faults, "step" in own, metric.partition("dataloader_idx_")[2]
