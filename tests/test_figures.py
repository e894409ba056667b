import json
import shlex
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from made_up import Job
from omegaconf import OmegaConf

from regrow.cli import figures
from regrow.figures import claims
from regrow.figures.report import FIGURES
from regrow.figures.summary import summarise
from regrow.jobs.experiments import decisive, expand, on_edges
from regrow.results import Sweep

CONF = files("regrow.conf")
SCALES = OmegaConf.load(CONF / "scales.yaml")


def test_verdicts_are_paired():
    base = pd.Series([1.0, 5.0, 9.0, 13.0])
    scores = {"a": base, "b": base + pd.Series([0.1, 0.12, 0.09, 0.11]), "c": base + pd.Series([1, -1, 1, -0.9])}
    assert claims.lower(scores, "a", "b").verdict == claims.HOLDS
    assert claims.lower(scores, "b", "a").verdict == claims.FAILS
    assert claims.lower(scores, "a", "c").verdict == claims.lower(scores, "a").verdict == claims.INCONCLUSIVE


@pytest.mark.parametrize("values", [[-1, -1.1, np.inf], [-1, -1.1, np.nan], [-1]])
def test_a_diverged_missing_or_single_seed_settles_nothing(values):
    assert claims.negative(pd.Series(values)) == claims.INCONCLUSIVE


def test_every_experiment_has_a_scale_a_figure_and_its_selections():
    names = {path.name.removesuffix(".yaml") for path in (CONF / "experiment").iterdir()}
    assert names == set(SCALES)
    assert {name for name in names if not name.startswith("search")} == set(FIGURES)
    for name in names:
        arms = OmegaConf.load(CONF / "experiment" / f"{name}.yaml").hydra.sweeper.arms
        assert {job.arm for job in expand(arms, [], None, OverridesParser.create())} == set(arms)


@pytest.mark.parametrize("name", SCALES)
def test_a_reduced_experiment_composes(name):
    arguments = [f"experiment={name}", *shlex.split(SCALES[name].quick)]
    with initialize_config_module("regrow.conf", version_base="1.3"):
        arms = compose("config", arguments, return_hydra_config=True).hydra.sweeper.arms
        last = expand(arms, arguments, None, OverridesParser.create())[-1]
        assert compose("config", list(last.overrides)).runs <= 4


def test_each_remedy_for_lost_plasticity_has_its_choice_inside_its_grid():
    arms = OmegaConf.load(CONF / "experiment" / "search_plasticity_methods.yaml").hydra.sweeper.arms
    selected = OmegaConf.load(CONF / "selected" / "search_plasticity_methods.yaml")
    assert on_edges(expand(arms, [], None, OverridesParser.create()), selected) == []


@pytest.mark.parametrize(
    ("search", "pruner"),
    [("prune", "activation"), ("prune", "gradient"), ("prune", "dropout"), ("signed", "signed"), ("signed", "mixed")],
)
def test_the_pruning_defaults_are_the_selected_settings(search, pruner):
    selected = OmegaConf.load(CONF / "selected" / f"search_{search}.yaml")[pruner].split()
    with initialize_config_module("regrow.conf", version_base="1.3"):
        default, tuned = (compose("config", ["task=mnist_prune", f"pruner={pruner}", *more]) for more in ([], selected))
    assert OmegaConf.to_container(default.pruner, resolve=True) == OmegaConf.to_container(tuned.pruner, resolve=True)


@pytest.mark.parametrize("task", ["mnist_prune", "mnist_prune_as_written"])
def test_the_mixed_pruner_has_the_tuned_settings_of_its_parts(task):
    with initialize_config_module("regrow.conf", version_base="1.3"):
        mixed, gradient, dropout = (
            compose("config", [f"task={task}", f"pruner={name}"]).pruner for name in ("mixed", "gradient", "dropout")
        )
        untuned = compose("config", ["task=synthetic", "pruner=mixed"]).pruner
    assert (mixed.gradient_decay, mixed.decay, mixed.p) == (gradient.decay, dropout.decay, dropout.p)
    assert mixed != untuned


def test_the_report_gathers_figures_and_reruns_nothing(regrow):
    def make(line):
        return regrow.call(figures.main, regrow.arguments(line))

    folder = regrow.results_dir / "figures" / "quick"
    make(first := "figures=fig6_3 steps=2e5 runs=2")
    make("figures=[bcap_threshold] bcap_threshold.task.epochs=5 runs=2")
    assert make(first).count("already finished") == 2
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png;base64,') == page.count("(reduced scale)</h2>") == 2
    assert (folder / "fig6_3.pdf").read_bytes().startswith(b"%PDF")
    last = {job.config["estimator"]["_name_"]: job.metrics.query("step > 160_000") for job in regrow.jobs()[1:]}
    finding = json.loads((folder / "fig6_3.json").read_bytes())["findings"][0]
    mean = finding["value"].removeprefix("none: ").split()[0]
    assert float(mean) == round(last["none"].mse.mean(), len(mean.partition(".")[2]))
    with pytest.raises(SystemExit, match="Not made: fig6_3"):
        make("figures=fig6_3 task.teacher='<b>'")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page
    assert page.count("<img") == 1


@pytest.mark.parametrize(
    ("given", "first", "second"),
    [
        ("fig6_2.task.lr=1 task.lr=2", "task.lr=1", "task.lr=2"),
        ("+fig6_2.task.a=1 ++fig6_3.task.b=2", "+task.a=1", "++task.b=2"),
        ("~fig6_2.task.a ~fig6_3.task.b=2", "~task.a", "~task.b=2"),
        ("+task.a=1 ~task.b task.c=", "+task.a=1 ~task.b task.c=", "+task.a=1 ~task.b task.c="),
    ],
)
def test_an_override_reaches_its_experiments_with_its_prefix(regrow, monkeypatch, given, first, second):
    launched = []

    def launch(arguments):
        launched.append(" ".join(decisive(arguments[2:-1])))
        raise SystemExit("No job is run.")

    monkeypatch.setattr(figures, "launch", launch)
    with pytest.raises(SystemExit, match="Not made"):
        regrow.call(figures.main, regrow.arguments(f"scale=full figures=[fig6_2,fig6_3] {given}"))
    assert launched == [first, second]


@pytest.mark.parametrize("formats", [("pdf",), ()])
def test_a_summary_names_only_the_plots_that_it_wrote(tmp_path, capsys, formats):
    summarise(Sweep.of([Job()]), tmp_path, formats)
    named = [Path(text.strip()) for text in capsys.readouterr().out.split("Plot: ")[1:]]
    assert named == list(tmp_path.glob("*.p*")) == [tmp_path / f"toy.{suffix}" for suffix in formats]
