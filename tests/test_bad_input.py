"""Each mistake ends before any training, with a message that names it."""

import shutil
import subprocess
import sys
import urllib.error
from importlib.resources import files

import pytest
import torchvision
from commands import IRIS, PRUNE, REGRESSION
from own_task import LINE


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pruner.decai=0.9", "pruner.decai"),
        ("+pruner.decai=0.9", "Unknown key pruner.decai"),
        ("+colour=red", "Unknown key colour"),
        ("+schedule.colour=red", "Unknown key schedule.colour"),
        ("+score.colour=red", "Unknown key score.colour"),
        ("+score.metrc=x", "Unknown key score.metrc"),
        ("+decorrelator.shar=0.5", "Unknown key decorrelator.shar"),
        ("+data.size=1", "Unknown key data.size"),
        ("+logger.online=true", "Unknown key logger.online"),
        ("logger=csv +logger.prefix=a", "Set it as logger.csv.prefix"),
        ("logger=csv +logger.csv.prefx=a", "Unknown key logger.csv.prefx"),
        ("logger=wandb +logger.wandb.tgas=[a]", "has an argument tgas"),
        ("+callbacks.stop=1", "Unknown key callbacks.stop"),
        ("+trainer.logger=false", "Unknown key trainer.logger"),
        ("callbacks.pruner.every=5", "Set only schedule.every"),
        ("score.direction=up", "score.direction must be one of min, max"),
        ("score.plot=[msee]", "score.plot must be one of"),
        ("pruner._target_=absent.Mine", "absent.Mine is not found"),
        ("pruner._target_=regrow.criteria.Absent", "Absent is not found"),
        (f"{LINE} +task._target_=builtins.dict", "use task=custom"),
        ("-m +pruner.p=0.1 pruner=signed,random", "Unknown key pruner.p"),
        ("-m task=synthetic,bcap_iris data=iris", "task=synthetic cannot use data=iris"),
        ("task=slow_regression data=iris", "task=slow_regression cannot use data=iris"),
        ("task=slow_regression +schedule.share=0.4", "schedule.share has no effect beside a rate"),
        ("task=slow_regression +schedule.every=20000 pruner=none", "schedule.every has no effect beside a rate"),
        ("task=mnist_train schedule=rounds", "cannot use schedule.every"),
        (f"{REGRESSION} +task.momentum=0.9", "Unknown key task.momentum"),
        ("task=custom trainer.max_epochs=1", "task.module._target_: Missing mandatory value"),
        (f"{LINE} trainer.max_epochs=null", "trainer.max_epochs or trainer.max_steps"),
        (f"{LINE} +trainer.fast_dev_run=true", "turns off all logging"),
        ("hydra.run.dir=/dev/null/run", "Set hydra.run.dir to a writable folder"),
        ("-m hydra.sweep.dir=/dev/null/sweep", "Set hydra.sweep.dir to a writable folder"),
        (f"{LINE} steps=100", "not by steps"),
        (f"{LINE} +task.lr=0.1", "Unknown key task.lr"),
        (f"-m {LINE} +task.module.widht=4,5", "Unknown key task.module.widht"),
        (f"{LINE} task.module._target_=own_task.Faulty", "Add +task.module.fault=VALUE"),
        (f"{LINE} task.module._target_=torch.nn.ReLU", "does not give a LightningModule"),
        ("task=custom task.module._target_=own_task.Net trainer.max_epochs=1", "has no train_dataloader"),
        (f"{LINE} pruner=magnitude schedule.sparsity=80", "sparsity must be"),
        (f"{LINE} pruner=contribution +schedule.sparsity=0.5", "cannot use schedule.sparsity with method=replace"),
        (f"{LINE} pruner=contribution +schedule.rate=0.1", "Use schedule=continual"),
        (f"{LINE} pruner=magnitude generator=screened", "cannot use generator=screened"),
        (f"{LINE} pruner=magnitude method=none", "cannot use pruner=magnitude"),
        (f"{LINE} trainer.devices=2", "runs on one device"),
        ("+task_defaults.activation_decay=0.9", "Unknown key task_defaults"),
        ("+schedule.rate=0.1", "task=synthetic cannot use schedule.rate"),
        ("score.plot=mse", "score.plot: Invalid value"),
        ("~seed", "seed: Missing mandatory value"),
        ("method=grow", "method/grow"),
        ("method=merge", "task=synthetic cannot use method=merge. Use method=replace."),
        (f"{REGRESSION} method=prune", "task=slow_regression cannot use method=prune"),
        ("task=mnist_train method=prune", "task=mnist_train cannot use method=prune"),
        ("-m pruner.decai=0.9,0.99", "pruner.decai"),
        ("pruner=wanda", "pruner/wanda"),
        ("runs=0", "runs must be a whole number of at least 1"),
        ("runs=1e9", "runs must be at most"),
        ("runs=100000 task.features=1000 task.correlations=false", "GB of memory"),
        ("steps=1e15", "GB of memory"),
        ("steps=2.5", "steps must be a whole number"),
        ("seed=-1", "seed must be"),
        ("task.lr=fast", "lr must be a number above 0"),
        ("pruner.decay=1", "decay must be above 0 and below 1"),
        ("estimator=random estimator.pairs=301", "more than the 300 pairs"),
        ("schedule.share=0.01", "rounds to none"),
        ("task.features=25000", "task.correlations=false"),
        ("pruner=bcap", "cannot be the unit criterion"),
        ("pruner=none estimator=ideal", "needs one GenerateAndTest"),
        ("trainer.accelerator=abacus", "abacus"),
        ("trainer.devices=2", "runs on one device"),
        ("trainer.precision=bf16-mixed", "computes in float32"),
        ("experiment=fig6_2", "Add -m"),
        ("results_dir=/dev/null/results", "Cannot write to"),
        (f"{PRUNE} pruner.p=0", "p must be above 0"),
        (f"{PRUNE} steps=1e6", "10,000 prunes, but the network has 1,211 weights"),
        (f"{PRUNE} pruner=refit", "cannot be the weight criterion"),
        (f"{PRUNE} estimator=ideal", "cannot use estimator=ideal"),
        (f"{PRUNE} task.hidden=[5000,5000]", "past the limit"),
        ("task=mnist_train pruner=magnitude", "cannot use pruner=magnitude"),
        (f"{IRIS} pruner=gradient", "cannot be the merger"),
        (f"{IRIS} pruner.widths=[3,3]", "widths has 2 entries"),
        (f"{IRIS} task.hidden=[1000000]", "GB of memory"),
        (f"{REGRESSION} schedule.rate=2", "rate must be"),
        (f"{REGRESSION} task.activation=swish", "relu, tanh, sigmoid"),
        (f"{REGRESSION} task.hidden=[]", "no units to replace"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(regrow, line, message):
    assert message in regrow.refusal(line)
    assert not regrow.jobs()
    assert not list(regrow.results_dir.glob("networks/*/*.pt"))


def test_truncated_data(regrow, tmp_path):
    regrow.data_dir = shutil.copytree(regrow.data_dir, tmp_path / "data")
    images = regrow.data_dir / "MNIST" / "raw" / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-784])
    assert f"{images} is truncated" in regrow.refusal(PRUNE)


def test_missing_data_is_downloaded_or_named(regrow, tmp_path, monkeypatch):
    def offline(dataset):
        raise urllib.error.URLError("no network")

    source, regrow.data_dir = regrow.data_dir, tmp_path / "empty"
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    assert "could not be downloaded" in regrow.refusal(PRUNE)
    monkeypatch.setattr(
        torchvision.datasets.MNIST, "download", lambda data: shutil.copytree(source / "MNIST" / "raw", data.raw_folder)
    )
    assert regrow.result(f"{PRUNE} runs=1").finished


def test_a_trainer_limit_cannot_finish_a_job(regrow):
    assert "not finished" in regrow.refusal("runs=1 steps=3e4 +trainer.limit_train_batches=1")
    assert not regrow.jobs()[0].finished


def run_and_list_slow_imports(argument):
    script = (
        "import atexit, sys; from regrow.cli import run; "
        "atexit.register(lambda: print(sorted({'torch', 'lightning', 'pandas'} & sys.modules.keys()))); run.main()"
    )
    done = subprocess.run([sys.executable, "-c", script, argument], capture_output=True, text=True)
    return done.stdout + done.stderr, done.stdout.splitlines()[-1]


@pytest.mark.parametrize("mistake", ["+colour=red", "method=merge"])
def test_a_config_error_waits_for_no_slow_import(mistake):
    shown, imported = run_and_list_slow_imports(mistake)
    assert ("Error: " in shown, imported) == (True, "[]")


def test_help_names_every_option_and_waits_for_no_slow_import():
    shown, imported = run_and_list_slow_imports("--help")
    assert imported == "[]"
    for group in "task", "method", "pruner", "estimator", "generator":
        assert all(path.name.removesuffix(".yaml") in shown for path in (files("regrow.conf") / group).iterdir())
