"""Makes a criterion that judges each weight alone safe for the removal of many."""

import torch
from torch import Tensor

from regrow.criteria.base import Criterion
from regrow.views import Field, View

_POWER = 0.15
_WIDEST_RATIO = 100.0
_OUTLIER = 2.0
_STEPS_TO_HALF_POWER = 10


class Anchored(Criterion):
    """u = |w| * r^b, where r is the criterion's size of a weight over |w|, relative to that ratio in its layer.

    The harm of many removals is not the sum of each one's: they strip the quiet inputs and layers bare, and a few
    batches say little of rare examples. So the criterion only adjusts |w|, by a factor of at most 2, and each layer's
    scores keep the sum of its |w|. The power b grows with the steps seen. No score depends on the scale of the sizes.

    With `spares_outliers`, a score with r > 2 is also multiplied by r / 2. A language model depends on its few very
    large inputs. Sizes from gradients are too noisy for that.
    """

    def __init__(self, criterion: Criterion, spares_outliers: bool = False) -> None:
        criterion.require_plain_utility("Anchored", "Leave it unanchored, or give its scores in `utility`.")
        self.criterion, self.needs, self.spares_outliers = criterion, criterion.needs, spares_outliers

    def initial(self, view: View) -> Tensor | Field | None:
        return self.criterion.initial(view)

    def observe(self, trace: Tensor, view: View) -> None:
        self.criterion.observe(trace, view)

    def sizes(self, trace: Tensor, view: View) -> Tensor:
        """[S, W] estimates of each weight's effect, which are proportional to |w| if all else is equal."""
        return self.criterion.utility(trace, view)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        scores = view.weights.abs()
        sizes = self.sizes(trace, view).to(scores.dtype) * view.mask
        for magnitudes, own in zip(view.split(scores), view.split(sizes), strict=True):
            ratios = _with_sum_of(own, magnitudes).div_(magnitudes).nan_to_num_(1)
            factors = ratios.clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO).log_().mul_(_power(view)).exp_()
            magnitudes.copy_(_with_sum_of(factors.mul_(magnitudes), magnitudes))
            if self.spares_outliers:
                magnitudes.mul_(ratios.div_(_OUTLIER).clamp_(min=1))
        return scores

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return self.criterion.mass(ages, view) ** _power(view)


def _power(view: View) -> float:
    return _POWER * view.stop / (view.stop + _STEPS_TO_HALF_POWER)


def _with_sum_of(values: Tensor, magnitudes: Tensor) -> Tensor:
    """Both are [S, outputs, inputs]. Values that say nothing, being all 0 or not finite, become the magnitudes."""
    scale = magnitudes.sum(dim=(1, 2), keepdim=True) / values.sum(dim=(1, 2), keepdim=True)
    return torch.where(scale.isfinite() & (scale > 0), values * scale, magnitudes)
