"""Uploads, and failed requests, against a mock of wandb's service."""

import getpass
import os
import re
import socket
from unittest import mock

import pytest
import wandb
from filelock import FileLock
from own_task import LINE
from wandb_server import HANG_UP, Server

from regrow.cli import dashboard, sync
from regrow.jobs import tracking
from regrow.jobs.wandb_failures import Failure

OURS = "task=synthetic steps=20 task.log_every=10 schedule.every=10 task.maturity=5 runs=1 kernels=false logger=wandb"
CUSTOM = f"{LINE} trainer.max_epochs=1 logger=wandb"


@pytest.fixture
def server(tmp_path):
    server, impatient = Server(), {"WANDB__GRAPHQL_RETRY_MAX": "1", "WANDB__DISABLE_VIEWER": "true"}
    wandb.teardown()  # It reads its environment once.
    others = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    with mock.patch.dict(os.environ, others | server.environment(tmp_path) | impatient, clear=True):
        no_plots = mock.patch("regrow.figures.summary.summarise", return_value={"": mock.Mock(rows=[mock.Mock()])})
        with mock.patch.dict(tracking._outage), no_plots:
            yield server
        wandb.teardown()
    server.shutdown()
    server.server_close()


def upload(regrow):
    with mock.patch.dict(os.environ):
        return regrow.call(sync.main, [f"results_dir={regrow.results_dir}"])


def failed(regrow, action):
    with pytest.raises(SystemExit) as stop:
        action()
    assert re.fullmatch("Error: .*", stop.value.code)
    return regrow.capsys.readouterr().err + stop.value.code


def steps(server, run):
    return [row["step"] for row in server.history(run)]


def test_one_command_uploads_each_run_once_whatever_befalls_the_others(regrow, server):
    regrow(OURS)
    regrow(f"{CUSTOM} runs=3")
    ours, custom = regrow.jobs()[::-1]
    whole, damaged, refused = sorted(custom.folder.glob("wandb/offline-*/*.wandb"), key=lambda path: path.name)
    content, names = damaged.read_bytes(), [path.stem.removeprefix("run-") for path in (whole, damaged, refused)]
    damaged.write_bytes(b"no header")
    assert not server.received

    server.failing = lambda operation, text: 403 if operation == "file_stream" and names[2] in text else None
    with FileLock(ours.folder / ".lock"):
        printed = failed(regrow, lambda: upload(regrow))
    assert f"{damaged.parent}: wandb cannot read" in printed
    assert f"{refused.parent}: wandb denies access" in printed
    assert "2 of 4 runs were not uploaded" in printed
    assert server.exit_codes == {names[0]: 0}

    server.failing = lambda operation, text: None
    damaged.write_bytes(content)
    assert "3 uploaded, 1 uploaded earlier" in upload(regrow)
    assert server.exit_codes == dict.fromkeys([*names, ours.provenance["run_id"]], 0)
    assert steps(server, ours.provenance["run_id"]) == [10, 20]
    losses = [row["val_loss"] for name in names for row in server.history(name) if "val_loss" in row]
    assert losses == list(custom.metrics.val_loss.dropna())

    sent = "".join(server.received)
    assert "0 uploaded, 4 uploaded earlier" in upload(regrow)
    assert "".join(server.received) == sent
    for private in f'"{getpass.getuser()}"', regrow.results_dir.parent.name, socket.gethostname():
        assert not re.search(rf"(?<!\w){re.escape(private)}(?!\w)", sent)


def test_a_refusal_ends_a_job_before_it_computes_but_not_after(regrow, server):
    server.failing, line = lambda operation, text: 401, f"{CUSTOM} runs=2 logger.online=true"
    assert re.search("Error: wandb has no valid login .*wandb login", regrow.refusal(line))
    assert not list(regrow.results_dir.glob("*/*.pt"))

    # The first seed loses access as it ends, and so the second cannot start.
    server.failing = lambda operation, text: 403 if operation == "file_stream" or 's1"' in text else None
    warnings = re.findall("Warning: wandb denies access .*regrow-sync", regrow(line))
    assert ["nothing is lost" in warnings[0], "goes on offline" in warnings[1]] == [True, True]
    assert set(regrow.jobs()[0].metrics.seed) == {0, 1}


def test_a_sweep_outlives_the_server_and_is_uploaded_later(regrow, server):
    def dying(operation, text):
        if operation == "file_stream" and '"complete"' in text:
            server.failing = lambda operation, text: 500
            return HANG_UP

    server.failing = dying
    printed = regrow(f"-m {OURS} task.lr=0.01,0.003 logger.online=true +logger.wandb.settings.finish_timeout=0.3")
    assert len(re.findall("Warning: wandb's server is unreachable .*regrow-sync results_dir='.*results'", printed)) == 2
    assert [job.finished for job in regrow.jobs()] == [True, True]
    tried = [job.provenance["run_id"] in "".join(server.received) for job in regrow.jobs()]
    assert (len(server.runs), sorted(tried)) == (1, [False, True])

    server.failing = lambda operation, text: None
    assert "2 uploaded" in upload(regrow)
    assert [steps(server, job.provenance["run_id"]) for job in regrow.jobs()] == [[10, 20]] * 2
    assert not list(regrow.results_dir.glob("*/wandb/*.unsent"))


def test_a_job_goes_on_offline_if_the_connection_is_refused(regrow, server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        regrow.interrupt(line := f"{OURS} logger.online=true +logger.wandb.settings.init_timeout=0.2", 10)
        assert re.search("Warning: wandb's server is unreachable .*goes on offline", regrow.capsys.readouterr().err)
        assert "lacks this run's earlier rows" in regrow(line)
    assert regrow.jobs()[0].finished


def test_the_dashboard_is_saved_or_says_why_not(regrow, server):
    def save():
        return regrow.call(dashboard.main, ["entity=someone"])

    assert f"{server.url}/someone/regrow?nw=" in save()
    for status, advice in (401, "wandb login"), (403, "may write to"):
        server.failing = lambda operation, text, status=status: status if "UpsertView" in operation else None
        assert re.search(advice, failed(regrow, save))


@pytest.mark.parametrize("cause", ["HTTP 500: Internal Server Error", "dial tcp 127.0.0.1:401: connection refused"])
def test_an_outage_is_named_by_its_last_cause(cause):
    """As wandb words them after its retries, which take seconds."""
    failure = Failure(f"POST http://127.0.0.1:401/graphql giving up after 3 attempt(s)\nwhile retrying: {cause}")
    assert failure.outage
    assert f"({cause}). Check the network" in str(failure)
