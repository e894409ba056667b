"""Data sets and seeded streams."""
