"""A correction gives new folders to the jobs whose numbers it changed, and to no others."""

import pytest
from commands import PERMUTED, PRUNE, REGRESSION, SYNTHETIC
from hydra import compose, initialize_config_module

from regrow.criteria import Signed
from regrow.jobs import identity
from regrow.jobs.config import resolve
from regrow.results import Sweep


class OwnSigned(Signed):
    pass


def folder(line):
    with initialize_config_module("regrow.conf", version_base="1.3"):
        config = resolve(compose("config", line.split()))
    return identity.folder_name(config, identity.method_versions(config), data="")


@pytest.mark.parametrize(
    ("line", "moves"),
    [
        (f"{REGRESSION} pruner=signed", True),
        (f"{PERMUTED} pruner=signed pruner.labels=false", True),
        (f"{REGRESSION} pruner=signed pruner._target_={__name__}.OwnSigned", True),
        (f"{REGRESSION} pruner=gradient", False),
        (f"{SYNTHETIC} pruner=signed", False),
        (f"{PRUNE} pruner=signed", False),
        (f"{PRUNE} pruner=signed callbacks.pruner.amount=2", True),
        (f"{PRUNE} pruner=dropout callbacks.pruner.amount=100", False),
        (f"{PRUNE} pruner=dropout callbacks.pruner.amount=101", True),
        (f"{PRUNE} pruner=gradient +callbacks.pruner.sparsity=0.9 +callbacks.pruner.end=50000", True),
        ("task=bcap_iris", True),
        ("task=bcap_iris pruner=least_squares pruner.widths=[9]", True),
        ("task=bcap_iris pruner=bcap pruner.widths=[9]", False),
        (f"{PRUNE} pruner=magnitude callbacks.pruner.amount=101", False),
        (f"{REGRESSION} +schedule.start=500", True),
        (f"{PERMUTED} callbacks.pruner.start=1", True),
        (f"{SYNTHETIC} schedule.start=500 +callbacks.pruner.rate=0.001", True),
        (REGRESSION, False),
        (f"{REGRESSION} +schedule.start=0", False),
        (f"{REGRESSION} +schedule.start=500 pruner=none", False),
        ("task=slow_regression schedule=rounds schedule.start=500", False),
        (f"{SYNTHETIC} schedule.start=500", False),
        (f"{PRUNE} schedule.start=500", False),
    ],
)
def test_only_affected_jobs_get_a_new_folder(monkeypatch, line, moves):
    corrected = folder(line)
    monkeypatch.setattr(identity, "CORRECTIONS", ())
    assert (corrected != folder(line)) == moves


def test_a_corrected_job_runs_again_and_is_not_pooled_with_the_earlier_one(regrow, monkeypatch):
    line = f"{REGRESSION} +schedule.start=500 runs=1"
    with monkeypatch.context() as earlier:
        earlier.setattr(identity, "CORRECTIONS", ())
        regrow(line)
    assert "already finished" not in regrow(line)
    assert sorted(label.endswith("+rate-start") for label in Sweep.load(regrow.results_dir).arms) == [False, True]
