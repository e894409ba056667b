"""The Python in the README and the guides runs, given the names that it leaves to the reader."""

import functools
import re
from collections import OrderedDict
from pathlib import Path

import hub
import lightning
import pytest
import torch
import transformers
from helpers import QUIET, fit, plain_loop
from models import Plain, batches, mlp
from torch import nn

from regrow import callbacks, criteria, models

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run(page, **given):
    """Returns the names that the page's first block leaves."""
    exec(blocks(ROOT / page)[0], given)
    return given


def sparsity(network):
    weights = torch.cat([layer.weight.flatten() for layer in network.modules() if isinstance(layer, nn.Linear)])
    return float((weights == 0).float().mean())


def test_no_page_is_left_out():
    pages = {page.name for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if blocks(page)}
    here = set(re.findall(r"[\w-]+\.md", Path(__file__).read_text(encoding="utf-8")))
    assert pages == here | {"tutorial.md", "own-criterion.md", "own-task.md"}  # These have tests elsewhere.


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", ["README.md", "docs/own-model.md"])
def test_pruning_in_a_trainer(page, monkeypatch):
    trainer = functools.partial(lightning.Trainer, accelerator="cpu", max_steps=500, **QUIET)
    monkeypatch.setattr(lightning, "Trainer", trainer)
    module, loader = Plain(mlp()), batches(count=4000)
    run(page, Trainer=trainer, module=module, model=module, loader=loader, example_inputs=torch.randn(4, 6))
    assert sparsity(module) == pytest.approx(0.8)


def test_pruning_in_a_plain_loop():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.05)
    given = {"WeightPruner": callbacks.WeightPruner, "Gradient": criteria.Gradient, "loader": batches(count=1600)}
    run("docs/training-loops.md", model=model, optimizer=optimizer, loss_function=nn.CrossEntropyLoss(), **given)
    assert sparsity(model) == pytest.approx(0.9 * (1 - (1 - 2 / 50) ** 3), abs=0.005)


def test_pruning_in_one_shot():
    run("docs/one-shot.md", model=(model := mlp()), batches=batches())
    assert sparsity(model) == pytest.approx(0.5)


def test_rewiring():
    pruner = run("docs/rewiring.md")["pruner"]
    plain_loop(mlp(sizes=(6, 40, 40)), [pruner], batches(count=1600), epochs=1)
    assert pruner.history.added.sum() > 0


def test_decorrelated_updates():
    optimizer = run("docs/plasticity.md", model=(model := mlp()), torch=torch)["optimizer"]
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))


def test_a_declared_group():
    names = {"GenerateAndTest": callbacks.GenerateAndTest, "Contribution": criteria.Contribution, "Group": models.Group}
    replacer = eval(blocks(ROOT / "docs/models.md")[0], names)
    layers = OrderedDict(fc1=nn.Linear(6, 200), norm=nn.BatchNorm1d(200), relu=nn.ReLU(), fc2=nn.Linear(200, 3))
    plain_loop(nn.Sequential(layers), [replacer], batches(count=800), epochs=1)
    assert replacer.history.removed.sum() == 2


def test_shrinking(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [[" ".join(hub.WORDS[first + 2 : 40 : step]) for first in range(8)] for step in (1, 2, 3)]
    run("docs/shrinking.md", model=hub.build("Llama"), tokenizer=hub.tokenizer(), lists_of_texts=texts)
    assert transformers.AutoModelForCausalLM.from_pretrained("small").config.intermediate_size == 16


def test_a_composed_config():
    found = run("docs/configuration.md")
    found["task"].steps = 20_000
    fit(found["task"], found["pruner"])
    assert found["pruner"].history.removed.tolist() == [5]


def test_tables(regrow, tmp_path, monkeypatch):
    regrow("-m steps=2000 runs=2 schedule.every=500 estimator=ideal,none task.lr=0.01,0.003")
    (folder := tmp_path / "reader").mkdir()
    (folder / "results").symlink_to(regrow.results_dir)
    monkeypatch.chdir(folder)
    assert len(run("docs/tables.md")["sweep"].arms) == 4
    assert list(folder.glob("paper/*.tex"))
