"""The narrow interfaces through which the methods see a network."""

from regrow.views.base import View
from regrow.views.units import Units

__all__ = ["Units", "View"]
