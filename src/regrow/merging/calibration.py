"""Runs a model on the data that it is merged by."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from regrow.errors import InputError
from regrow.merging import readings
from regrow.merging.moments import Moments, Sample
from regrow.models.batches import run_on_copy
from regrow.models.listening import Heard, hearing
from regrow.models.padding import Padding
from regrow.models.running import Forward, Passes, calibrating, call_on_inputs, on_device
from regrow.models.units.groups import Slice, UnitGroup

Statistics = dict[str, Sample]
"""By each group's name."""


class Calibration:
    def __init__(self, model: nn.Module, forward: Forward, groups: Sequence[UnitGroup]) -> None:
        self.model, self.forward = model, forward
        self.padding = Padding(model, (reader.module for group in groups for reader in group.readers))

    def run(self, batch: Any) -> object:
        with self.padding.of(batch := on_device(batch, next(self.model.parameters()).device)):
            return run_on_copy(self.model, batch, self.forward)

    def passes(self, batches: Iterable[Any]) -> Passes:
        return (partial(self.run, batch) for batch in batches)

    def present(self, reader: Slice, heard: Heard) -> Tensor | None:
        """False where the reader meets padding."""
        assert reader.wiring
        return None if reader.wiring.kernel else self.padding.present(heard.product.inputs)

    @contextmanager
    def hearing(self, readers: Iterable[Slice], listener: Callable[[Slice, Heard], Tensor | None]) -> Iterator[None]:
        def hear(reader: Slice, heard: Heard) -> Tensor | None:
            return listener(reader, heard) if readings.is_of(reader, heard) else None

        with ExitStack() as hooks:
            for reader in readers:
                hooks.enter_context(hearing(self.model, [reader.module], partial(hear, reader)))
            yield

    def measure(
        self, groups: Sequence[UnitGroup], passes: Passes, hold_out: bool = False, distributed: bool = False
    ) -> Statistics:
        """`hold_out` is for a merger with a budget."""
        firsts = {group: [readers[0] for readers in readings.readings(group)] for group in groups}
        moments = {reader: Moments(hold_out) for own in firsts.values() for reader in own}

        def hear(reader: Slice, heard: Heard) -> None:
            for rows in readings.rows_of(reader, heard):
                moments[reader].add(rows, self.present(reader, heard))

        with self.hearing(moments, hear):
            for run in passes:
                run()
        if unseen := [group.name for group, own in firsts.items() if not all(moments[each].records for each in own)]:
            raise InputError(f"No data reached {unseen[0]}. Pass batches and a `forward` that do, or `exclude` it.")
        return {
            group.name: readings.joined(group, [moments.pop(reader).statistics(distributed) for reader in own])
            for group, own in firsts.items()
        }


def measure(model: nn.Module, groups: Sequence[UnitGroup], batches: Iterable[Any]) -> Statistics:
    """In one pass, for any merger."""
    with calibrating(model):
        calibration = Calibration(model, call_on_inputs, groups)
        return calibration.measure(groups, calibration.passes(batches), hold_out=True)
