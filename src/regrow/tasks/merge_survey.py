"""The analyses of a trained classifier: what each way of merging would cost, before any retraining."""

import copy
from collections.abc import Sequence
from typing import Any

from lightning import Callback, Trainer

from regrow.errors import InputError
from regrow.merging import Grouped, LeastSquares, Merger, Pairwise, WeightNorm
from regrow.merging.applying import Merging
from regrow.merging.calibration import measure
from regrow.merging.model import groups_of
from regrow.tasks.classifier import Classifier


class MergeSurvey(Callback):
    """When training ends, merges copies of the network, and stores a row for each in the table "merges".

    BCAP is tried at each of `angles`, each merger at each of `shares` of the widths, and BCAP and least squares
    at each of `budgets`. All work from one measurement, so least squares fits each next layer alone.
    """

    version = 2

    def __init__(self, angles: Sequence[float], shares: Sequence[float], budgets: Sequence[float]) -> None:
        self.angles, self.shares, self.budgets = angles, shares, budgets

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if not isinstance(pl_module, Classifier):
            raise InputError("The survey of merges needs one of the bcap_* tasks.")
        self._trials(pl_module.blueprint["sizes"][1:-1])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.position < pl_module.steps:
            return
        example = pl_module.example_batch
        coupled, rows = groups_of(pl_module.network, example, Grouped()), []
        statistics = measure(pl_module.network, coupled, pl_module.loader)
        for method, setting, value, merger in self._trials([coupling.count for coupling in coupled]):
            network, groups = copy.deepcopy((pl_module.network, coupled))
            merged = Merging(groups, merger).merge(statistics)
            row = {"seed": pl_module.seeds[0], "method": method, "setting": setting, "value": float(value)}
            errors = {name: sum(getattr(layer, name) for layer in merged) for name in ("mmse", "relative_error")}
            rows.append(row | errors | pl_module.assess(network))
        pl_module.tables["merges"] = rows

    def _trials(self, widths: Sequence[int]) -> list[tuple[str, str, float, Merger]]:
        kinds = {"bcap": Grouped, "bcap_pairs": Pairwise, "least_squares": LeastSquares, "weight_norm": WeightNorm}
        trials: list[tuple[str, str, float, Merger]] = [
            ("bcap", "angle", angle, Grouped(angle, keep=0)) for angle in self.angles
        ]
        for name, kind in kinds.items():
            trials += [(name, "share", s, kind(widths=[max(1, round(s * w)) for w in widths])) for s in self.shares]
        for name in "bcap", "least_squares":
            trials += [(name, "budget", budget, kinds[name](budget=budget)) for budget in self.budgets]
        return trials
