"""The methods, as Lightning Callbacks."""

from regrow.callbacks.bcap import BCAP
from regrow.callbacks.decorrelator import Decorrelator
from regrow.callbacks.deep_r import DeepR
from regrow.callbacks.generate_and_test import GenerateAndTest
from regrow.callbacks.reinitializer import Reinitializer
from regrow.callbacks.weight_pruner import WeightPruner

__all__ = ["BCAP", "Decorrelator", "DeepR", "GenerateAndTest", "Reinitializer", "WeightPruner"]
