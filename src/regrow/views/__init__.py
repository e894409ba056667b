"""The narrow interfaces through which the methods see a network."""

from regrow.views.network import Choice, Needs, Network, Part
from regrow.views.state import Field
from regrow.views.terms import Term
from regrow.views.units import Units
from regrow.views.view import View

__all__ = ["Choice", "Field", "Needs", "Network", "Part", "Term", "Units", "View"]
