"""Slow, obvious float64 versions of the methods, one step at a time. They share only the random draws."""
