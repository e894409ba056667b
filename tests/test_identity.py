"""What makes one job another: its settings, the versions of its methods, the user's source and their data."""

import hashlib
import importlib
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from made_up import config_of

from regrow.jobs import identity
from regrow.jobs.sources import forget_sources, sources_of
from regrow.results import Result
from regrow.results.folders import digest

STORED = sorted((Path(__file__).parent / "stored" / "format-1").glob("*/config.yaml"))
PRUNER = "pruner=a pruner._target_=regrow.criteria"
STREAM = "task._target_=regrow.tasks.MnistPrune"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """`project(files)` writes modules, each ending with its name, and forgets what was imported or read before."""
    for folder in "", "site-packages", "dist-packages":
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    known = set(sys.modules)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n# {name}")
        for name in sys.modules.keys() - known:
            if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
                del sys.modules[name]
        importlib.invalidate_caches()
        forget_sources()

    yield write
    write({})


def files_of(module):
    sources = sources_of(importlib.import_module(module).Mine)
    return [bytes.fromhex(source).decode().rpartition("# ")[2] for source in sources]


def name_of(line, data=""):
    config = config_of(line)
    return identity.folder_name(config, identity.method_versions(config), data)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_a_stored_job_has_the_name_that_its_release_gave_it(path):
    job = Result(path.parent)
    assert identity.folder_name(job.config, job.provenance["methods"], job.provenance["data"]) == job.folder.name


def test_all_that_can_change_the_results_changes_the_name_and_nothing_else_does():
    changes = ["", "task.lr=1", "callbacks.a=1", "trainer.precision=16", "seed=1", "runs=3", "steps=1", "kernels=false"]
    assert len({*map(name_of, changes), name_of("", data="other")}) == len(changes) + 1
    assert name_of("threads=2 task.data_dir=a task.results_dir=b trainer.enable_progress_bar=0 logger=a") == name_of("")
    assert identity.folder_name(config_of("") | {"task": {}}, {}, "").startswith("custom-")


@pytest.mark.parametrize(
    "key", ["task.module", "task.data", "pruner", "estimator", "generator", "callbacks.own", "trainer.profiler"]
)
def test_an_edit_to_the_users_class_makes_another_job(project, key):
    names = []
    for width in 1, 2, 1:
        project({"mine.py": f"class Mine:\n    width = {width}"})
        names.append(name_of(f"{key}._target_=mine.Mine"))
    assert names[0] == names[2] != names[1]


def test_a_new_command_reads_the_imports_again(project):
    project({"mine.py": "class Mine: pass", "extra.py": ""})
    assert files_of("mine") == ["mine.py"]
    project({"mine.py": "import extra\nclass Mine: pass"})
    assert files_of("mine") == ["mine.py", "extra.py"]


@pytest.mark.parametrize(("declared", "version"), [("3", "3"), ("'b'", "b"), ("property(id)", "1")])
def test_a_users_version_comes_before_the_digest_of_their_source(project, tmp_path, declared, version):
    project({"mine.py": f"class Mine:\n    version = {declared}"})
    versions = identity.method_versions(config_of("task.module._target_=mine.Mine task.act._target_=torch.relu"))
    source = digest([(tmp_path / "mine.py").read_bytes().hex()])
    assert versions == {"task.module": f"{version}+{source}", "task.act": 1}


def test_the_sources_are_the_classs_its_bases_and_all_the_users_modules_that_they_import(project):
    model = """
import json, numpy, far
from lab.deep.base import Base
def later():
    import absent, broken, loose.part, far.nothing, regrow.errors
    from .. import sibling
    from ... import beyond
class Mine(Base): pass
"""
    files = {"lab/deep/model.py": model, "lab/deep/base.py": "import torch\nclass Base(torch.nn.Module): pass"}
    imported = {
        "broken.py": "def (",
        "far.py": "def later():\n    import farther\n    from . import unused",
        "farther.py": "import far",
        "lab/__init__.py": "from .setup import *",
        "lab/deep/__init__.py": "",
        "lab/setup.py": "",
        "lab/sibling.py": "",
        "loose/part.py": "",
    }
    project(files | imported | {"lab/unused.py": "", "unused.py": "", "beyond.py": ""})
    assert files_of("lab.deep.model") == [*files, *imported]
    assert {"farther", "lab.sibling", "loose"}.isdisjoint(sys.modules)


def test_a_module_that_was_made_in_memory_is_passed_over(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "made", type(sys)("made"))
    project({"mine.py": "import made\nclass Mine: pass"})
    assert files_of("mine") == ["mine.py"]


def test_a_function_has_its_source_too(project):
    project({"mine.py": "def Mine(): pass"})
    assert files_of("mine") == ["mine.py"]


@pytest.mark.parametrize("target", [identity.Signed, torch.nn.Linear, identity.LightningModule, Path, [].append])
def test_code_that_has_a_version_has_no_sources(target):
    assert sources_of(target) == []


def test_an_installed_package_counts_as_a_whole_only_if_it_defines_the_class(project):
    files = {
        "site-packages/zoo/__init__.py": "",
        "site-packages/zoo/nets.py": "import beside\nfrom core.nets import Base\nclass Mine(Base): pass",
        "site-packages/zoo/deep/unused.py": "",
        "dist-packages/core/__init__.py": "",
        "dist-packages/core/unused.py": "",
        "dist-packages/core/nets.py": "class Base: pass",
    }
    project(files | {"site-packages/beside.py": "", "mine.py": "import zoo.nets\nclass Mine: pass"})
    assert set(files_of("zoo.nets")) == set(files)
    assert files_of("mine") == ["mine.py"]


def test_a_class_in_an_installed_single_file_has_that_file(project):
    project({"site-packages/single.py": "class Mine: pass"})
    assert files_of("single") == ["site-packages/single.py"]


def test_the_fingerprint_has_the_paths_and_the_content_of_each_data_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rows.csv").write_text("1,2")
    data = {"_target_": "mine.Data", "size": 3, "folder": "~"}
    assert identity.custom_fingerprint({"data": data}) == ""
    nested = {"data": data, "module": {"_target_": "mine.Net", "results_dir": "a"}}
    assert identity.custom_fingerprint(nested) == digest([{"module.results_dir": "a"}, {}])
    expected = digest([{}, {"file": hashlib.sha256(b"1,2").hexdigest()}])
    assert identity.custom_fingerprint({"data": data | {"file": "~/rows.csv"}}) == expected
    deep = {"data": {"inner": data | {"data_dir": "a"}}}
    assert identity.custom_fingerprint(deep) == digest([{"data.inner.data_dir": "a"}, {}])


@pytest.mark.parametrize(
    ("line", "key", "version"),
    [
        (f"{PRUNER}.Signed task._target_=regrow.tasks.SlowRegression", "pruner", "1+plasticity-tasks"),
        (f"{PRUNER}.Gradient", "callbacks.pruner", "1+anchored"),
        (f"{PRUNER}.Gradient callbacks.pruner.anchor=false", "callbacks.pruner", 1),
        (f"{PRUNER}.Magnitude", "callbacks.pruner", 1),
        (f"{PRUNER}.Signed {STREAM}", "callbacks.pruner", 1),
        ("pruner=a pruner._target_=torch.relu", "callbacks.pruner", 1),
        ("pruner=a pruner._target_=torch.nn.ReLU", "callbacks.pruner", 1),
        ("task.merger._target_=regrow.merging.Grouped", "task.merger", "1+held-out"),
        ("task.merger._target_=regrow.merging.Grouped task.merger.epsilon=0", "task.merger", 1),
        ("task.merger._target_=regrow.merging.Grouped task.merger.angle=5", "task.merger", 1),
        ("task.a._target_=regrow.callbacks.WeightPruner", "task.a", 1),
        ("task.a._target_=regrow.callbacks.GenerateAndTest task.a.rate=1 task.a.start=1", "task.a", "1+rate-start"),
    ],
)
def test_a_correction_has_its_name_in_the_version_of_the_jobs_that_it_affects(line, key, version):
    assert identity.method_versions(config_of(line))[key] == version


def test_the_provenance_has_the_versions_and_the_hardware():
    found = identity.provenance(torch.device("cpu"))
    assert list(found) == ["versions", "commit", "hardware"]
    assert list(found["versions"]) == ["python", "regrow", "torch", "lightning", "numba", "numpy", "hydra-core"]
    assert found["versions"]["python"] == platform.python_version()
    assert found["hardware"].pop("cpu").startswith(platform.machine())
    assert found["hardware"] == {"device": "cpu", "threads": 1}


def test_an_accelerator_is_named_if_it_has_a_name(monkeypatch):
    monkeypatch.setattr(identity, "_commit", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"card {device.index}")
    names = [identity.provenance(torch.device(kind))["hardware"]["device"] for kind in ("cuda:1", "mps")]
    assert names == ["card 1", "mps"]


def test_the_commit_is_that_of_our_own_checkout_and_says_if_it_is_dirty(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()

    def commit(checkout):
        monkeypatch.setattr(identity, "__file__", str(checkout / "src/regrow/jobs/identity.py"))
        return identity._commit()

    (tmp_path / "installed").mkdir()
    (tmp_path / "file").write_text("a")
    git("init")
    assert commit(tmp_path) is None
    for arguments in ["add", "file"], ["commit", "-m", "a"], ["tag", "-a", "v1", "-m", "a"]:
        git(*arguments)
    (tmp_path / "file").write_text("bb")
    assert (commit(tmp_path), commit(tmp_path / "installed")) == (f"{git('rev-parse', 'HEAD')}-dirty", None)
