"""Generators: where do new units and weights come from?"""

from regrow.generators.features import Generator

__all__ = ["Generator"]
