import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import fit, small_prune_task
from models import Plain, batches, mlp

from regrow.callbacks import WeightPruner
from regrow.cli import summary

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(("name", "sparsity", "accuracy"), [("resnet", 0.8, 0.3), ("transformer", 0.5, 0.7)])
def test_an_example_learns_and_exports(monkeypatch, tmp_path, name, sparsity, accuracy):
    monkeypatch.syspath_prepend(DOCS / "examples")
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(DOCS / "examples" / f"{name}.py"))
    assert found["sparsity"] == pytest.approx(sparsity, abs=1e-3)
    assert found["accuracy"] > accuracy
    network, images = found["network"].eval(), found["images"][:8]
    assert all(
        not network.get_parameter(key[len("network.") :])[~mask].any() for key, mask in found["pruner"].masks.items()
    )
    torch.testing.assert_close(found["plain"](images), network(images), atol=1e-5, rtol=1e-5)


def test_both_forms_of_the_criterion_in_the_docs_agree_on_a_fast_task_and_a_users_model():
    traces = []
    for source in re.findall(
        r"```python\n(.*?)```", (DOCS / "own-criterion.md").read_text(encoding="utf-8"), re.DOTALL
    ):
        exec(source, names := {})
        pruners = [WeightPruner(names["Energy"](0.9), every) for every in (10, 2)]
        fit(task := small_prune_task([0], 6, [5], steps=100), pruners[0])
        fit(Plain(mlp()), pruners[1], data=batches(), max_epochs=1)
        assert ((~task.mask).sum(), sum((~mask).sum() for mask in pruners[1].masks.values())) == (10, 2)
        traces.append([pruner.state["criterion"]["trace"].float() for pruner in pruners])
    torch.testing.assert_close(*traces)


def test_the_tutorial_does_what_it_says(regrow):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (DOCS / "tutorial.md").read_text(encoding="utf-8"), re.DOTALL)
    loop, *methods = (text for kind, text in blocks if kind == "python")
    exec(loop, names := {})
    before = names["accuracy"](names["dense"])
    exec("\n".join(methods), names)
    assert min(names["accuracy"](names[model]) for model in ("sparse", "dense")) > before - 0.03 > 0.9
    assert sum(int((layer.weight == 0).sum()) for layer in names["sparse"][::2]) == 0.9 * 14_800
    assert names["dense"][0].out_features == 40
    sweep, question = (text.split()[1:] for kind, text in blocks if not kind)
    regrow(sweep)
    regrow.call(summary.main, [*question, f"results_dir={regrow.results_dir}"])
    late = {job.config["pruner"]["_name_"]: job.metrics.query("step > 400_000").mean() for job in regrow.jobs()}
    assert (late["contribution"] < late["none"])[["mse", "dead_pct"]].all()


def test_the_agent_learns_each_new_set_of_controls():
    found = runpy.run_path(str(DOCS / "examples" / "reinforcement.py"))
    assert torch.tensor(found["rewards"]).view(5, 300)[:, -50:].mean(dim=1).min() > 0.3
    assert found["run"].history.groupby("layer").removed.sum().between(40, 48).tolist() == [True] * 4


def test_the_criteria_load_without_numba():
    program = "import sys, regrow.criteria; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
