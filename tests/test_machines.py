"""Schedulers, and machines whose cores, memory and GPUs are shared."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from commands import IRIS, SYNTHETIC, same_bits
from omegaconf import OmegaConf
from test_jobs import JOBS

from regrow import machine
from regrow.errors import InputError, Stopped
from regrow.jobs import devices, signals
from regrow.jobs.launching import capacity
from regrow.tasks import Synthetic

TESTS = Path(__file__).parent


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (state := tmp_path / "slurm").mkdir()
    for name in "sbatch", "srun", "scontrol", "sacct":
        (state / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{TESTS / "mock_slurm.py"}" {name} "$@"\n')
        (state / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(state), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("MOCK_SLURM", str(state))
    return state


def test_a_job_that_is_pre_empted_and_then_meets_its_time_limit_ends_with_the_same_bits(regrow, slurm):
    """A pre-emption is SIGTERM and then SIGUSR2. Under 10 minutes, submitit takes each warning for the time limit."""
    (slurm / "plan").write_text("SIGTERM SIGUSR2\nSIGUSR2")
    line = f"{SYNTHETIC} runs=2 estimator=ideal checkpoint_seconds=1000"
    waiting = "+callbacks.wait={_target_:waiting.AwaitSignals,steps:[1000,2000,4000]}"
    regrow(f"-m {line} {waiting} hydra/launcher=slurm hydra.launcher.timeout_min=5")
    assert (slurm / "starts").read_text().split() == ["0", "2000", "4000"]
    assert "--signal=USR2@120" in (slurm / "script").read_text()
    same_bits(regrow.jobs()[0].metrics, regrow.elsewhere("whole").result(line).metrics)


@pytest.fixture
def scheduler():
    """Stands in for submitit's handler of SIGUSR2, which raises what is put into the list."""

    def handler(number, frame):
        raise endings[0]

    endings, previous = [], signal.signal(signal.SIGUSR2, handler)
    with signals.under_submitit():
        yield endings
    signal.signal(signal.SIGUSR2, previous)


def test_a_requeue_outside_a_fit_is_no_failure_and_the_last_one_is_explained(scheduler):
    from submitit.core.utils import UncompletedJobError

    scheduler[:] = [SystemExit(144)]
    with pytest.raises(Stopped, match="144"):
        signal.raise_signal(signal.SIGUSR2)
    scheduler[:] = [UncompletedJobError("timed-out too many times")]
    with pytest.raises(InputError, match="max_num_timeout"):
        signal.raise_signal(signal.SIGUSR2)


def test_a_classifier_saves_the_epoch_in_which_it_is_stopped(regrow):
    regrow.interrupt(f"{IRIS} runs=1 checkpoint_seconds=1000", 500)
    assert torch.load(regrow.jobs()[0].folder / "checkpoint.ckpt")["state_dict"]["_extra_state"]["position"] >= 500


@pytest.mark.parametrize(
    ("memberships", "limits", "environment", "megabytes"),
    [
        ("0::/", {"memory.max": 300}, {}, 300),
        ("0::/job/step/task", {"job/memory.max": 200, "job/step/task/memory.max": None}, {}, 200),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 100}, {}, 100),
        ("0::/", {"memory.max": 300}, {"SLURM_MEM_PER_NODE": "250"}, 250),
        ("0::/", {"memory.max": 300}, {"SLURM_MEM_PER_NODE": "0"}, 300),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "40", "SLURM_CPUS_ON_NODE": "3"}, 120),
    ],
)
def test_memory_is_what_a_container_or_slurm_allows(tmp_path, monkeypatch, memberships, limits, environment, megabytes):
    (tmp_path / "cgroup").write_text(memberships)
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit * 2**20}\n" if limit else "max\n")
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert machine.memory() == megabytes * 2**20
    with pytest.raises(InputError, match=f"may use {megabytes / 1024:.1f}"):
        Synthetic(range(1000), 20_000)


def test_local_launchers_share_the_allocations_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    joblib, local = (OmegaConf.create({"_target_": kind, "n_jobs": -1}) for kind in ("JoblibLauncher", "LocalLauncher"))
    assert [capacity(joblib, jobs) for jobs in (1, 3, 20)] == [(1, 8), (3, 2), (20, 1)]
    assert capacity(local, 20) == (8, 1)


@pytest.mark.parametrize(("theirs", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "active"}, None)])
def test_idle_threads_soon_sleep_unless_the_user_has_chosen(regrow, monkeypatch, theirs, spins):
    monkeypatch.setattr(os, "environ", dict(theirs))
    regrow.refusal("+colour=red")
    assert os.environ.get("GOMP_SPINCOUNT") == spins


def gpu_taken(seats, barrier, accelerator):
    with devices.sharing_gpus(seats):
        taken = [devices.placed({"accelerator": accelerator, "devices": 1})["devices"] for _ in range(2)]
    barrier.wait()
    return taken


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("accelerator", "expected"), [("gpu", [[0], [0], [1], [1], [2]]), ("cpu", [1] * 5)])
def test_workers_take_the_gpus_in_turn_and_keep_them(tmp_path, monkeypatch, accelerator, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    fork = multiprocessing.get_context("fork")
    with fork.Manager() as manager, ProcessPoolExecutor(5, fork) as pool:
        taken = list(pool.map(gpu_taken, [tmp_path] * 5, [manager.Barrier(5)] * 5, [accelerator] * 5))
    assert sorted(taken) == [[each, each] for each in expected]
    with devices.sharing_gpus(tmp_path):
        assert devices.placed({"accelerator": "gpu", "devices": [2]})["devices"] == [2]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_under_deterministic_algorithms(regrow, name):
    """They also fill new tensors with NaN, which shows any that is read before it is written."""
    line = f"{JOBS[name]} runs=1 kernels=false"
    try:
        strict = regrow.result(f"{line} +trainer.deterministic=true")
    finally:
        torch.use_deterministic_algorithms(False)
    same_bits(strict.metrics, regrow.result(line).metrics)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory (MPS allocated")]
)
def test_an_exhausted_device_is_named(regrow, monkeypatch, error):
    def advance(*_):
        raise error

    monkeypatch.setattr(Synthetic, "advance", advance)
    assert "The device's memory is too small" in regrow.refusal(f"{SYNTHETIC} runs=1")


def test_no_object_stays_frozen_at_exit():
    """Libraries with C++ bindings would report such objects as leaks."""
    script = (
        "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count()))\n"
        "from regrow.jobs.building import importing\n"
        "with importing(): pass\n"
        "print(gc.get_freeze_count() > 0)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "0"]
