"""Removal of hidden units whose work others can take over: BCAP (Brantley 2016) and least squares."""

from regrow.merging.angles import Grouped, Pairwise
from regrow.merging.applying import Merged
from regrow.merging.merger import Merger
from regrow.merging.model import merge_units
from regrow.merging.refit import LeastSquares, WeightNorm

__all__ = ["Grouped", "LeastSquares", "Merged", "Merger", "Pairwise", "WeightNorm", "merge_units"]
