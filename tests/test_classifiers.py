import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import IRIS
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from regrow.cli import run
from regrow.data.classification import Iris, Thyroid
from regrow.errors import InputError
from regrow.jobs import load_network
from regrow.models import export, load
from regrow.models.perceptron import QuickDropout, perceptron


class Blobs(LightningDataModule):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def setup(self, stage):
        labels = torch.arange(self.count) % 4
        self.data = TensorDataset(torch.randn(self.count, 4) + 8 * torch.eye(4)[labels], labels)

    def train_dataloader(self):
        return DataLoader(self.data, 16, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.data, 64)


def test_a_users_data_module_plugs_in(regrow):
    last = regrow.result(f"{IRIS} runs=1 data=custom data._target_={__name__}.Blobs +data.count=80").metrics.iloc[-1]
    assert (last.step, last.test_error_pct) == (20 * 80, 0)
    assert last.parameters == last.width_1 * 9 + 4


def test_a_shrunk_network_loads_in_a_new_process(regrow):
    result = regrow.result(f"{IRIS} runs=1 pruner=least_squares pruner.widths=[7]")
    network, (inputs, labels) = load(checkpoint := result.folder / "checkpoint.ckpt"), Iris().test
    assert 100 * (network(inputs).argmax(1) != labels).double().mean() == result.metrics.test_error_pct.iloc[-1]
    script = "import sys; from regrow.models import load; print(load(sys.argv[1])[-1].in_features)"
    assert subprocess.check_output([sys.executable, "-c", script, checkpoint], text=True).strip() == "7"


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize("merging", ["pruner=bcap schedule.every=10", "pruner=least_squares"])
def test_the_default_budget_neither_hurts_nor_collapses(regrow, activation, merging):
    line = f"task=bcap_iris runs=2 task.activation={activation} task.epochs=100"
    whole, merged = (regrow.result(f"{line} {more}").metrics for more in ("pruner=none", merging))
    assert 10 <= merged.width_1.min() < 100
    assert merged.groupby("seed").test_error_pct.last().mean() <= whole.groupby("seed").test_error_pct.last().mean() + 2


def test_quick_dropout_drops_its_share_and_keeps_the_mean(path):
    torch.manual_seed(0)
    first, second = (QuickDropout(0.3)(torch.ones(300, 400)) for _ in range(2))
    np.testing.assert_allclose(first.unique(), [0, 1 / 0.7], 1e-6)
    np.testing.assert_allclose([(first == 0).float().mean(), (first + second == 0).float().mean()], [0.3, 0.09], 0.03)


def test_the_classifier_exports_as_plain_torch():
    network, x = perceptron([5, 8, 3], "relu", 0.1, 0.1, 0.1, True), torch.randn(4, 5)
    plain = export(network, x)
    assert all(type(module).__module__.startswith("torch.") for module in plain.modules())
    assert torch.equal(plain(x), copy.deepcopy(network).eval()(x))


@pytest.fixture
def thyroid(tmp_path):
    """Writes made-up files, whose training text goes through `change`, and reads them."""

    def read(change):
        rng, folder = np.random.default_rng(0), tmp_path / "thyroid"
        folder.mkdir(exist_ok=True)
        for name, rows, edit in ("train", 3772, change), ("test", 3428, str):
            table = np.column_stack([rng.integers(0, 100, (rows, 21)) / 100, rng.integers(1, 4, rows)])
            text = "".join(" ".join(f"{value:g}" for value in row) + "  \n" for row in table)
            (folder / f"ann-{name}.data").write_bytes(edit(text).encode())
        return Thyroid(str(tmp_path)).train

    return read


def test_thyroid_files_as_people_save_them(thyroid):
    saved = thyroid(lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace(" ", "\t"))
    assert all(map(torch.equal, saved, thyroid(str)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(".", ","), "cannot be read"),
        (lambda text: text.split("\n", 1)[1], "has 3771 rows"),
        (lambda text: text[:-4] + "7\n", "Row 3772"),
    ],
)
def test_a_damaged_thyroid_file_is_named(thyroid, change, message):
    with pytest.raises(InputError, match=f"ann-train.data.*{message}|{message}.*ann-train.data"):
        thyroid(change)


@pytest.mark.parametrize("line", ["task=bcap_mnist", "task=bcap_thyroid", "task=custom method=merge"])
def test_the_merger_is_least_squares_unless_another_is_named(regrow, line):
    assert "merging.LeastSquares" in regrow.call(run.main, [*line.split(), "--cfg=job"])
    assert "merging.Grouped" in regrow.call(run.main, [*line.split(), "pruner=bcap", "--cfg=job"])


def test_widths_count_only_the_layers_that_are_not_excluded(regrow):
    job = regrow.result(f"{IRIS} runs=1 task.hidden=[12,10] pruner.widths=[4] +callbacks.pruner.exclude=[network.2]")
    assert [layer.out_features for layer in load_network(job.folder, 0) if isinstance(layer, torch.nn.Linear)] == [
        12,
        4,
        3,
    ]
