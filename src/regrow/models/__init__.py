"""Reading and changing anyone's torch model: its layers, their coupling, surgery, export and loading."""

from regrow.models.export import export
from regrow.models.loading import load

__all__ = ["export", "load"]
