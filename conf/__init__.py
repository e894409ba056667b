"""Hydra config groups, installed as `regrow.conf`."""
