"""A criterion that sees when one removal undoes the damage of others, an open problem of Shah 2023, chapter 7."""

from regrow.criteria.base import Formula
from regrow.errors import flag, positive
from regrow.views import Needs, Term, View


class Signed(Formula):
    """A trace of z = g + curvature * s^2, a second-order estimate of what an example's loss L gains without w.

    g = -w * dL/dw is the first-order change in the loss, and s = g / |dL/df| the change in the network's outputs f
    that causes it. For the squared error that is 2 * (f - y) * s + curvature * s^2, which at curvature 1 is the change
    in the error. Unlike Optimal Brain Damage (LeCun, Denker and Solla, 1989) it keeps the signed first term.

    Args:
        decay: Of the trace `u <- decay * u + (1 - decay) * z`. Keep it slow, or noise decides.
        curvature: Raise it if many weights go at once or in quick succession, for which the first term goes stale.
        labels: If false, L is the squared distance from the unpruned network's outputs. A network that learns is
            its own unpruned one, so g is 0, and s is taken along a random direction by one more pass.

    Example:
        >>> train(model, WeightPruner(Signed(decay=0.9), every=1, amount=4))["regrow/sparsity"]
        0.5
    """

    def __init__(self, decay: float = 0.999, curvature: float = 3.0, labels: bool = True) -> None:
        super().__init__(decay)
        self.curvature, self.labels = positive("curvature", curvature), flag("labels", labels)
        self.terms = Term("loss_change"), Term("output_change", "square", self.curvature)

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return super().needs if self.labels else Needs.REPLAY

    def seen(self, view: View) -> View:
        return view if self.labels else view.against_unpruned()
