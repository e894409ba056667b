"""On a real CUDA device, against the CPU. Skipped without one."""

from dataclasses import replace

import hub
import numpy as np
import pytest
import torch
from commands import PERMUTED
from helpers import fit, small_data
from models import SHAPES, Plain, batches, convnet, mlp, same_state, transformer
from test_accelerator import RUNS
from test_graphs import REPLAYED, same_weights
from test_jobs import JOBS, same_bits
from test_model_pruning import METHODS, zeros
from test_optimizers import RULES

from regrow import criteria, optimizers
from regrow.callbacks import WeightPruner
from regrow.merging import LeastSquares, merge_units
from regrow.ops import mlp as networks
from regrow.ops.online import Descent
from regrow.ops.perceptron import Perceptron

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = {"accelerator": "gpu", "devices": 1}
LINES = JOBS | {
    "decorrelated": f"{PERMUTED} optimizer=decorrelated optimizer.every=60",
    "upgd": f"{PERMUTED} optimizer=upgd",
    "rewiring": "task=multi_mnist task.tasks=2 steps=1200 task.log_every=300 schedule.every=300",
}


@pytest.mark.parametrize("name", RUNS)
def test_a_streaming_task_equals_the_kernels(name):
    there, here = RUNS[name](), RUNS[name]()
    fit(*there, **GPU)
    fit(*here)
    np.testing.assert_allclose(there[0].history.values(), here[0].history.values(), 2e-3)


@pytest.mark.parametrize("outputs", [1, 4])
def test_replayed_steps_equal_the_kernels_as_windows_and_settings_change(outputs):
    torch.manual_seed(0)
    network = Perceptron((7, 6, 5, outputs), "tanh")
    here = torch.zeros(3, network.size)
    for weights, _ in network.layers(here):
        weights.normal_(std=0.3)
    there = here.cuda()
    for steps, lr, l2 in (110, 0.02, 0), (3, 0.02, 0), (50, 0.02, 0), (60, 0.01, 0.1), (60, 0.02, 0):
        x, y = torch.randn(3, steps, 7), torch.randn(3, steps) if outputs == 1 else torch.randint(4, (3, steps))
        descent = Descent(network, lr, l2)
        expected, found = descent.run(here, x, y), descent.run(there, x.cuda(), y.cuda())
        torch.testing.assert_close((there, *found[:3]), (here, *expected[:3]), rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replayed_fit_equals_the_kernels(data_dir, name):
    there, here = REPLAYED[name](data_dir), REPLAYED[name](data_dir)
    fit(*there, **GPU)
    fit(*here)
    same_weights(there[0], here[0])


def test_replayed_batches_equal_the_kernels_on_one_data_set_after_another():
    torch.manual_seed(0)
    sizes, here = (9, 6, 1), torch.randn(3, 60) / 3
    there, data = here.cuda(), small_data(9).train
    for own in data, replace(data, labels=1 - data.labels):
        picks = torch.randint(len(own), (3, 333))
        networks.train(here, sizes, own, picks, 4, 0.1)
        networks.train(there, sizes, own.to(there.device), picks.cuda(), 4, 0.1)
        torch.testing.assert_close(there.cpu(), here, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", METHODS)
def test_a_callback_changes_a_users_model_as_on_the_cpu(name):
    there, here = Plain(mlp(torch.nn.Tanh), momentum=0.9), Plain(mlp(torch.nn.Tanh), momentum=0.9)
    fit(there, *METHODS[name](), data=batches(), max_epochs=3, **GPU)
    fit(here, *METHODS[name](), data=batches(), max_epochs=3)
    torch.testing.assert_close(there.state_dict(), here.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in RULES if name != "Adam"])
def test_a_rule_changes_a_convolutional_model_as_on_the_cpu(name):
    there, here = Plain(convnet().double()), Plain(convnet().double())
    data = [(x.double(), y) for x, y in batches(SHAPES[convnet])]
    for model, device in (there, GPU), (here, {}):
        torch.manual_seed(0)
        model.network[7].p = 0  # Each device has its own draws for dropout.
        rule = getattr(optimizers, name)(**RULES[name] | ({"every": 3} if name == "Decorrelated" else {}))
        fit(model, rule, data=data, max_epochs=2, **device)
    torch.testing.assert_close(there.state_dict(), here.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", METHODS)
def test_a_callback_acts_in_mixed_precision(name, precision):
    treated, untreated = Plain(mlp(dropout=0.1)), Plain(mlp(dropout=0.1))
    for model, callbacks in (treated, METHODS[name]()), (untreated, []):
        torch.manual_seed(0)
        fit(model, *callbacks, data=batches(), max_epochs=4, precision=precision, **GPU)
    assert all(parameter.isfinite().all() for parameter in treated.parameters())
    assert not same_state(treated, untreated)


@pytest.mark.parametrize("make", [convnet, transformer])
@pytest.mark.parametrize("criterion", [criteria.Dropout(0.1), criteria.Gradient(), criteria.Signed(labels=False)])
def test_watching_leaves_training_as_it_was_and_pruning_reaches_its_target(make, criterion):
    layers, models = "*linear?" if make is transformer else None, [Plain(make()) for _ in range(3)]
    pruner = WeightPruner(criterion, 2, 1000, 0.5, layers=layers)
    for model, callbacks in zip(models, ([], [WeightPruner(criterion, 1000, layers=layers)], [pruner]), strict=True):
        torch.manual_seed(0)
        fit(model, *callbacks, data=batches(SHAPES[make]), max_epochs=2, **GPU)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=1e-3, atol=1e-4)
    assert zeros(pruner) == sum(mask.numel() for mask in pruner.masks.values()) // 2


@pytest.mark.parametrize("name", ["Llama", "DistilBERT"])
def test_a_pretrained_model_shrinks_as_on_the_cpu(name):
    there, here, data = hub.build(name).double().cuda(), hub.build(name).double(), hub.batches(name)
    for model in there, here:
        merge_units(
            model, data, LeastSquares(share=0.2, of="multiply_adds"), ["*.mlp", "*attn"] if name == "Llama" else None
        )
    torch.testing.assert_close(there.state_dict(), here.state_dict(), rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("name", LINES)
def test_a_deterministic_job_resumes_to_the_same_bits(regrow, name):
    line = f"{LINES[name]} runs=2 trainer.accelerator=gpu +trainer.deterministic=true"
    whole, parted = regrow.result(line), regrow.elsewhere("parted")
    parted.interrupt(line, whole.metrics.step.max() * 0.55)
    same_bits(parted.result(line).metrics, whole.metrics)
    assert whole.provenance["hardware"]["device"] == torch.cuda.get_device_name()
    torch.use_deterministic_algorithms(False)


def test_a_job_past_the_devices_memory_is_refused(regrow):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
    try:
        assert "Seeds can be run in parts" in regrow.refusal("runs=100 steps=1e4 trainer.accelerator=gpu")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
