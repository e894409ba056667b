"""Which stored jobs are loaded, what sets them apart, and which is whose baseline."""

import hashlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from made_up import Job, config_of

import regrow.results
from regrow.errors import InputError, SettingWarning
from regrow.results import Sweep
from regrow.results.differences import differing, unlike
from regrow.results.folders import digest, slug, writable
from regrow.results.selection import baselines_of, chosen, parsed
from regrow.results.settings import flatten, idle_groups, references

LINES = [
    "pruner=none task.lr=1",
    "pruner=none task.lr=2",
    "pruner=none task.lr=1 seed=5",
    "pruner=none task.lr=1 task=other",
    "pruner=a task.lr=1 pruner.p=1 task.hidden=[2,2]",
    "pruner=a task.lr=2 pruner.p=2 task.hidden=[2]",
    "pruner=b task.lr=1 pruner.p=2",
]


@pytest.fixture(scope="module")
def jobs():
    return [Job(line, folder=f"results/{place}") for place, line in enumerate(LINES)]


@pytest.mark.parametrize(
    ("where", "baseline", "expected"),
    [
        ({"task.lr": 2}, None, "15"),
        ({"pruner": ["a", "b"], "task.lr": 1}, None, "46"),
        ({"task.hidden": [2, 2]}, None, "4"),
        ({"task.hidden": [[2], [2, 2]]}, None, "45"),
        ({"seed": 5}, None, "2"),
        ({"method": "prune"}, None, "456"),
        ({"pruner": "a", "task.lr": 1}, "pruner=none", "024"),
        ({"pruner": "a", "task.lr": 1, "seed": 0}, "pruner=none", "04"),
        ({"pruner": "a", "pruner.p": 1}, "pruner=b", "46"),
        ({"task.hidden": [2]}, {"pruner": "none", "task.lr": 2}, "15"),
    ],
)
def test_jobs_are_chosen_by_their_settings_and_bring_their_baselines(jobs, where, baseline, expected):
    assert "".join(job.folder.name for job in chosen(jobs, where, baseline)) == expected


def test_a_baseline_has_the_number_of_runs_that_is_asked_for():
    jobs = [Job(folder="0"), Job(mse=[1, 2], folder="1"), Job("pruner=a", folder="2")]
    assert chosen(jobs, {"pruner": "a", "runs": 1}, "pruner=none") == jobs[::2]


@pytest.mark.parametrize(("key", "found"), [("pruner.p", "1, 2"), ("pruner.q", "no such key")])
def test_a_choice_of_no_job_lists_what_there_is(jobs, key, found):
    with pytest.raises(InputError, match=rf"No job in results has {key}=3\. Found: {found}\.$"):
        chosen(jobs, {key: 3}, None)


@pytest.mark.parametrize("text", ["none", "pruner=a,b", "", "pruner=a task.lr=1,2"])
def test_a_baseline_is_one_value_for_each_key(text):
    with pytest.raises(InputError, match="baseline must be KEY=VALUE"):
        parsed(text)


@pytest.mark.parametrize(
    ("baseline", "lines", "expected"),
    [
        ("pruner=none", ["task.lr=1", "task.lr=2", "pruner=a task.lr=2", "pruner=a task.lr=3"], [0, 1, 1, None]),
        ("pruner=none", ["", "task.extra=1", "pruner=a task.extra=1"], [0, 1, 1]),
        ("pruner=none", ["", "pruner=a task.extra=1"], [0, None]),
        ("pruner=a", ["pruner=a pruner.p=1", "pruner=b pruner.p=2"], [0, 0]),
        ("pruner=a", ["pruner=a pruner.p=1", "pruner=a pruner.p=2", "pruner=b pruner.p=2"], [0, 1, 1]),
        ("pruner=none", ["task.extra=1", "pruner=a"], [0, None]),
        ("pruner=a", ["pruner=a", "pruner=b", "pruner=b callbacks.pruner._target_=a.BCAP"], [0, 0, 0]),
    ],
)
def test_a_methods_baseline_is_the_nearest_that_differs_in_nothing_else(baseline, lines, expected):
    arms = Sweep.of(map(Job, lines)).arms
    pairs, places = baselines_of(arms, baseline), {arm: place for place, arm in enumerate(arms.values())}
    assert [places.get(pairs.get(arm)) for arm in places] == expected


@pytest.mark.parametrize(
    ("first", "second", "keys", "problem"),
    [
        ("pruner=a pruner.p=1", "pruner=b", "pruner", ""),
        ("pruner=a pruner.p=1", "pruner=a", "pruner.p", ""),
        ("pruner=a pruner.x.y=1", "pruner=b", "pruner", ""),
        ("pruner=a pruner._target_=A", "pruner=b pruner._target_=B", "pruner", ""),
        ("pruner=a pruner._target_=A", "pruner=a pruner._target_=B", "pruner._target_", ""),
        ("pruner=a schedule=x generator=g schedule.every=1", "", "pruner", ""),
        ("pruner=a schedule=x", "pruner=a schedule=y", "schedule", ""),
        ("pruner=a schedule.amount=1", "pruner=a schedule.amount=2", "schedule.amount", "schedule.amount"),
        ("pruner=a callbacks.pruner.amount=1", "pruner=a", "callbacks.pruner.amount", "callbacks.pruner.amount"),
        ("estimator=a decorrelator.share=1", "", "estimator", ""),
        ("estimator=a estimator.p=1", "estimator=a estimator.p=2", "estimator.p", ""),
        ("estimator=a decorrelator.share=1", "estimator=a decorrelator.share=2", "decorrelator.share", ""),
        ("schedule.every=1 generator=g decorrelator.share=1", "schedule.every=2 decorrelator.share=2", "", ""),
        ("trainer.enable_progress_bar=true seed=1 threads=2 data.data_dir=a", "", "", ""),
        ("task.optimizer.lr=1 data.batch_size=1", "", "data.batch_size task.optimizer.lr", ""),
        ("trainer.limit_val_batches=1 data.noise=1", "", *["data.noise trainer.limit_val_batches"] * 2),
    ],
)
def test_a_difference_is_named_once_and_only_if_it_had_an_effect(first, second, keys, problem):
    pair = [Job(first), Job(second)]
    assert (differing(pair), unlike(pair)) == (keys.split(), problem.split())


def test_a_key_that_is_set_apart_from_its_original_in_one_job_is_a_difference():
    first, second = (Job(f"pruner=a schedule.amount={amount}") for amount in (1, 2))
    edited = Job("pruner=a schedule.amount=1 callbacks.pruner.amount=3")
    assert differing([first, edited]) == unlike([first, edited]) == ["callbacks.pruner.amount"]
    assert unlike([second, edited]) == ["schedule.amount"]


def test_a_key_that_only_some_jobs_of_an_option_have_is_a_difference():
    assert differing([Job("pruner=a pruner.p=1"), Job("pruner=a"), Job("pruner=b")]) == ["pruner", "pruner.p"]


def test_the_method_comes_before_any_setting():
    assert differing([Job("pruner=a steps=1"), Job("pruner=a callbacks.pruner._target_=a.BCAP")]) == ["method", "steps"]


def test_differences_come_in_order_of_how_much_they_tell():
    groups = ["task", "pruner", "estimator", "generator"]
    keys = [*groups, "schedule.every", "pruner.p", "estimator.p", "generator.p", "decorrelator.share", "steps"]
    keys += ["data.noise", "task.lr", "kernels"]
    pair = [Job(" ".join(f"{key}={value}" for key in reversed(keys)), data=str(value)) for value in (1, 2)]
    assert differing(pair) == [*keys, "data.fingerprint"]


def test_only_a_key_that_has_its_originals_value_repeats_it():
    line = (
        "pruner=a schedule.every=5 task.log_every=5 schedule.start=1 task.log_start=1 task.width=3 width=3 data_dir=d"
    )
    found = {"callbacks.pruner.criterion": "pruner"}
    found |= {f"callbacks.pruner.{key}": f"schedule.{key}" for key in ("every", "start")}
    assert references(config_of(line), {"task.width": "width", "steps": "width"}) == found | {"task.width": "width"}
    line += " task._target_=regrow.tasks.MnistPrune task.data_dir=d data.data_dir=d"
    found |= {"task.log_every": "schedule.every", "task.log_start": "schedule.start"}
    found |= {"task.data_dir": "data_dir", "data.data_dir": "data_dir"}
    config = config_of(f"{line} results_dir=r task.networks.results_dir=r generator=g")
    config["task"]["data"] = config["data"]
    config["callbacks"]["pruner"] |= {"merger": config["pruner"], "generator": config["generator"]}
    found |= {"callbacks.pruner.merger": "pruner", "callbacks.pruner.generator": "generator", "task.data": "data"}
    assert references(config, {}) == found | {"task.networks.results_dir": "results_dir"}


def test_the_keys_of_a_callback_that_does_not_run_are_idle():
    assert idle_groups(config_of("pruner=a")) == {"decorrelator": "estimator", "callbacks.estimator": "estimator"}
    idle = ["schedule", "generator", "growth", "method", "callbacks.pruner"]
    assert idle_groups(config_of("estimator=a")) == dict.fromkeys(idle, "pruner")


@pytest.mark.parametrize(
    ("target", "method"),
    [("a.b.WeightPruner", "prune"), ("a.GenerateAndTest", "replace"), ("a.BCAP", "merge"), ("a.Mine", "Mine")],
)
def test_the_method_is_read_off_the_callback(target, method):
    assert Job(f"pruner=a callbacks.pruner._target_={target}").settings["method"] == method


def test_only_our_own_classes_lose_their_paths():
    ours, theirs = ({"_target_": name, "data_dir": "d", "results_dir": "r"} for name in ("regrow.A", "mine.B"))
    assert dict(flatten({"a": ours, "b": theirs | {"_name_": "b", "sizes": [1, {"c": 2}]}})) == {
        "a": "regrow.A", "a._target_": "regrow.A",
        "b": "b", "b._target_": "mine.B", "b.data_dir": "d", "b.results_dir": "r", "b.sizes": '[1,{"c":2}]',
    }  # fmt: skip


def test_loaded_jobs_are_pooled_and_ordered_with_none_first_and_numbers_by_size(tmp_path, monkeypatch):
    lines = [
        "task.size=b",
        "task.size=10",
        "task.size=none",
        "task.size=9.5",
        "task.size=9.5 seed=1",
        "task.size=a",
        "",
    ]
    for place, line in enumerate(lines):
        Job(line, mse=[place]).store(tmp_path / str(place))
    monkeypatch.setenv("HOME", str(tmp_path))
    frame = Sweep.load("~").frame()
    assert frame.mse.to_dict() == dict(enumerate([2, 6, 3, 4, 1, 5, 0]))
    assert frame.loc[3, ["method", "task.size", "seed"]].tolist() == ["task.size=9.5", 9.5, 1]
    (tmp_path / "jobs.json").write_text(json.dumps({"pair": ["1", "5"]}))
    assert [job.folder.name for job in Sweep.listed(tmp_path, tmp_path / "jobs.json").arms["pair"].results] == [*"15"]


def test_a_folder_that_only_looks_like_a_job_is_named_and_any_other_is_passed_over(tmp_path):
    for name, file in (f"lost-{'0' * 12}", "metrics.parquet"), ("mine", "metrics.parquet"), (f"a-{'1' * 12}", "notes"):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).touch()
    Job().store(tmp_path / f"renamed-{'2' * 12}")
    with pytest.warns(SettingWarning) as heard, pytest.raises(InputError, match="holds no results"):
        Sweep.load(tmp_path)
    assert [str(warning.message).partition("-")[0] for warning in heard] == ["lost", "renamed"]


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        ([""], ["task=toy"]),
        (["pruner=a estimator=b"], ["pruner=a estimator=b"]),
        (["task.lr=1", "task.lr='1'"], ["task.lr=1", "task.lr=1 (job)"]),
    ],
)
def test_every_arm_has_a_label_of_its_own(lines, labels):
    assert list(Sweep.of(map(Job, lines)).arms) == labels


def test_each_task_is_compared_apart_and_one_table_holds_them_all():
    sweep = Sweep.of([Job("pruner=a", mse=[2]), Job("pruner=b", mse=[1]), Job("task=other pruner=a", acc=[3])])
    assert {task: list(part.arms) for task, part in sweep.by_task().items()} == {
        "toy": ["pruner=a", "pruner=b"],
        "other": ["pruner=a"],
    }
    assert sweep.table()[["method", "task", "metric", "mean", "best"]].values.tolist() == [
        ["task=toy pruner=a", "toy", "mse", 2, False],
        ["task=toy pruner=b", "toy", "mse", 1, True],
        ["task=other pruner=a", "other", "acc", 3, True],
    ]
    with pytest.warns(SettingWarning, match="task=toy is left out"):
        assert list(sweep.compare(metric="acc")) == ["other"]
    named = Sweep({"mine": sweep.arms["task=toy pruner=a"]})
    assert list(named.by_task()["toy"].arms) == ["mine"]


def test_the_method_group_has_a_column_beside_the_label():
    sweep = Sweep.of([Job("pruner=a"), Job("pruner=a callbacks.pruner._target_=a.BCAP")])
    assert sweep.table()[["method", "method_option"]].values[1].tolist() == ["method=merge", "merge"]


def test_a_digest_takes_numbers_by_value_and_keys_in_any_order():
    expected = hashlib.sha256(b'{"a": [1.0, true], "b": 9007199254740993}').hexdigest()[:12]
    assert digest({"b": 2**53 + 1, "a": [1, True]}) == expected


def test_a_slug_is_a_short_and_harmless_name():
    assert (slug("../a b/X=1.5+-_."), slug("X" * 99)) == ("a_b_X=1.5+-", "X" * 80)


def test_a_folder_is_made_or_its_key_is_named(tmp_path):
    assert writable(writable(tmp_path / "a" / "b")) == tmp_path / "a" / "b"
    with pytest.raises(InputError, match="Set results_dir to"):
        writable(Path(__file__) / "a")


def test_a_folder_that_takes_no_file_is_refused(tmp_path, monkeypatch):
    """Permissions would not stop root."""
    monkeypatch.setattr(tempfile, "TemporaryFile", probe := mock.Mock(side_effect=OSError(30, "Read-only")))
    with pytest.raises(InputError, match="Read-only"):
        writable(tmp_path)
    probe.assert_called_once_with(dir=tmp_path)


def test_the_package_has_only_its_public_names():
    assert [getattr(regrow.results, name).__name__ for name in regrow.results.__all__] == regrow.results.__all__
    assert not hasattr(regrow.results, "Other")
