"""Running averages of the weights follow pruning, replacement and merging."""

import copy

import pytest
import torch
from helpers import fit
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from models import Plain, batches, convnet, mlp, same_state
from test_model_pruning import METHODS
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow
from regrow.callbacks import BCAP, GenerateAndTest, WeightPruner
from regrow.criteria import Contribution, Magnitude
from regrow.errors import InputError
from regrow.merging import LeastSquares, Pairwise, merge_units
from regrow.models import load

AVERAGES = {
    "ema": lambda: EMAWeightAveraging(decay=0.99),
    "swa": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=2),
}


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("order", [1, -1])
def test_the_final_model_and_its_checkpoint_have_the_masks(name, order, tmp_path):
    pruner, saver = WeightPruner(Magnitude(), every=4, sparsity=0.8, end=12), ModelCheckpoint(tmp_path, "last")
    callbacks = [pruner, AVERAGES[name]()][::order]
    fit(model := Plain(mlp()), *callbacks, saver, data=batches(), max_epochs=4, enable_checkpointing=True)
    for final in model, load(tmp_path / "last.ckpt", Plain(mlp())):
        assert all(torch.equal(final.get_parameter(key) != 0, mask) for key, mask in pruner.masks.items())
    assert sum(int((~mask).sum()) for mask in pruner.masks.values()) == 152


@pytest.mark.parametrize("name", METHODS)
def test_an_average_that_never_moves_still_gets_each_change(name):
    """With a learning rate of 0, events are all that change the model, so its average must stay equal to it."""
    average = EMAWeightAveraging(decay=1.0)
    fit(averaged := Plain(mlp(), lr=0), average, *METHODS[name](), data=batches(), max_epochs=3)
    fit(alone := Plain(mlp(), lr=0), *METHODS[name](), data=batches(), max_epochs=3)
    assert not same_state(alone, Plain(mlp()))
    torch.testing.assert_close(averaged.state_dict(), alone.state_dict())


@pytest.mark.parametrize("name", METHODS)
def test_a_run_beside_an_ema_resumes_to_the_same_bits(name, tmp_path):
    def run(**settings):
        callbacks = EMAWeightAveraging(decay=0.9), *METHODS[name](), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        fit(model := Plain(mlp()), *callbacks, data=batches(), max_epochs=4, enable_checkpointing=True, **settings)
        return model

    assert same_state(run(), run(ckpt_path=tmp_path / "epoch=1.ckpt"))


def test_a_given_average_and_one_inside_the_model_get_the_new_channels():
    model = nn.ModuleDict({"twin": convnet().requires_grad_(False), "network": convnet()})
    model.twin[0].weight += 1
    model["average"], given = AveragedModel(model.network), copy.deepcopy(model.network)
    optimizer, twin = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.twin)
    with regrow.attach(model, optimizer, GenerateAndTest(Contribution(), every=1), averages=given) as run:
        model.network(torch.randn(4, 2, 6, 6)).square().sum().backward()
        optimizer.step()
    assert run.history.layer.tolist() == ["network.0", "network.3"]
    new = list(run.history.set_index("layer").units["network.0"])
    for average in given, model.average.module:
        assert torch.equal(average[0].weight[new], model.network[0].weight[new])
        assert not average[3].weight[:, new].any()
    assert same_state(model.twin, twin)
    with pytest.raises(InputError, match="a copy of no module"):
        regrow.attach(model, optimizer, WeightPruner(Magnitude(), 1), averages=mlp())


def test_an_average_is_refitted_on_its_own_activations():
    """Unit 1 copies unit 0 in the model, and twice unit 2 in the average."""
    network, average, x = mlp(sizes=(6, 10)), mlp(sizes=(6, 10)), torch.randn(9, 6)
    for model, source, factor in (network, 0, 1), (average, 2, 2):
        model[0].weight.data[1], model[0].bias.data[1] = (
            factor * model[0].weight[source],
            factor * model[0].bias[source],
        )
    network[3].weight.data[:, 1] *= 1e-3
    expected = average(x)
    merge_units(network, iter(batches(count=256)), LeastSquares(widths=[9]), averages=[average])
    assert average[0].out_features == 9
    torch.testing.assert_close(average(x), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("when", [{}, {"start": 2}])
def test_the_averaged_model_ends_merged(name, when):
    model = Plain(mlp())
    fit(model, BCAP(Pairwise(widths=[6, 5]), **when), AVERAGES[name](), data=batches(), max_epochs=4)
    assert model.network[3].weight.shape == (5, 6)
