"""What loggers are sent, and how a module's logged values become rows."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch

from regrow.jobs import recording
from regrow.jobs.privacy import HIDDEN, public, public_overrides
from regrow.jobs.recording import Recorder, Tracker, frame_of, replay
from regrow.tasks.history import History

INF, NAN = np.inf, np.nan


class Saving(Recorder):
    """`saved` has what was logged before the last `save`."""

    def __init__(self):
        super().__init__(Path())
        self.saved = []

    def save(self):
        self.saved = list(self.logged)


def test_a_logger_gets_each_measured_metrics_mean_and_interval():
    history, logger = History(["loss", "acc"], [0, 1, 2]), Saving()
    history.add(10, loss=torch.tensor([1.0, 2.0, 6.0]))
    history.add(20, loss=torch.tensor([NAN, 1e13, 1.0]), acc=1.0)
    Tracker([logger], "a/").catch_up(history, end=20)
    low, high = scipy.stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert logger.saved == [
        (10, pytest.approx({"a/diverged_seeds": 0, "a/loss": 3, "a/loss_low": low, "a/loss_high": high})),
        (20, {"a/diverged_seeds": 2, "a/loss": INF, "a/acc": INF}),
    ]


def test_a_long_run_is_thinned_and_keeps_its_first_and_last_row():
    logger, steps = Saving(), [0, 1, 2, 3, 5, 6, 999, 1000]
    Tracker([logger]).send([logger], ["loss"], steps, np.ones((8, 1, 1)), end=1000)
    assert logger.saved == [(step, {"diverged_seeds": 0, "loss": 1}) for step in (0, 2, 5, 999, 1000)]


def test_a_logger_that_carries_on_is_not_sent_the_checkpoints_rows_again(monkeypatch):
    fresh, resumed = Saving(), Saving()
    monkeypatch.setattr(recording, "starting_afresh", lambda loggers: loggers[:1])
    tracker, task = Tracker([fresh, resumed]), SimpleNamespace(history=History(["loss"], [0]), steps=2)
    task.history.add(1, loss=5.0)
    tracker.on_train_start(None, task)
    task.history.add(2, loss=7.0)
    for _ in range(2):
        tracker.on_train_batch_end(None, task)
    assert [[(step, row["loss"]) for step, row in logger.saved] for logger in (fresh, resumed)] == [
        [(1, 5), (2, 7)],
        [(2, 7)],
    ]


def test_the_recorder_keeps_numbers_and_replays_them():
    recorder, logger = Recorder(Path("job")), Saving()
    recorder.log_metrics({"loss": np.float32(0.5), "note": "text"})
    recorder.log_metrics({"epoch": 1}, 4)
    replay(recorder.logged, [logger])
    assert (logger.saved, recorder.save_dir) == ([(0, {"loss": 0.5}), (4, {"epoch": 1})], "job")


def test_logged_values_become_a_row_for_each_step():
    frame = frame_of(7, [(5, {"acc": 1, "seed": 9}), (2, {"acc": -INF}), (5, {"acc": 2}), (8, {"acc": NAN})])
    assert frame.fillna(-1).to_dict("list") == {
        "seed": [7, 7, 7], "step": [2, 5, 8], "acc": [INF, 2, INF], "logged/seed": [-1, 9, -1], "diverged": [False] * 3,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [([1, NAN, 1, 1], "0000"), ([NAN, 1, INF, NAN], "0011"), ([1, NAN, None, None], "0111"), ([1, None] * 2, "0000")],
)
def test_a_seed_has_diverged_once_a_loss_is_never_finite_again(losses, diverged):
    logged = [(step, {"val_loss": 1} | ({"train/loss": loss} if loss else {})) for step, loss in enumerate(losses)]
    assert frame_of(0, logged).diverged.tolist() == [digit == "1" for digit in diverged]


@pytest.mark.parametrize("value", [Path("mine"), SimpleNamespace(where="/home/me"), b"a/b"])
def test_an_object_that_holds_a_path_is_hidden(value):
    assert public({"a": {"b": value}}) == {"a": {"b": HIDDEN}}


def test_only_text_is_hidden_for_its_name_and_a_list_has_its_keys_name():
    kept = {"root": None, "file": 3, "dir": 0.5, "checkpoint": range, "profile": "a", "stop": {"monitor": ["a/b"]}}
    assert public(kept | {"files": ["a"]}) == kept | {"files": [HIDDEN]}


def test_overrides_that_hold_a_path_are_left_out():
    kept = ["task.lr=0.1", "~logger", "+score.metric=val/loss", "+monitor=val/loss"]
    assert public_overrides([*kept, "+root=mine", "~root=mine", "data_dir=a=b", "task.init=a/b=c"]) == kept
