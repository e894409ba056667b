"""The methods, as Lightning Callbacks."""

from regrow.callbacks.decorrelator import Decorrelator
from regrow.callbacks.generate_and_test import GenerateAndTest
from regrow.callbacks.weight_pruner import WeightPruner

__all__ = ["Decorrelator", "GenerateAndTest", "WeightPruner"]
