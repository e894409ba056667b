"""When events happen."""

from regrow.errors import whole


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
