"""Finds a model's hidden units from a real run, as groups of slices of its parameters and buffers."""
