"""The criteria that the thesis compares with (Shah 2023, section 2.4), and its ideal one."""

from torch import Tensor

from regrow.criteria.anchored import Anchored
from regrow.criteria.base import Criterion, Formula, Traced
from regrow.ops import random
from regrow.views import Needs, Term, View


class Random(Criterion):
    """A fresh uniform score for every weight at every event (Shah 2023, section 2.4).

    Example:
        >>> train(model, WeightPruner(Random(), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    def utility(self, trace: Tensor, view: View) -> Tensor:
        keys = random.keys(view.seeds, f"random utility at {view.stop}", view.device)
        return random.uniform(keys, 0, view.mask.shape[1])


class Magnitude(Criterion):
    """u = |w|, the size of the weight at the event (Shah 2023, section 2.4). It records nothing of training.

    Example:
        >>> train(model, WeightPruner(Magnitude(), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return view.weights.abs()


class Activation(Formula):
    """A trace of z = |w * x|, where x is the weight's input (Shah 2023, section 2.4).

    Args:
        decay: Of the trace `u <- decay * u + (1 - decay) * z`.

    Example:
        >>> train(model, WeightPruner(Activation(decay=0.9), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    terms = (Term("contribution", "abs"),)

    def anchored(self) -> Criterion:
        return Anchored(self, spares_outliers=True)


class Gradient(Formula):
    """A trace of z = |w * dL/dw|, for each example's own loss L and not the batch's (Shah 2023, section 2.4).

    Args:
        decay: Of the trace `u <- decay * u + (1 - decay) * z`.

    Example:
        >>> train(model, WeightPruner(Gradient(decay=0.9), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    terms = (Term("loss_change", "abs"),)

    def anchored(self) -> Criterion:
        return Anchored(self)


class Ideal(Traced):
    """A trace of z = |f - f with only w dropped|, summed over the outputs f (Shah 2023, Alg. 1).

    It takes a forward pass for every weight at every step, so it suits small networks only.

    Args:
        decay: Of the trace `u <- decay * u + (1 - decay) * z`.

    Example:
        >>> pruner = WeightPruner(Ideal(decay=0.9), every=1, sparsity=0.5, end=2, layers="2")
        >>> train(model, pruner, steps=2)["regrow/sparsity"]
        0.5
    """

    needs = Needs.REPLAY

    def window_sum(self, view: View) -> Tensor:
        return view.ablation_sum(self.decay)
