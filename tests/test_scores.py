"""From a job's rows to each seed's score, and from those to an interval."""

import numpy as np
import pytest
import scipy.stats
from made_up import Job, compared

from regrow.errors import InputError, SettingWarning
from regrow.results import Comparison, Result
from regrow.results.arm import Arm
from regrow.results.score import Score, usual_direction
from regrow.results.statistics import Estimate, estimate

NAN = np.nan


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [(1, 1, 16), (0, 1, 6.2), (0.6, 1, 12), (0.59, 1, 28 / 3), (0, 0.4, 1.5), (0.2, 0.7, 3), (0.4, 0.4, 2)],
)
def test_a_part_of_a_run_leaves_out_its_start_and_includes_its_stop(start, stop, expected):
    arm = Arm([Job("seed=3", mse=[[1, 2, 4, 8, 16], [-1, -2, -4, -8, -16]])])
    assert arm.between("mse", start, stop).to_dict() == pytest.approx({3: expected, 4: -expected})


def test_rounding_lets_no_row_into_the_last_share():
    assert Arm([Job(mse=[range(1, 11)])]).between("mse", 1 - 0.9).tolist() == [6]


def test_the_whole_run_includes_a_row_at_step_0():
    job = Job(mse=[[3, 1]])
    job.metrics["step"] = [0, 10]
    assert Arm([job]).between("mse", 0).tolist() == [2]


def test_a_final_score_is_each_seeds_last_measured_value():
    (row,) = compared(Job(mse=[[9, 5, 1], [8, 3, NAN], [NAN] * 3]), last=0).rows
    assert (row.scores.to_dict(), row.estimate.mean, row.missing) == ({0: 1, 1: 3}, 2, [2])


def test_curves_have_the_steps_at_which_any_seed_was_measured():
    curves = Arm([Job(mse=[[1, NAN, 3], [4, NAN, NAN]])]).curves("mse")
    assert curves.fillna(0).to_dict() == {0: {10: 1, 30: 3}, 1: {10: 4, 30: 0}}


def test_a_seed_of_several_jobs_counts_once_and_one_of_an_unfinished_job_is_missing():
    unfinished = Job("seed=2", mse=[7, 7, 7])
    unfinished.finished = False
    arm = Arm([Job(mse=[1, 2]), unfinished, Job("seed=1", mse=[20, 3], diverged=[2])])
    assert (arm.between("mse", 1).to_dict(), arm.missing, arm.diverged) == ({0: 1, 1: 2, 2: 3}, [3, 4], [2])
    assert (arm.config["seed"], Arm([unfinished]).missing, Arm([unfinished]).diverged) == (0, [2, 3, 4], [])
    assert Arm([unfinished]).between("mse", 1).empty


def test_the_seeds_of_a_damaged_job_are_missing(tmp_path):
    Job("seed=1", mse=[2]).store(tmp_path / "job").metrics_path.write_bytes(b"damaged")
    with pytest.warns(SettingWarning, match="count as missing"):
        assert Arm([Job(mse=[1]), Result(tmp_path / "job")]).missing == [1]


def test_an_interval_is_students_over_the_measured_seeds():
    values = np.random.default_rng(0).normal(size=(3, 5))
    values[1, 2] = NAN
    band, expected = estimate(values), scipy.stats.ttest_1samp(values, 0, axis=1, nan_policy="omit")
    np.testing.assert_allclose([band.low, band.high], expected.confidence_interval())


@pytest.mark.parametrize(
    ("mean", "margin", "text"),
    [(12345.6, 0, "12,346"), (-1000, NAN, "-1,000"), (999.94, 0, "999.9"), (0, 0, "0"), (NAN, NAN, "-"),
     (-1e6, 1e-7, "-1,000,000"), (1e-6, 1e-15, "0.0000010000000000 ± 0.0000000000000010")],
)  # fmt: skip
def test_only_a_margin_beyond_rounding_error_sets_the_digits(mean, margin, text):
    assert str(Estimate(mean, margin)) == text


@pytest.mark.parametrize(
    "preferred",
    [
        ["val_loss", "val_loss_step", "val_acc", "train_loss", "train_acc", "test_loss", "epoch"],
        ["valid/acc", "loss", "test/acc", "regrow/sparsity"],
        ["validation_acc", "loss"],
    ],
)
def test_the_default_metric_is_nearest_to_a_validation_loss(preferred):
    for place, best in enumerate(preferred):
        assert Score.of({"metric": None, "last": 0}, preferred[place:][::-1]).metric == best


@pytest.mark.parametrize("key", ["also", "plot"])
def test_a_further_metric_must_have_been_logged(key):
    with pytest.raises(InputError, match=f"score.{key} must be one of a, b, not 'c'"):
        Score.of({"metric": "a", "last": 0, key: ["b", "c", "d"]}, ["a", "b"])


@pytest.mark.parametrize(("key", "value"), [("last", 1.5), ("last", -0.1), ("direction", "up")])
def test_a_question_out_of_range_is_refused(key, value):
    with pytest.raises(InputError, match=f"score.{key} must"):
        Score.of({"metric": "a", "last": 0, key: value}, ["a"])


@pytest.mark.parametrize(
    ("last", "text"), [(0, "at the end"), (1, "over the whole run"), (0.25, "over the last 25% of the run")]
)
def test_a_score_says_what_it_averages(last, text):
    assert str(Score.of({"metric": "mse", "last": last}, [])) == f"mse {text}"


def test_a_negated_metric_has_no_usual_direction():
    assert [usual_direction(name) for name in ("negative_loss", "top5Acc")] == [None, "max"]


def test_the_default_question_is_that_of_most_jobs_and_a_direction_stays_with_its_metric():
    rows = {"gain": [1], "cost": [2], "mse": [3]}
    usual = "score.metric=gain score.last=0.5 score.also=[gain,mse,gone] score.plot=[cost,gone]"
    jobs = [
        Job("task.lr=1 score.metric=cost score.direction=min", **rows),
        Job(f"task.lr=2 {usual}", **rows),
        Job(f"task.lr=3 {usual} score.direction=max", **rows),
    ]
    assert compared(*jobs).score == ("gain", 0.5, "max", ("mse",), ("cost",))
    assert compared(*jobs, metric="cost", last=0, also=[], plot=["mse"]).score == ("cost", 0, "min", (), ("mse",))
    assert compared(*jobs, direction="min").score.direction == "min"
    assert compared(Job(gain=[1])).score == ("gain", 0, None, (), ())


def test_jobs_without_rows_have_no_metric():
    assert Score.of({"metric": None, "last": 0}, []).metric == ""


def test_missing_and_diverged_seeds_are_in_order():
    unfinished = Job("seed=15", mse=[1, 1])
    unfinished.finished = False
    arm = Arm([Job("seed=7", mse=[np.inf, np.inf, NAN]), unfinished])
    (row,) = Comparison({"a": arm}).rows
    assert (arm.missing, row.missing, row.diverged) == ([15, 16], [9, 15, 16], [7, 8])
