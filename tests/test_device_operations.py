"""Each operation that a run dispatches must be in torch's own table for CUDA and for MPS, and may be deterministic."""

import functools
from importlib.resources import files

import pytest
import torch
import yaml
from helpers import fit
from models import Plain, batches, convnet, mlp
from test_accelerator import RUNS
from test_layer_kinds import KINDS
from test_model_pruning import METHODS
from torch.utils._python_dispatch import TorchDispatchMode

import regrow
from regrow import criteria
from regrow.callbacks import BCAP, GenerateAndTest, WeightPruner
from regrow.data.classification import Iris
from regrow.models import export
from regrow.ops import use_kernels
from regrow.tasks import Classifier, PermutedMnist, SlowRegression

NOT_DETERMINISTIC = {"put", "put_", "histc", "median.dim", "nanmedian.dim"}
"""They raise on CUDA under `torch.use_deterministic_algorithms`."""


@functools.cache
def table():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def runs_on(device, name):
    entry = table()[name]
    keys = {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}
    keys |= {"CUDA"} if "ufunc_inner_loop" in entry else set()
    if device in keys or any(key.startswith("Composite") for key in keys):
        return True
    return runs_on(device, entry["structured_delegate"]) if "structured_delegate" in entry else not keys


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.launches = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "aten":
            self.names.add(operation.__name__.removesuffix(".default"))
            self.launches += not operation.is_view
        return operation(*args, **(kwargs or {}))


def faults(work, plain=lambda: None):
    """Beyond those of `plain`, for which torch has picked the CPU's own convolutions and the like."""
    with Operations() as theirs:
        plain()
    with use_kernels(False), Operations() as ours:
        work()
    names = (ours.names - theirs.names) & table().keys()
    assert names
    missing = {f"{name} on {device}" for name in names for device in ("CUDA", "MPS") if not runs_on(device, name)}
    return missing | (names & NOT_DETERMINISTIC)


def test_the_check_notices():
    def work():
        torch.ones(3).put_(torch.tensor([0]), torch.ones(1)).median(dim=0)

    assert faults(work) >= {"put_", "median.dim"}
    assert not runs_on("MPS", "mkldnn_rnn_layer")


@pytest.mark.parametrize("name", RUNS)
def test_a_streaming_task(name):
    parts = RUNS[name]()
    assert not faults(lambda: fit(*parts))


def test_the_tasks_on_data(data_dir):
    permuted = PermutedMnist([0], 60, data_dir=data_dir, hidden=[8])
    assert not faults(lambda: fit(permuted, GenerateAndTest(criteria.Contribution(), rate=0.01, maturity=9)))
    classifier = Classifier([0], Iris(), torch.optim.Adam, 0.01, epochs=1, dropout=0.1, drop_connect=0.1)
    assert not faults(lambda: fit(classifier, BCAP()))


def test_the_plasticity_tasks_take_few_launches_a_step(data_dir):
    permuted = PermutedMnist([0], 800, data_dir=data_dir, hidden=[20] * 3, lr=1e-3)
    for task, most in (SlowRegression([0, 1], 1000), 9), (permuted, 21):
        with use_kernels(False), Operations() as operations:
            fit(task)
        assert operations.launches / task.steps < most


@pytest.mark.parametrize("name", METHODS)
def test_a_callback(name):
    def train(*callbacks):
        fit(Plain(mlp(), momentum=0.9), *callbacks, data=batches(), max_epochs=2)

    assert not faults(lambda: train(*METHODS[name]()), train)


def steps(network, x, *callbacks):
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    with regrow.attach(network, optimizer, *callbacks) if callbacks else torch.enable_grad():
        for _ in range(2):
            network(x).square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize("name", ["transposed, grouped, dilated", "cross-attention", "gru", "tied embedding"])
def test_each_criterion_on_a_kind_of_layer(name):
    make, shape = KINDS[name]
    x = torch.randn(5, *shape) if shape else torch.randint(7, (5, 6))

    def work():
        for criterion in criteria.Activation(), criteria.Dropout(), criteria.Signed(), criteria.Signed(labels=False):
            steps(make(), x, WeightPruner(criterion, 1, sparsity=0.5, end=2, layers=None if shape else "table"))

    assert not faults(work, lambda: steps(make(), x))


def test_channels_one_shot_and_export():
    x = torch.randn(8, 2, 6, 6)

    def work():
        steps(network := convnet(), x, GenerateAndTest(criteria.Contribution(), every=2, share=0.2))
        export(network, x)
        regrow.prune_weights(network, [x], criteria.Activation(), 0.55)
        regrow.prune_weights(network, [x], criteria.Activation(), pattern="1:2", exclude="8")

    assert not faults(work, lambda: (steps(convnet(), x), convnet().eval()(x)))
