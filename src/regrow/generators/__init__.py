"""Generators: where do new units and weights come from?"""

from regrow.generators.features import Generator, Screened
from regrow.generators.weights import GradientGrowth, Growth, RandomGrowth

__all__ = ["Generator", "GradientGrowth", "Growth", "RandomGrowth", "Screened"]
