import gc
import os
import signal

import numpy as np
import pytest
import torch
from commands import Command
from hydra._internal.hydra import Hydra
from matplotlib.figure import Figure

from regrow.figures import summary
from regrow.merging import Merger
from regrow.ops import use_kernels


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Each full collection would walk all that the libraries have imported.
    found = yield
    gc.freeze()
    gc.enable()
    return found


@pytest.fixture(params=[True, False], ids=["kernels", "torch"])
def path(request):
    """Runs a test on the CPU kernels, and on the torch definitions that accelerators use."""
    with use_kernels(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def budgets_on_fitted_data(monkeypatch):
    """As in 0.1.0, whose stored results show what a resumed run must give."""
    monkeypatch.setattr(Merger, "budgeted", False)


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """A small made-up MNIST in torchvision's layout: a noisy pattern for each digit."""
    root = tmp_path_factory.mktemp("made up data")
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2, (10, 7, 7)).repeat(4, axis=1).repeat(4, axis=2) * 150
    for name, count in ("train", 400), ("t10k", 100):
        labels = rng.integers(0, 10, count).astype(np.uint8)
        images = (patterns[labels] + rng.integers(0, 100, (count, 28, 28))).astype(np.uint8)
        for kind, array in ("images-idx3", images), ("labels-idx1", labels):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4")
            (raw / f"{name}-{kind}-ubyte").write_bytes(header.tobytes() + array.tobytes())
    return root


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REGROW_DATA_DIR"):
        pytest.skip("set REGROW_DATA_DIR to run the tests on real data")
    return os.environ["REGROW_DATA_DIR"]


@pytest.fixture
def regrow(tmp_path, data_dir, capsys, request, monkeypatch):
    """The command, in this process. `regrow("a=1 b=2")` returns what it printed, or raises SystemExit."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(summary, "_against_steps", lambda comparison: Figure((0.1, 0.1)))
    if request.module.__name__ != "test_hydra":  # Hydra composes a config once more, only to look for `hydra.mode`.
        monkeypatch.setattr(Hydra, "get_mode", lambda *_, **__: None)
    command = Command(tmp_path / "my results", data_dir, capsys)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield command
    for number, handler in handlers.items():
        signal.signal(number, handler)
