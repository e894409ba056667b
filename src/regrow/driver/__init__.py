"""Runs the engine on anyone's torch model, from the model's and the optimizers' own hooks."""

from regrow.driver.driver import Driver

__all__ = ["Driver"]
