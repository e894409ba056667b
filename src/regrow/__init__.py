"""Prune and regrow neural networks while they learn."""
