"""Stored files that have been damaged, and a disk that is full."""

import os
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import IRIS, PRUNE, SYNTHETIC, same_bits
from lightning.pytorch.loggers import CSVLogger
from own_task import LINE
from test_own_task import EARLY
from test_stored import FORMAT_1

from regrow.cli import summary
from regrow.data.mnist import load_digits
from regrow.errors import Damaged, InputError, SettingWarning
from regrow.jobs import load_network
from regrow.models.loading import load, verify_archive
from regrow.ops.kernels.cache import _CheckedFiles
from regrow.results import Result, Sweep

SMALL = f"{SYNTHETIC} runs=2"


def change(path, at, mask=0x10):
    raw = bytearray(path.read_bytes())
    raw[at] ^= mask
    path.write_bytes(raw)


def zero(path, size=4096):
    raw = bytearray(path.read_bytes())
    size = min(size, len(raw) // 2)
    raw[(len(raw) - size) // 2 : (len(raw) + size) // 2] = bytes(size)
    path.write_bytes(raw)


def flip_a_bit_of_a_tensor(path):
    """Which `torch.load` does not notice."""
    with zipfile.ZipFile(path) as archive:
        tensors = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    largest = max(tensors, key=lambda raw: len(set(raw)))
    change(path, path.read_bytes().index(largest) + len(largest) // 2)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*/*/seed-0.pt")) + sorted(FORMAT_1.glob("syn*/*.ckpt")), ids=str)
def test_any_changed_byte_of_an_archive_is_noticed_or_harmless(path, tmp_path):
    def tensors(path):
        stored = torch.load(path)
        return stored.get("weights", stored.get("state_dict"))

    verify_archive(path, "")
    noticed = 0
    for at in np.random.default_rng(0).integers(path.stat().st_size, size=60):
        change(copy := Path(shutil.copyfile(path, tmp_path / "copy")), at)
        try:
            verify_archive(copy, "")
        except Damaged:
            noticed += 1
        else:
            torch.testing.assert_close(tensors(copy), tensors(path), rtol=0, atol=0, equal_nan=True)
    assert noticed > 20


@pytest.mark.parametrize("harm", [zero, flip_a_bit_of_a_tensor, truncate])
def test_a_damaged_network_is_trained_again(regrow, harm):
    first = regrow.result(line := f"{PRUNE} pruner=magnitude runs=2")
    rows = first.metrics
    shutil.rmtree(first.folder)
    (path,) = regrow.results_dir.glob("networks/*/seed-1.pt")
    harm(path)
    shown = regrow(line)
    assert f"{path} is damaged" in shown
    assert "training 1 networks" in shown
    same_bits(Result(first.folder).metrics, rows)


@pytest.mark.parametrize(("line", "step"), [(SMALL, 3000), (f"{LINE} runs=1", 1)], ids=["ours", "custom"])
def test_a_damaged_checkpoint_is_kept_and_its_job_starts_again(regrow, line, step):
    regrow.interrupt(line, step)
    flip_a_bit_of_a_tensor(path := regrow.jobs()[0].folder / "checkpoint.ckpt")
    damaged = path.read_bytes()
    assert f"{path} is damaged" in regrow(line)
    assert path.with_name("checkpoint.ckpt.bak").read_bytes() == damaged
    same_bits(regrow.jobs()[0].metrics, regrow.elsewhere("whole").result(line).metrics)


@pytest.mark.parametrize("line", [SMALL, f"{IRIS} runs=2", f"{LINE} runs=1"], ids=["stream", "classifier", "custom"])
def test_a_finished_job_rebuilds_any_file_of_its_results(regrow, line):
    job = regrow.result(line)
    rows, config = job.metrics, job.config
    for path in [*job.folder.glob("*.parquet"), job.folder / "config.yaml", job.folder / "provenance.json"]:
        zero(path)
        assert f"{path} is damaged" in regrow(line)
        (rebuilt := Result(job.folder)).verify()
        same_bits(rebuilt.metrics, rows)
        assert rebuilt.config == config
    assert "already finished" in regrow(line)


@pytest.mark.parametrize(
    ("line", "name"), [(SYNTHETIC, "checkpoint.ckpt"), (LINE, "network-seed-0.pt")], ids=["ours", "custom"]
)
def test_a_damaged_final_state_is_not_loaded_or_built_on_and_can_be_made_again(regrow, line, name):
    job = regrow.result(f"{line} runs=1")
    rows, weights = job.metrics, load_network(job).state_dict()
    flip_a_bit_of_a_tensor(path := job.folder / name)
    for loading in lambda: load_network(job), lambda: load(path, torch.nn.Identity()):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            loading()
    assert f"cannot build on {path}" in regrow(f"{line} runs=2")
    job.metrics_path.unlink()
    same_bits(regrow.result(f"{line} runs=1").metrics, rows)
    torch.testing.assert_close(load_network(job.folder).state_dict(), weights, rtol=0, atol=0)


def test_a_seed_that_cannot_be_taken_over_is_logged_once(regrow, monkeypatch):
    truncate(regrow.result(f"{LINE} runs=1").folder / "network-seed-0.pt")
    sent = Counter()
    monkeypatch.setattr(CSVLogger, "log_metrics", lambda logger, *_, **__: sent.update([logger.version]))
    assert "cannot build on" in regrow(f"{LINE} runs=2 logger=csv")
    assert sent["seed_0"] == sent["seed_1"] > 0


@pytest.mark.parametrize("ending", ["", EARLY], ids=["whole", "stopped early"])
@pytest.mark.parametrize(("name", "harm"), [("network-seed-0.pt", Path.unlink), ("checkpoint.ckpt", truncate)])
def test_a_custom_job_makes_either_of_its_final_files_again(regrow, ending, name, harm):
    job = regrow.result(line := f"{LINE} runs=1 trainer.max_epochs=4 {ending}")
    rows = job.metrics
    harm(job.folder / name)
    job.metrics_path.unlink()
    assert "checkpoint.ckpt" in regrow(line)
    same_bits(Result(job.folder).metrics, rows)
    verify_archive(job.folder / name, "")


@pytest.mark.parametrize("line", [SMALL, f"{IRIS} runs=2"], ids=["stream", "classifier"])
def test_metrics_without_a_checksum_are_held_against_the_final_checkpoints(regrow, line):
    job = regrow.result(line)
    rows, whole = job.metrics, job.metrics_path.read_bytes()
    job.describe(job.config, {key: value for key, value in job.provenance.items() if key != "checksums"})
    same_bits(Result(job.folder).metrics, rows)
    for value in rows.iloc[[1, -2], 2]:
        change(job.metrics_path, whole.index(np.float64(value).tobytes()) + 2)
        with pytest.raises(Damaged):
            Result(job.folder).verify()
        job.metrics_path.write_bytes(whole)


def test_results_of_format_1_pass_until_a_sector_is_lost(tmp_path):
    for folder in shutil.copytree(FORMAT_1, tmp_path / "results").glob("*-*"):
        Result(folder).verify()
        zero(folder / "metrics.parquet", 512)
        with pytest.raises(Damaged, match=r"metrics\.parquet"):
            Result(folder).verify()


def other_setting(path):
    path.write_text(path.read_text().replace("lr: 0.003", "lr: 0.008"))


def in_a_folders_way(path):
    path.unlink()
    path.mkdir()


@pytest.mark.plots
def test_a_summary_names_each_job_that_it_cannot_read_and_goes_on(regrow, tmp_path):
    regrow(f"-m {SMALL} task.lr=0.003,0.01")
    name = next(job.folder.name for job in regrow.jobs() if job.config["task"]["lr"] == 0.003)
    files, harms = ("config.yaml", "provenance.json", "metrics.parquet"), (zero, truncate, in_a_folders_way)
    cases = [(file, harm) for file in files for harm in harms]
    for number, (file, harm) in enumerate([*cases, (files[0], other_setting), *((f, Path.unlink) for f in files[:2])]):
        results = shutil.copytree(regrow.results_dir, tmp_path / str(number))
        harm(results / name / file)
        with pytest.warns(SettingWarning, match=f"{name}/{file}"):
            table = Sweep.load(results).table()
        assert table.seeds.tolist() == ([0, 2] if file == "metrics.parquet" else [2])
    with pytest.warns(SettingWarning, match=name):
        assert "Plot:" in regrow.call(summary.main, [f"results_dir={results}"])


def test_line_ends_and_a_byte_order_mark_are_no_damage(regrow):
    job = regrow.result(SMALL)
    for path in job.folder / "config.yaml", job.folder / "provenance.json":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert "already finished" in regrow(SMALL)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("name", ["checkpoint.ckpt", "provenance.json", "metrics.parquet", "synthetic.png"])
def test_a_full_disk_is_named_and_loses_nothing(regrow, monkeypatch, name):
    def on_a_full_disk(path, new_name):
        """Makes the partial file a link to the device that is always full."""
        renamed = with_name(path, new_name)
        if new_name.startswith(f".{name}."):
            renamed.symlink_to("/dev/full")
        return renamed

    finished, with_name = regrow.result(SMALL), Path.with_name
    before = {path: path.read_bytes() for path in finished.folder.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "with_name", on_a_full_disk)
        assert f"{name} (No space left on device)" in regrow.refusal(f"-m {SMALL} seed=0,5")
    assert {path: path.read_bytes() for path in finished.folder.iterdir()} == before
    assert not list(regrow.results_dir.glob("*/.*.partial"))
    same_bits(regrow.result(f"{SMALL} seed=5").metrics, regrow.elsewhere("roomy").result(f"{SMALL} seed=5").metrics)


def test_a_damaged_kernel_is_not_run(tmp_path):
    cache, code = _CheckedFiles(str(tmp_path), "kernel", 0), np.random.default_rng(0).bytes(20_000)
    for suffix in "nbc", "nbi":
        cache.save("signature", code)
        assert cache.load("signature") == code
        zero(*tmp_path.glob(f"*.{suffix}"))
        assert cache.load("signature") is None


def test_damaged_data_is_refused_and_edited_data_named(real_data, tmp_path):
    raw = shutil.copytree(Path(real_data) / "MNIST", tmp_path / "MNIST", copy_function=shutil.copyfile) / "raw"
    change(path := raw / "t10k-images-idx3-ubyte", 5000)
    with pytest.warns(SettingWarning, match=f"{path.name} is not the published file") as heard:
        load_digits(tmp_path)
    assert len(heard) == 1
    zero(path)
    with pytest.raises(InputError, match=f"{path.name} is truncated or damaged"):
        load_digits(tmp_path)
