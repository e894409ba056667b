"""Prunes a trained model in one shot, from a few batches and with no training."""

from regrow.oneshot.pruning import prune_weights

__all__ = ["prune_weights"]
