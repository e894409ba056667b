"""What the catalogue says about a figure."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from regrow.figures.claims import Arms, Claim
from regrow.figures.curves import curves

Draw = Callable[[Arms, str], Figure]


class Specification(NamedTuple):
    """A figure has the name of the experiment behind it."""

    title: str
    draw: Draw
    claims: Sequence[Claim]


def against_steps(*metrics: str, points: int = 200, log: bool = False) -> Draw:
    return lambda arms, title: curves(arms, metrics, title, points, log)
