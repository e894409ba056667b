"""The replayed loops, on a stand-in for CUDA graphs that repeats the same operations on the same tensors."""

from unittest import mock

import pytest
import torch
from helpers import fit, small_data
from test_optimizers import RULES, digits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regrow import criteria, optimizers
from regrow.callbacks import GenerateAndTest, WeightPruner
from regrow.generators import RandomGrowth
from regrow.ops import graphs, use_kernels
from regrow.tasks import MnistTrain, SlowRegression

_ON_THE_HOST = ("_local_scalar_dense", "lift_fresh", "nonzero", "equal")


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in _ON_THE_HOST, f"A graph cannot record {function}."
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                old.copy_(new)


def ruled(name):
    def make(data_dir):
        settings = RULES[name] | ({"every": 60, "first_l2": 0.2} if name == "Decorrelated" else {})
        replacer = GenerateAndTest(criteria.Adaptable(), every=165)
        return digits(data_dir, steps=220, task_length=110), getattr(optimizers, name)(**settings), replacer

    return make


REPLAYED = {
    **{name: ruled(name) for name in RULES},
    "sgd": lambda data_dir: [digits(data_dir, steps=220, task_length=110, l2=0.1)],
    "batches": lambda _: [MnistTrain([0, 1], small_data(9), epochs=2, batch_size=1)],
    "rewiring": lambda _: [
        SlowRegression([0, 1], 240, hidden=[8], activation="tanh", connections=80, l2=0.01),
        WeightPruner(criteria.Gradient(), 60, 0, growth=RandomGrowth(0.1)),
    ],
}


def same_weights(first, second):
    """A sparse learner may fill its slots in another order, but `flat` has its weights in their places."""
    buffers = ({key: own for key, own in task.named_buffers() if "sparse" not in key} for task in (first, second))
    torch.testing.assert_close(*buffers, rtol=1e-3, atol=2e-4, check_device=False)


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replayed_fit_equals_the_kernels(data_dir, name):
    replayed, direct, graph = REPLAYED[name](data_dir), REPLAYED[name](data_dir), Graph()
    cuda = dict.fromkeys(("Stream", "stream", "current_stream"), mock.MagicMock())
    cuda |= {"CUDAGraph": mock.Mock(side_effect=[graph]), "graph": lambda graph, stream: graph}  # One serves a fit.
    with use_kernels(False), mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(graphs, "can_replay"):
        fit(*replayed)
    graphs._record.cache_clear()
    fit(*direct)
    assert graph.replays > 2
    same_weights(replayed[0], direct[0])
