"""Criteria: how useful is each weight?"""

from regrow.criteria.base import Criterion, Traced
from regrow.criteria.baselines import Activation, Gradient, Ideal, Magnitude, Random
from regrow.criteria.dropout import Dropout

__all__ = ["Activation", "Criterion", "Dropout", "Gradient", "Ideal", "Magnitude", "Random", "Traced"]
