"""`BCAP` measures the inputs that training gives the model, however `training_step` makes them."""

import pytest
import torch
from helpers import fit
from models import Plain, batches, mlp, same_state
from torch.nn import functional
from torchmetrics import SumMetric

from regrow.callbacks import BCAP
from regrow.errors import InputError
from regrow.merging import Pairwise


class Scaling(Plain):
    def __init__(self):
        super().__init__(mlp())
        self.seen, self.losses, self.examples = 0, [], SumMetric()
        self.register_buffer("calls", torch.zeros(()))

    def inputs(self, batch):
        return 3 * batch[0] + 1

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.network(self.inputs(batch)), batch[1])
        self.seen += 1
        self.calls += 1
        self.losses.append(loss.detach())
        self.examples(len(batch[1]))
        self.log("count", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return loss


class InPlace(Scaling):
    def inputs(self, batch):
        return batch[0].mul_(3).add_(1)


class WithoutForward(Scaling):
    def forward(self, *_):
        raise NotImplementedError


def explicit(model, batch):
    return model.network(3 * batch[0] + 1)


def merged(model, **settings):
    torch.manual_seed(0)
    trainer = fit(model, BCAP(Pairwise(widths=[4, 3]), **settings), data=batches(), max_epochs=2)
    return model, trainer.callback_metrics["count"]


@pytest.mark.parametrize("kind", [Scaling, InPlace, WithoutForward])
def test_a_step_that_prepares_its_inputs_is_measured_on_those_and_leaves_no_trace(kind):
    (ours, count), (reference, expected) = merged(kind()), merged(Scaling(), forward=explicit)
    assert same_state(ours, reference)
    assert not same_state(ours, merged(Scaling(), forward=lambda model, batch: model(batch[0]))[0])
    steps = 2 * len(batches())
    assert (ours.seen, len(ours.losses), int(ours.calls), count) == (steps, steps, steps, expected)
    assert ours.examples.compute() == 2 * len(batches().dataset)
    assert "log" not in vars(ours)


def test_manual_optimization_must_say_how_such_a_batch_runs():
    class Manual(Scaling):
        automatic_optimization = False

    with pytest.raises(InputError, match=r"feeds the model otherwise.*Pass forward="):
        merged(Manual())
