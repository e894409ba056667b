"""A stream cut into windows, each of which is one Lightning batch."""

from collections.abc import Callable, Iterator


class Windows:
    """Yields ranges of steps. Each begins where the task stands, so a resumed task carries straight on."""

    def __init__(self, position: Callable[[], int], next_stop: Callable[[int], int], steps: int) -> None:
        self._position, self._next_stop, self._steps = position, next_stop, steps

    def __len__(self) -> int:
        """An upper bound. Without a length, Lightning would fetch a window before the last one's event."""
        return self._steps

    def __iter__(self) -> Iterator[range]:
        while (start := self._position()) < self._steps:
            yield range(start, min(self._next_stop(start), self._steps))
