"""Reading and changing anyone's torch model: its layers, their units, surgery, export and loading."""

from regrow.models.export import export
from regrow.models.layers import Group
from regrow.models.loading import load

__all__ = ["Group", "export", "load"]
