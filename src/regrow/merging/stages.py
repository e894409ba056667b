"""The order in which a model's groups are measured and merged, within bounds on the memory."""

import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from tqdm import tqdm

from regrow import machine
from regrow.errors import InputError, SettingWarning
from regrow.merging import readings
from regrow.merging.applying import Merged, Merging
from regrow.merging.calibration import Calibration, Statistics
from regrow.merging.correction import Correction
from regrow.merging.sensitivity import Sensitivity
from regrow.merging.sharing import Budget, multiply_adds
from regrow.models.averages import Average
from regrow.models.batches import first_batch, small_example, tensors_in
from regrow.models.blocks import Chain, stages_of
from regrow.models.pretrained import restate_widths
from regrow.models.running import Passes, calibrating, swapped
from regrow.models.units.groups import Slice, UnitGroup

_SMALL_STATISTICS, _HELD_BYTES = 2**28, 2**32
"""Statistics up to the first size are all kept at once. The second is what batches and activations may always take."""
_BATCHES_FOR_GRADIENTS = 31
_WORKING_COPIES = 7
"""Of one group's statistics, while its units are chosen."""


class Shrinking:
    """One merge of a model. `batches()` gives the data, and is called again for each of the `averages`.

    If the batches and their activations can be held, it goes through a large model block by block. Otherwise, and
    with averages or several processes, it measures all the groups in one pass, and corrects nothing.
    """

    def __init__(
        self,
        calibration: Calibration,
        merging: Merging,
        batches: Callable[[], Iterable[Any]],
        averages: Sequence[Average] = (),
        distributed: bool = False,
    ) -> None:
        self._calibration, self._merging, self._batches = calibration, merging, batches
        self._averages, self._distributed = averages, distributed
        self._model, self._groups = calibration.model, list(merging.groups)
        self._corrects = merging.merger.corrects and len(self._groups) > 1
        self._budget: Budget | None = None

    def carry_out(self) -> list[Merged]:
        widths = [group.count for group in self._groups]
        try:
            return self._shrink()
        except BaseException as error:
            if cut := [group.name for group, width in zip(self._groups, widths, strict=True) if group.count < width]:
                error.add_note(f"The model works, but has already lost units of {', '.join(cut)}. Load it afresh.")
            raise
        finally:
            restate_widths(self._model)

    def _shrink(self) -> list[Merged]:
        self._merging.warn_of_idle_sizes()
        with calibrating(self._model), _progress_bar() as self._bar:
            stream = iter(self._batches())
            self._held = [first_batch(stream)]
            staged = self._prepare(stream)
            _require_memory(list(self._stages.values()) if staged else [self._groups])
            if self._corrects and not staged:
                cause = "averages or several processes" if self._averages or self._distributed else "so much data"
                message = f"With {cause}, the layers are not refitted in sequence. Pass sequential=False to say so"
                warnings.warn(f"{message}, or else fewer batches.", SettingWarning, stacklevel=1)
            if (self._merging.merger.weighs or self._budget) and not self._distributed:
                sensitivity = Sensitivity(self._calibration, _readers(self._groups))
                self._merging.sensitivities = sensitivity.sums(self._held)
            return self._in_stages() if staged else self._at_once(itertools.chain(self._held, stream))

    def _prepare(self, stream: Iterator[Any]) -> bool:
        """Whether it goes in stages."""
        merger, first = self._merging.merger, self._held[0]
        wants_stages = self._corrects or _bytes(self._groups) > _SMALL_STATISTICS
        if not (wants_stages or merger.weighs or merger.of != "units"):
            return False
        example = small_example(self._model, first, self._calibration.forward)
        run = partial(self._calibration.run, example)
        if merger.of != "units":
            sizes: dict[Tensor, int] = {parameter: parameter.numel() for parameter in self._model.parameters()}
            if merger.of == "multiply_adds":
                sizes = multiply_adds(self._model, partial(self._calibration.run, first))
            self._budget = Budget(sizes, self._groups, merger, list(map(self._merging.first_width, self._groups)))
        if not wants_stages or self._averages or self._distributed:
            self._held += itertools.islice(stream, _BATCHES_FOR_GRADIENTS)
            return False
        members = [[part.module for part in (*group.producers, *group.readers)] for group in self._groups]
        self._blocks, stages = stages_of(self._model, members, lambda _: run())
        self._stages = {stop: [self._groups[index] for index in own] for stop, own in stages.items()}
        return self._hold(stream, self._activation_bytes(run) / _values(example))

    def _activation_bytes(self, run: Callable[[], object]) -> int:
        """A stage's targets, and the inputs of the original model and of the shrunk one."""
        sizes = Counter[Slice]()
        with self._calibration.hearing(_readers(self._groups), lambda r, heard: sizes.update({r: heard.output.nbytes})):
            run()
        return 3 * max(sum(sizes[reader] for reader in _readers(own)) for own in self._stages.values())

    def _hold(self, stream: Iterator[Any], bytes_a_value: float) -> bool:
        """Reads batches while there is room. Returns whether that was all of them."""
        room: float = min(max(_HELD_BYTES, _bytes(self._groups)), machine.memory() // 2)
        for batch in stream:
            self._held.append(batch)
            if (room := room - bytes_a_value * _values(batch) - sum(each.nbytes for each in tensors_in(batch))) < 0:
                return False
        return True

    def _at_once(self, batches: Iterable[Any]) -> list[Merged]:
        def measured(batches: Iterable[Any]) -> Statistics:
            passes, hold_out = self._shown(self._calibration.passes(batches)), self._merging.merger.budgeted
            return self._calibration.measure(self._groups, passes, hold_out, self._distributed)

        statistics, followers = measured(batches), []
        for average in self._averages:
            with swapped(average.pairs()):
                followers.append((average, measured(self._batches())))
        self._share_out([statistics])
        return self._merging.merge(statistics, followers)

    def _in_stages(self) -> list[Merged]:
        refits = len(self._stages) - 1 + len({reader.module for reader in _readers(self._groups)})
        self._bar.total = len(self._held) * (len(self._stages) * (1 + bool(self._budget)) + refits * self._corrects)
        surveyed = self._chain()
        self._share_out(self._measured(own, surveyed.passes(stop)) for stop, own in self._stages.items())
        del surveyed.outputs
        original, shrunk, reports = self._chain(), self._chain(), []
        for stop, own in self._stages.items():
            correction, passes = Correction(self._calibration, own), original.passes(stop)
            reports += self._merging.merge(
                self._measured(own, correction.recording(passes) if self._corrects else passes)
            )
            correction.apply(lambda: self._shown(shrunk.trials()), self._merging.outputs_left)
            if self._corrects and stop != max(self._stages):
                for run in self._shown(shrunk.passes(stop)):
                    run()
        order = [group.name for group in self._groups]
        return sorted(reports, key=lambda merged: order.index(merged.layer))

    def _chain(self) -> Chain:
        return Chain(self._blocks, lambda place: self._calibration.run(self._held[place]), len(self._held))

    def _measured(self, groups: Sequence[UnitGroup], passes: Passes) -> Statistics:
        self._bar.set_postfix_str(groups[0].name, refresh=False)
        return self._calibration.measure(groups, self._shown(passes), self._merging.merger.budgeted)

    def _share_out(self, measurements: Iterable[Statistics]) -> None:
        """Turns a budget for the whole model, if there is one, into widths."""
        if self._budget:
            errors = {
                group: self._budget.errors(group, self._merging.hidden(group, statistics))
                for statistics in measurements
                for group in self._groups
                if group.name in statistics
            }
            self._merging.merger = self._merging.merger.with_widths(self._budget.widths(errors))

    def _shown(self, passes: Passes) -> Passes:
        for run in passes:
            yield run
            self._bar.update()


def _progress_bar() -> tqdm:
    """Short work shows none. A log file keeps every refresh."""
    return tqdm(desc="Merging", unit=" batches", delay=5, mininterval=0.2 if sys.stderr.isatty() else 10)


def _readers(groups: Sequence[UnitGroup]) -> list[Slice]:
    return [reader for group in groups for reader in group.readers]


def _values(batch: Any) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(batch)))


def _bytes(groups: Sequence[UnitGroup]) -> int:
    return sum(8 * readings.width(group) ** 2 for group in groups)


def _require_memory(stages: Sequence[Sequence[UnitGroup]]) -> None:
    for groups in stages:
        widest = max(groups, key=readings.width)
        if (needed := 2 * _bytes(groups) + _WORKING_COPIES * _bytes([widest])) > (total := machine.memory()):
            raise InputError(
                f"Merging needs about {needed / 2**30:,.1f} GB of memory, and may use {total / 2**30:.1f} here. The "
                f"units of {widest.name} alone are {readings.width(widest):,} inputs of the next layer. Put it in "
                "`exclude`, or pass fewer batches, so that the layers can be measured in turn."
            )
