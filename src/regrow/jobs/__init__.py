"""Runs one resolved config to a results folder: checks, identity, checkpoints and reporting."""
