import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUIET, fit
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from models import SHAPES, Plain, Watched, batches, convnet, mlp, same_state, transformer
from torch import nn

from regrow.callbacks import BCAP, Decorrelator, GenerateAndTest, Reinitializer, WeightPruner
from regrow.criteria import Activation, Adaptable, Dropout, Gradient, Magnitude, Mixed, Random, Refit
from regrow.errors import InputError
from regrow.estimators import AllPairs, RandomPairs
from regrow.generators import GradientGrowth, RandomGrowth, Screened
from regrow.merging import LeastSquares
from regrow.optimizers import Decorrelated, ShrinkAndPerturb

OPTIMIZERS = [
    (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (torch.optim.Adam, {"weight_decay": 0.1}),
    (torch.optim.AdamW, {"fused": True}),
]

METHODS = {
    "gradient": lambda: [WeightPruner(Gradient(0.9), every=3, amount=9, seed=1)],
    "rigl": lambda: [WeightPruner(Activation(0.9), every=3, amount=30, sparsity=0.5, growth=GradientGrowth(), seed=1)],
    "set": lambda: [WeightPruner(Mixed(0.2, 0.9, 0.9, 0.1), every=3, amount=30, growth=RandomGrowth(), seed=1)],
    "units": lambda: [
        GenerateAndTest(Activation(0.9), every=3, seed=1),
        Decorrelator(RandomPairs(9, 2, 0.5, 0.3), seed=1),
    ],
    "continual": lambda: [
        Decorrelator(AllPairs(0.5, 0.3), seed=1),
        GenerateAndTest(Adaptable(), rate=0.03, maturity=2, seed=1),
    ],
    "screened": lambda: [GenerateAndTest(Refit(0.9), Screened(10, 20), every=3, seed=1)],
    "both": lambda: [WeightPruner(Magnitude(), every=2, amount=9, seed=1), GenerateAndTest(Random(), every=3, seed=1)],
    "updates": lambda: [
        Decorrelated(2, every=2, anneal=0.5, seed=1),
        ShrinkAndPerturb(seed=1),
        Reinitializer(every=3, threshold=0.1, seed=1),
    ],
    "bcap": lambda: [BCAP(LeastSquares(budget=0.05), every=1)],
}


class AfterEachStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.action(trainer, pl_module)


def zeros(pruner):
    return sum(int((~mask).sum()) for mask in pruner.masks.values())


@pytest.mark.parametrize("make", [mlp, convnet, transformer])
@pytest.mark.parametrize(("optimizer", "settings"), OPTIMIZERS)
def test_pruned_weights_and_their_moments_stay_zero(make, optimizer, settings):
    model = Plain(make().to(memory_format=torch.channels_last), optimizer, **settings)
    pruner = WeightPruner(Dropout(0.1, 0.9), every=2, amount=40, sparsity=0.6)

    def check(trainer, model):
        for name, mask in pruner.masks.items():
            weight = model.get_parameter(name)
            assert torch.equal(weight != 0, mask)
            assert not any(
                moment[~mask].any() for moment in trainer.optimizers[0].state[weight].values() if moment.dim()
            )

    fit(model, pruner, AfterEachStep(check), data=batches(SHAPES[make]), max_epochs=5)
    assert zeros(pruner) == round(0.6 * sum(mask.numel() for mask in pruner.masks.values()))
    assert make is not transformer or not pruner.masks["network.0.self_attn.in_proj_weight"].all()


def test_magnitude_ranks_globally_or_by_layer():
    for scope in "global", "layer":
        model = Plain(mlp(), lr=0)
        before = [layer.weight.detach().abs().clone() for layer in model.network[::3]]
        fit(model, pruner := WeightPruner(Magnitude(), 1, 1000, 0.5, scope=scope), data=batches(), max_epochs=1)
        for weight, mask in zip(before, pruner.masks.values(), strict=True):
            pool = weight if scope == "layer" else torch.cat([each.flatten() for each in before])
            assert torch.equal(mask, weight > pool.median())


def test_the_cubic_schedule():
    pruner, counts = WeightPruner(Magnitude(), every=2, sparsity=0.8, start=4, end=10), []
    fit(Plain(mlp()), pruner, AfterEachStep(lambda *_: counts.append(zeros(pruner))), data=batches(), max_epochs=3)
    assert counts[1::2] == [0, *(round(152 * (1 - (1 - part / 4) ** 3)) for part in (1, 2, 3, 4)), 152]


def test_layers_are_chosen_by_name_or_type():
    for layers, names in [(nn.Conv2d, ["0", "3"]), (["network.8", "*.0"], ["0", "8"]), ("network", ["0", "3", "8"])]:
        fit(
            Plain(convnet()),
            pruner := WeightPruner(Magnitude(), 1, layers=layers),
            data=batches((2, 6, 6)),
            max_steps=1,
        )
        assert list(pruner.masks) == [f"network.{name}.weight" for name in names]
    with pytest.raises(InputError, match=r"head matches no layer.*network\.0, network\.3"):
        fit(Plain(mlp()), WeightPruner(Magnitude(), 1, layers="head"), data=batches(), max_steps=1)


def test_a_tied_weight_has_one_mask_and_counts_once():
    network = mlp(sizes=(10, 10, 10))
    network[3].weight = network[0].weight
    fit(Plain(network), pruner := WeightPruner(Gradient(), 1, 1000, 0.5), data=batches((10,)), max_epochs=1)
    assert (len(pruner.masks), zeros(pruner)) == (2, 65)
    assert network[3].weight is network[0].weight


def test_rigl_grows_where_the_gradient_is_largest_and_changes_nothing_else():
    model, data = Watched(mlp(nn.Tanh), torch.optim.Adam), batches()
    pruner = WeightPruner(Magnitude(), every=2, amount=1000, sparsity=0.5, growth=GradientGrowth(0.2), layers="*.3")
    weight, seen = model.network[3].weight, {}

    def note():
        seen["mask"], seen["weight"] = pruner.masks["network.3.weight"], weight.detach().clone()
        seen["moment"] = model.trainer.optimizers[0].state[weight]["exp_avg"].clone()

    model.after_update = note
    weight.register_hook(lambda gradient: seen.update(gradient=gradient.abs()))
    trainer = fit(model, pruner, data=data, max_epochs=1)
    mask = pruner.masks["network.3.weight"]
    grown, kept = mask & ~seen["mask"], mask & seen["mask"]
    assert (mask.sum(), grown.sum()) == (50, 10)
    assert seen["gradient"][grown].min() > seen["gradient"][~mask & ~seen["mask"]].max()
    assert torch.equal(weight, seen["weight"] * kept)
    assert torch.equal(trainer.optimizers[0].state[weight]["exp_avg"], seen["moment"] * kept)


@pytest.mark.parametrize("name", METHODS)
def test_saving_changes_nothing_and_a_resumed_run_is_exact(name, tmp_path):
    def run(*more, **settings):
        model = Plain(mlp(), torch.optim.Adam)
        fit(model, *METHODS[name](), *more, data=batches(), max_epochs=4, enable_checkpointing=bool(more), **settings)
        return model

    straight = run()
    assert same_state(run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)), straight)
    torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    assert same_state(run(ckpt_path=tmp_path / "epoch=1.ckpt"), straight)
    untouched = Plain(mlp(), torch.optim.Adam)
    fit(untouched, data=batches(), max_epochs=4)
    assert not same_state(untouched, straight)


@pytest.mark.parametrize("name", METHODS)
def test_copies_at_any_time_and_fit_test_fit(name):
    class Copying(Plain):
        def training_step(self, batch):
            loss = super().training_step(batch)
            for twin in copy.deepcopy(self.network), pickle.loads(pickle.dumps(self.network)):
                twin(batch[0])
            pickle.loads(pickle.dumps(copy.deepcopy(callbacks)))
            return loss

    straight, interrupted, callbacks = Plain(mlp()), Copying(mlp()), METHODS[name]()
    fit(straight, *METHODS[name](), data=batches(), max_epochs=4)
    fit(interrupted, *callbacks, data=batches(), max_epochs=2).test(interrupted, batches(), verbose=False)
    fit(interrupted, *callbacks, data=batches(), max_epochs=2)
    assert same_state(interrupted, straight)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in interrupted.modules())


@pytest.mark.parametrize("whole", [False, True], ids=["network", "module"])
@pytest.mark.parametrize("name", ["gradient", "set", "units"])
def test_a_compiled_model_is_treated_as_an_eager_one(name, whole):
    torch.compiler.reset()
    eager, network = Plain(mlp(nn.Tanh)), mlp(nn.Tanh)
    compiled = (
        torch.compile(Plain(network), backend="aot_eager")
        if whole
        else Plain(torch.compile(network, backend="aot_eager"))
    )
    compiled(torch.zeros(8, 6))  # A graph without hooks exists already.
    for model in eager, compiled:
        fit(model, *METHODS[name](), data=batches(), max_epochs=2)
    torch.testing.assert_close(network.state_dict(), eager.network.state_dict())


def test_ddp_ranks_agree_resume_and_equal_a_plain_loop(tmp_path):
    script = Path(__file__).with_name("ddp_script.py")
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=300)
    results = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert len(results[0]) == 4 * len(METHODS) - 2
    torch.testing.assert_close(*results, rtol=0, atol=0)
    for name in METHODS:
        torch.testing.assert_close(results[0][f"{name} resumed"], results[0][name], rtol=0, atol=0)
    for name in METHODS.keys() - {"bcap"}:
        torch.testing.assert_close(results[0][f"{name} attached"], results[0][f"{name} accumulated"], rtol=0, atol=0)


def test_what_cannot_work_is_refused_before_training():
    for callback, settings, advice in [
        (WeightPruner(Magnitude(), 1), {"strategy": ModelParallelStrategy()}, "strategy='ddp'"),
        (BCAP(every=1), {"strategy": "ddp", "devices": 2}, "devices=1"),
    ]:
        with pytest.raises(InputError, match=advice):
            callback.setup(Trainer(accelerator="cpu", **QUIET, **settings), Plain(mlp()), "fit")
    with pytest.raises(InputError, match="cannot follow layers that shrink"):
        fit(Plain(mlp()), BCAP(every=1), WeightPruner(Magnitude(), 1), data=batches(), max_epochs=1)
