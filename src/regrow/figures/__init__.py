"""Plots, the papers' claims, and the report."""
