"""Estimators: how correlated are pairs of features?"""

from regrow.estimators.correlation import AllPairs, Estimator, RandomPairs

__all__ = ["AllPairs", "Estimator", "RandomPairs"]
