"""What a Hydra user does by habit."""

import re
import sys
import time
from pathlib import Path

import optuna
import pytest
from commands import PRUNE, SYNTHETIC, same_bits
from helpers import fit
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from omegaconf import OmegaConf
from own_task import LINE

from regrow.cli import run, summary
from regrow.errors import SettingWarning
from regrow.results import Result, Sweep

DOCS = Path(__file__).parents[1] / "docs"
TINY = "steps=2000 runs=2 schedule.every=500 task.log_every=500"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's working folder. `project(name=text)` writes modules there, and forgets those imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__")):
                del sys.modules[name]
        sys.path_importer_cache.clear()

    yield write
    write({})


def bare(regrow, line):
    return regrow.call(run.main, [*line.split(), "logger=none", "threads=1"])


def test_compose_and_instantiate_give_the_commands_rows(regrow):
    with initialize_config_module("regrow.conf", version_base="1.3"):
        config = compose("config", f"{SYNTHETIC} estimator=ideal".split())
        plain = compose("config", [])
        own = compose("config", f"{LINE} pruner=contribution logger=csv".split())
    task = instantiate(config.task, seeds=[0], steps=config.steps)
    fit(task, *instantiate(config.callbacks).values())
    rows = regrow.result(f"{SYNTHETIC} estimator=ideal runs=1").metrics
    assert task.history.values()[:, 0, 0].tolist() == rows.mse.tolist()
    assert instantiate(plain.callbacks).estimator is None
    built = instantiate(own.task.module), instantiate(own.data), instantiate(own.callbacks.pruner)
    assert [type(each).__name__ for each in built] == ["Net", "Data", "GenerateAndTest"]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_users_own_groups_keys_and_experiments(regrow, project, saved):
    files = {
        "conf/model/small.yaml": "_target_: own_task.Net\nwidth: ${width}\n",
        "conf/pruner/mine.yaml": "_target_: regrow.criteria.Activation\ndecay: 0.5\n",
        "conf/experiment/mine.yaml": "# @package _global_\ndefaults:\n  - /model: small\n  - override /task: custom\n"
        "  - override /data: custom\n\nwidth: 8\nruns: 1\ntask:\n  module: ${model}\ndata:\n  _target_: own_task.Data\n"
        "trainer:\n  max_epochs: 1\nschedule:\n  every: 2\nhydra:\n  sweeper:\n    params:\n      pruner: none,mine\n",
    }
    project({name: saved(text) for name, text in files.items()})
    regrow("-m --config-dir conf experiment=mine width=5")
    table = Sweep.load(regrow.results_dir, {"task.module.width": 5}).table(metric="regrow/sparsity")
    assert table.set_index("method")["mean"].dropna().to_dict() == {"pruner=mine": 0.5}
    assert "Add -m" in regrow.refusal("--config-dir conf experiment=mine")


def test_a_primary_config_of_the_users_own(regrow, project):
    project({"conf/mine.yaml": "defaults:\n  - config\n  - override pruner: magnitude\n  - _self_\n"})
    job = regrow.result(f"--config-path conf --config-name mine {TINY} pruner._name_=plain")
    assert job.settings["pruner"] == "plain"
    assert job.settings["pruner._target_"].endswith("Magnitude")


def test_hydras_folders_hold_the_output(regrow, project, tmp_path):
    bare(regrow, f"{TINY} hydra.run.dir=one hydra.job.chdir=true")
    assert len(list(tmp_path.glob("one/*/metrics.parquet"))) == len(list(tmp_path.glob("one/*.png"))) == 1
    bare(regrow, f"-m {TINY} hydra.sweep.dir=many hydra.sweep.subdir=lr${{task.lr}}/x task.lr=0.01,0.02")
    assert len(Sweep.listed("many", "many/jobs.json").arms) == 2
    assert Result(*tmp_path.glob("many/lr0.02/x/*")).config["task"]["lr"] == 0.02
    assert not (tmp_path / "results").exists()
    job = regrow.result(f"{TINY} hydra.run.dir=both")
    assert job.folder.parent == regrow.results_dir
    assert (tmp_path / "both" / job.folder.name).resolve() == job.folder


def test_a_path_may_hold_resolvers(regrow, project, tmp_path):
    bare(regrow, f"-m {TINY} seed=0,2 results_dir=${{hydra:runtime.cwd}}/runs/${{now:%Y}}")
    assert len(list((tmp_path / "runs" / time.strftime("%Y")).glob("*/metrics.parquet"))) == 2
    assert "pruner=activation" in regrow.call(summary.main, ["results_dir=runs/${now:%Y}"])
    bare(regrow, f"-m {TINY} hydra.sweep.dir=many results_dir=${{hydra:runtime.output_dir}}")
    assert len(list(tmp_path.glob("many/0/*/metrics.parquet"))) == 1
    assert "results_dir: Unsupported interpolation type" in regrow.refusal("results_dir=${never:x}")


def test_a_failure_counts_whatever_its_folder(regrow):
    message = regrow.refusal(f"-m {TINY} hydra.sweep.subdir=lr${{task.lr}}/seed${{seed}} task.lr=0.01,-1")
    assert all(part in message for part in ("1 of 2 jobs failed", "task.lr=-1: task: lr must be"))


@pytest.mark.parametrize(
    ("line", "change"),
    [
        (f"{TINY} estimator=ideal", "pruner.decay=0.5 estimator.threshold=0.5 decorrelator.share=0.1"),
        (f"{PRUNE} runs=1", "schedule.every=150 data.shrink=crop"),
        (f"{LINE} runs=1 +task.module.lr=${{data.noise}} +data.noise=0.1", "data.noise=0.01 trainer.max_epochs=2"),
    ],
)
def test_an_override_of_a_stored_config_is_what_runs(regrow, line, change):
    first, elsewhere = regrow.result(line), regrow.elsewhere("elsewhere")
    changed = elsewhere.result(["--config-path", str(first.folder), "--config-name", "config", *change.split()])
    expected = regrow.result(f"{line} {' '.join(f'++{word}' for word in change.split())}")
    assert changed.folder.name == expected.folder.name != first.folder.name
    same_bits(changed.metrics, expected.metrics)


def test_a_stored_config_whose_copies_were_edited_apart_is_refused(regrow):
    config = OmegaConf.load(path := regrow.result(TINY).folder / "config.yaml")
    config.pruner.decay = 0.5
    OmegaConf.save(config, path)
    assert "A setting lives in one place" in regrow.refusal(stored := ["-cp", str(path.parent), "-cn", "config"])
    assert "has its pruner filled in" in regrow.refusal([*stored, "+pruner=gradient"])


def test_a_setting_for_a_callback_that_no_job_runs_is_named(regrow, recwarn):
    with pytest.warns(SettingWarning, match="decorrelator.share has no effect with estimator=none"):
        regrow(f"{TINY} decorrelator.share=0.1")
    regrow(f"-m {TINY} decorrelator.share=0.1 estimator=none,ideal")
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]


def test_an_edit_to_anything_that_the_users_code_imports_makes_another_job(regrow, project):
    criterion = "from regrow.criteria import Magnitude\n\nclass Mine(Magnitude):\n    def utility(self, trace, view):\n"
    criterion += "        from lab import maths\n        return maths.score(view.weights)\n"
    maths = "from .constants import POWER\n\ndef score(w):\n    return w.abs() ** POWER\n"
    project({"mine.py": criterion, "lab/__init__.py": "", "lab/maths.py": maths, "lab/constants.py": "POWER = 1\n"})
    first = regrow.result(line := f"{TINY} pruner=magnitude pruner._target_=mine.Mine")
    project({"lab/unused.py": "pass\n"})
    assert "already finished" in regrow(line)
    project({"lab/constants.py": "POWER = -1\n"})
    assert regrow.result(line).metrics.mse.tolist() != first.metrics.mse.tolist()
    assert Sweep.load(regrow.results_dir).varying == ["pruner.version"]


@pytest.mark.parametrize(("text", "error"), [("import absent", "No module named 'absent'"), ("def (", "SyntaxError")])
def test_a_module_that_cannot_be_imported_shows_its_traceback(regrow, project, text, error):
    project({"mine.py": text})
    with pytest.raises(SystemExit):
        regrow("pruner._target_=mine.Mine")
    shown = "".join(regrow.capsys.readouterr())
    assert all(part in shown for part in ('mine.py", line 1', error))


@pytest.mark.parametrize(("metric", "direction", "pick"), [("val_loss", "minimize", min), ("val/acc", "maximize", max)])
def test_optuna_searches_on_the_score(regrow, metric, direction, pick):
    optuna.logging.disable_default_handler()  # It would keep an earlier test's stream.
    search = "hydra/sweeper=optuna hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=1 hydra.sweeper.sampler.seed=0"
    line = f"-m {LINE} runs=2 trainer.max_epochs=1 {search} +task.module.lr=interval(0.001,0.1) score.metric={metric}"
    assert "Best parameters" in regrow(f"{line} hydra.sweeper.direction={direction}")
    found = OmegaConf.load(*regrow.results_dir.glob("sweeps/*/optimization_results.yaml"))
    scores = [job.metrics.groupby("seed")[metric].last().mean() for job in regrow.jobs()]
    assert (len(scores), found.best_value) == (3, pytest.approx(pick(scores)))
    if direction == "maximize":
        assert "Set hydra.sweeper.direction=maximize" in regrow.refusal(line)


@pytest.mark.plots
def test_the_guide_runs_from_its_first_command_to_the_last_network(regrow, project):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (DOCS / "own-task.md").read_text(encoding="utf-8"), re.DOTALL)
    (module, reading), (experiment,) = ([text for kind, text in blocks if kind == each] for each in ("python", "yaml"))
    project({"handwriting.py": module, "conf/experiment/digits.yaml": experiment})
    first, sweep, table = (text.replace("\\\n", "").split()[1:] for kind, text in blocks if text.startswith("regrow"))
    short = ["trainer.max_epochs=1", "+trainer.limit_train_batches=4", "schedule.every=1", "threads=1"]
    regrow.call(run.main, [*first, *short])
    assert "seeds 0-2 build on" in regrow.call(run.main, [*sweep, *short])
    assert regrow.call(summary.main, table).count("best") == 2
    exec(reading, names := {})
    assert sum(int((layer.weight == 0).sum()) for layer in names["network"].layers[::2]) == round(0.97 * 7400)
