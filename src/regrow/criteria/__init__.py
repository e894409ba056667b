"""Criteria: how useful is each weight, or each unit?"""

from regrow.criteria.activity import Activity
from regrow.criteria.base import Criterion, Formula, Traced
from regrow.criteria.baselines import Activation, Gradient, Ideal, Magnitude, Random
from regrow.criteria.contribution import Adaptable, Contribution
from regrow.criteria.dropout import Dropout
from regrow.criteria.mixed import Mixed
from regrow.criteria.net_worth import NetWorth
from regrow.criteria.refit import Refit
from regrow.criteria.saliency import Saliency
from regrow.criteria.signed import Signed
from regrow.criteria.units import UnitCriterion

__all__ = [
    "Activation",
    "Activity",
    "Adaptable",
    "Contribution",
    "Criterion",
    "Dropout",
    "Formula",
    "Gradient",
    "Ideal",
    "Magnitude",
    "Mixed",
    "NetWorth",
    "Random",
    "Refit",
    "Saliency",
    "Signed",
    "Traced",
    "UnitCriterion",
]
