"""What a method has done."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("step", "layer", "kind", "removed", "added", "units")


class Events:
    """The latest `LIMIT` changes, one for each event and layer. Where seeds run together, they are the first seed's.

    `kind` is "weights" or "units"; `removed` and `added` count those that went and came; and `units` holds the
    indices that the removed units had.
    """

    LIMIT = 10_000

    def __init__(self) -> None:
        self._rows: deque[tuple[Any, ...]] = deque(maxlen=self.LIMIT)

    def add_weights(self, step: int, layer: str, removed: int, added: int) -> None:
        if removed or added:
            self._rows.append((step, layer, "weights", removed, added, ()))

    def add_units(self, step: int, layer: str, units: Sequence[int], replaced: bool) -> None:
        if units:
            self._rows.append((step, layer, "units", len(units), len(units) if replaced else 0, tuple(units)))

    def table(self) -> "pd.DataFrame":
        return table(self._rows)

    def state_dict(self) -> list[tuple[Any, ...]]:
        return list(self._rows)

    def load_state_dict(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows = deque(rows, maxlen=self.LIMIT)


def table(rows: Iterable[tuple[Any, ...]]) -> "pd.DataFrame":
    import pandas as pd  # Slow to load, and most runs never ask.

    return pd.DataFrame(sorted(rows, key=lambda row: row[0]), columns=COLUMNS)
