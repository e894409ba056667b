"""Generators of new units."""

from torch import Tensor

from regrow.views import Units, View
from regrow.views.units import State


class Generator:
    """Draws new units as the layer's first ones were drawn. A subclass may look at the past instead."""

    version = 1

    def initial(self, units: Units, view: View) -> State:
        return {}

    def observe(self, state: State, units: Units, view: View) -> None:
        """Notes what `generate` will need from the window."""

    def generate(self, state: State, units: Units, chosen: Tensor, keys: Tensor) -> Tensor:
        """[S, n, fan-in] incoming weights for the successors of `chosen` [S, n]."""
        return units.draw(keys, chosen.shape[1])
