"""Generators: where do new units and weights come from?"""

from regrow.generators.features import Generator, Screened
from regrow.generators.weights import CorrelationGrowth, GradientGrowth, Growth, RandomGrowth

__all__ = ["CorrelationGrowth", "Generator", "GradientGrowth", "Growth", "RandomGrowth", "Screened"]
