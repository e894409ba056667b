"""When events happen."""

from fractions import Fraction

import numpy as np
import numpy.typing as npt

from regrow.errors import InputError, fraction, whole


def too_late(first: int, steps: int, advice: str) -> str | None:
    """The shortfall of a method whose `first` event lies past the run's `steps`."""
    return f"never acts: its first event is at step {first:,} of {steps:,}. {advice}." if first > steps else None


class Periodic:
    """Events after `start` steps and then every `every` steps. With no `start`, the first is after `every`."""

    def __init__(self, every: int, start: int | None = None) -> None:
        self.every = whole("every", every)
        self.first = (0 if start is None else whole("start", start, least=0)) or self.every

    def count(self, step: int) -> int:
        """The events up to and including `step`."""
        return max(0, (step - self.first) // self.every + 1)

    def due(self, step: int) -> bool:
        return self.count(step) > self.count(step - 1)

    def next_event(self, step: int) -> int:
        return self.first + self.count(step) * self.every

    def is_among_last(self, step: int, steps: int) -> bool:
        """Whether the window that ends at `step` has any of the last `steps` before an event."""
        return self.next_event(step - 1) - step < steps


class Sparsity(Periodic):
    """How many weights are gone after each event: `amount` more each time, up to the share `target`.

    With `end`, the count instead rises along a cubic (Zhu and Gupta, 2017), from 0 one period before the first
    event to `target` at the last event that is not after `end`. An `amount` of None is 1, or with `at_once` all.
    """

    def __init__(
        self,
        every: int,
        start: int | None,
        amount: int | None,
        target: float | None,
        end: int | None,
        at_once: bool = False,
    ) -> None:
        super().__init__(every, start)
        self.amount = 1 if amount is None else whole("amount", amount, least=0)
        self.at_once = at_once and amount is None
        self.target = None if target is None else fraction("sparsity", target, zero=True, one=True)
        self.end = None if end is None else whole("end", end, least=self.first)
        if self.target is not None and not self.amount:
            raise InputError("With amount=0 nothing is pruned, so no sparsity is reached. Leave out one of them.")
        if self.end and (self.target is None or self.amount != 1):
            raise InputError("A cubic schedule, which `end` asks for, takes `sparsity` and no `amount`.")

    def most(self, total: int) -> int:
        return total if self.target is None else round(self.target * total)

    def removed(self, step: int, most: int, gone: int, own: int) -> int:
        """Of the `most` that may go, `gone` have, `own` of them by this schedule. It carries on from the rest."""
        others = gone - own
        if self.end:
            others, left = max(0, others), 1 - min(1, self.count(step) / self.count(self.end))
            return others + round((most - others) * (1 - left**3)) if others < most else most
        return min(most, others + (most if self.at_once else self.amount) * self.count(step))


class Rate:
    """Each mature unit earns `rate` of a replacement a step, and fractions carry over (Dohare et al., 2024).

    `matures` holds the step after which each unit counts. Credit is kept in whole unit-steps, so it is exact.
    """

    def __init__(self, rate: float) -> None:
        self.rate = Fraction(str(fraction("rate", rate)))

    @staticmethod
    def earned(matures: npt.NDArray[np.int64], start: int, stop: int) -> int:
        return int(np.maximum(stop - np.maximum(matures, start), 0).sum())

    def owed(self, credit: int) -> int:
        return credit * self.rate.numerator // self.rate.denominator

    def next_event(self, matures: npt.NDArray[np.int64], credit: int, step: int) -> int:
        needed = -(-(self.owed(credit) + 1) * self.rate.denominator // self.rate.numerator) - credit
        # With the k units that mature first counting, the credit is k * stop less the sum of their starts.
        starts = np.sort(np.maximum(matures, step))
        return int((-(-(needed + starts.cumsum()) // np.arange(1, len(starts) + 1))).min())
