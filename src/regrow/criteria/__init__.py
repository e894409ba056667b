"""Criteria: how useful is each weight, or each unit?"""

from regrow.criteria.base import Criterion, Traced
from regrow.criteria.baselines import Activation, Gradient, Ideal, Magnitude, Random
from regrow.criteria.beyond import Mixed, Signed
from regrow.criteria.dropout import Dropout
from regrow.criteria.units import Adaptable, Contribution, Refit, UnitCriterion

__all__ = [
    "Activation",
    "Adaptable",
    "Contribution",
    "Criterion",
    "Dropout",
    "Gradient",
    "Ideal",
    "Magnitude",
    "Mixed",
    "Random",
    "Refit",
    "Signed",
    "Traced",
    "UnitCriterion",
]
