"""The streaming tasks on a made-up GPU, which has no float64 and refuses stray CPU tensors."""

import numpy as np
import pytest
import torch
from helpers import fit, small_data, small_prune_task
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from regrow import criteria, optimizers
from regrow.callbacks import Decorrelator, GenerateAndTest, Reinitializer, WeightPruner
from regrow.estimators import AllPairs, RandomPairs
from regrow.generators import CorrelationGrowth, RandomGrowth, Screened
from regrow.ops import use_kernels
from regrow.tasks import MnistTrain, SlowRegression, Synthetic

GPU, CPU = torch.device("mps"), torch.device("cpu")


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cpu = GPU, False


class MadeUpGpu(TorchFunctionMode):
    """The numbers stay in ordinary memory. A tensor's class says where it would be."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(isinstance(tensor, OnGpu) for tensor in tensors)
        assert not (there and name in ("numpy", "__array__")), "NumPy cannot read a GPU's memory"
        if name in ("to", "cpu"):
            places = [each.device if isinstance(each, torch.Tensor) else each for each in (*args, *kwargs.values())]
            there = name == "to" and [p for p in places if isinstance(p, torch.device)][-1] == GPU
            args, kwargs = tree_map(lambda x: CPU if isinstance(x, torch.device) else x, (args, kwargs))
        elif kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]) == GPU, CPU
        elif there and name not in ("copy_", "_has_compatible_shallow_copy_type"):
            if name in ("__getitem__", "__setitem__"):  # Indices may be on the CPU.
                tensors = [args[0], *(value for value in args[2:] if isinstance(value, torch.Tensor))]
            assert all(isinstance(t, OnGpu) or not t.dim() for t in tensors), f"{name} mixes devices"

        def placed(value):
            if not isinstance(value, torch.Tensor) or isinstance(value, OnGpu) == there:
                return value
            assert not (there and value.dtype == torch.float64), f"{name} makes float64"
            return value.as_subclass(OnGpu if there else torch.Tensor)

        result = function(*args, **kwargs)
        return result if name == "copy_" else tree_map(placed, result)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def synthetic():
    return Synthetic([0, 1], 600, 12, 7, normaliser_decay=0.98, maturity=100, log_every=200)


def pruning(criterion):
    return lambda: [small_prune_task([0, 1], 6, [5, 4], steps=200, log_every=50), WeightPruner(criterion, 50, 2)]


def plasticity(criterion):
    return [SlowRegression([0, 1], 200, log_every=100), GenerateAndTest(criterion, rate=0.01, maturity=9)]


def rewiring(criterion, growth):
    task = SlowRegression([0, 1], 60, log_every=30, hidden=[8], activation="tanh", connections=80)
    return [task, WeightPruner(criterion, 20, 0, scope="adaptive", growth=growth)]


RUNS = {
    "training": lambda: [MnistTrain([0, 1], small_data(9), epochs=2)],
    **{name: pruning(getattr(criteria, name)()) for name in ("Random", "Magnitude", "Activation", "Gradient")},
    **{name: pruning(getattr(criteria, name)()) for name in ("Ideal", "Dropout", "Mixed")},
    "Signed": pruning(criteria.Signed(labels=False)),
    "all pairs": lambda: [
        synthetic(),
        GenerateAndTest(criteria.Activation(), every=200, newborn="median"),
        Decorrelator(AllPairs(0.98)),
    ],
    "random pairs": lambda: [
        synthetic(),
        GenerateAndTest(criteria.Gradient(), every=200),
        Decorrelator(RandomPairs(9, 100, 0.98)),
    ],
    "screened": lambda: [synthetic(), GenerateAndTest(criteria.Refit(), Screened(), every=200)],
    "adaptable": lambda: [*plasticity(criteria.Adaptable()), Decorrelator(AllPairs())],
    "refit": lambda: plasticity(criteria.Refit()),
    "decorrelated": lambda: [*plasticity(criteria.Adaptable()), optimizers.Decorrelated(3, 50, anneal=0.7)],
    "upgd": lambda: [*plasticity(criteria.Contribution()), optimizers.UPGD(0.99)],
    "adam": lambda: [*plasticity(criteria.Contribution()), optimizers.Adam(eps=1e-3)],
    "redo and swr": lambda: [
        SlowRegression([0, 1], 200, log_every=100),
        GenerateAndTest(criteria.Activity(), every=50, threshold=0.5),
        Reinitializer(every=60, threshold=0.1, steps=20),
    ],
    "rewiring": lambda: rewiring(criteria.NetWorth(step_size=0.01), CorrelationGrowth(0.1, 15, values="lecun")),
    "rewiring by dropout": lambda: rewiring(criteria.Dropout(0.1), RandomGrowth(0.1)),
    "rewiring by gradient": lambda: rewiring(criteria.Gradient(), RandomGrowth(0.1)),
}


def test_the_made_up_gpu_notices():
    with MadeUpGpu():
        there = torch.ones(2, device=GPU)
        assert (there.cpu() + torch.ones(2)).to(there).device == GPU
        for mistake in (lambda: there + torch.ones(2)), there.double, there.numpy:
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stays_on_its_device_and_equals_the_cpus(name):
    there, places = RUNS[name](), []
    witness = LambdaCallback(on_train_end=lambda _, task: places.extend(buffer.device for buffer in task.buffers()))
    with MadeUpGpu():
        fit(*there, witness, accelerator="auto", strategy=SingleDeviceStrategy(GPU, Accelerator()))
    assert set(places) == {GPU}
    here = RUNS[name]()
    with use_kernels(False):
        fit(*here)
    np.testing.assert_allclose(there[0].history.values(), here[0].history.values(), 2e-3)
