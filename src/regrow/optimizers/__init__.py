"""Callbacks that change each update, so that a network keeps its ability to learn."""

from regrow.optimizers.baselines import UPGD, Adam, L2Init, ShrinkAndPerturb, WeightClipping
from regrow.optimizers.decorrelated import Decorrelated

__all__ = ["UPGD", "Adam", "Decorrelated", "L2Init", "ShrinkAndPerturb", "WeightClipping"]
