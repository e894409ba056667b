"""Every public class and function explains its arguments, and has an example that runs."""

import doctest
import inspect
import re
from pathlib import Path

import hub
import pytest
import torch
from helpers import fit
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import regrow
from regrow import (
    attachment,
    callbacks,
    criteria,
    estimators,
    generators,
    jobs,
    merging,
    models,
    optimizers,
    results,
    tasks,
    views,
)

PUBLIC = {
    name: getattr(package, name)
    for package in (regrow, callbacks, criteria, estimators, generators, merging, models, optimizers, tasks)
    for name in package.__all__
} | {"Attachment": attachment.Attachment, "Field": views.Field, "Needs": views.Needs, "Term": views.Term}
ON_RESULTS = {"Comparison": results.Comparison, "Sweep": results.Sweep, "load_network": jobs.load_network}


class Regression(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def surroundings():
    """What docs/api/index.md says that the examples take for granted."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    loader = DataLoader(TensorDataset(torch.randn(160, 8), torch.randn(160, 2)), 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def train(model, *callbacks, steps=20):
        with regrow.attach(model, optimizer, *callbacks) as run:
            for inputs, targets in list(loader)[:steps]:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
        return run.metrics()

    def run_trainer(module, *callbacks):
        if isinstance(module, LightningModule):
            fit(module, *callbacks)
        else:
            fit(Regression(module), *callbacks, data=loader, max_epochs=1)

    given = {"model": model, "loader": loader, "optimizer": optimizer, "train": train, "fit": run_trainer}
    return PUBLIC | given | {"torch": torch, "nn": nn, "regrow": regrow}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_the_arguments_and_an_example_that_runs(name, tmp_path, monkeypatch, data_dir):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGROW_DATA_DIR", str(data_dir))
    if name == "Pretrained":
        hub.save_all(tmp_path)
    check(name, PUBLIC[name], surroundings())


def test_the_recommended_calls_are_valid():
    page = (Path(__file__).parents[1] / "docs" / "choosing.md").read_text(encoding="utf-8")
    calls = re.findall(r"`(\w+\(.*?\))`", page)
    assert len(calls) == 10
    for call in calls:
        eval(call, (given := surroundings()) | {"batches": list(given["loader"])})


def test_the_docstrings_on_stored_results(regrow):
    regrow("-m steps=2000 runs=2 schedule.every=500 estimator=ideal,none")
    for name, public in ON_RESULTS.items():
        check(name, public, ON_RESULTS | {"results_dir": regrow.results_dir, "torch": torch})


def check(name, public, given):
    text = public.__doc__
    arguments = () if name in ("Attachment", "Needs") else inspect.signature(public).parameters
    assert [argument for argument in arguments if not re.search(rf"\n +\**{argument}: ", text)] == []
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
