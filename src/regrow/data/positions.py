"""The batches of a streaming task, which makes its own data."""

from collections.abc import Callable, Iterator


class Positions:
    """Yields the step at which the task stands until it has taken them all, so a resumed task carries straight on."""

    def __init__(self, position: Callable[[], int], steps: int) -> None:
        self._position, self._steps = position, steps

    def __len__(self) -> int:
        """An upper bound. Without a length, Lightning would fetch a batch before the last one has run."""
        return self._steps

    def __iter__(self) -> Iterator[int]:
        while (start := self._position()) < self._steps:
            yield start
