"""What a failed request to wandb means, and where wandb tells of one that it does not raise."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from regrow.errors import InputError

_LOGIN = re.compile(r"(error|HTTP|status:|upload:) 401|unauthorized|api.key|not logged in|no authentication", re.I)
_ACCESS = re.compile(r"(error|HTTP|status:|upload:) 40[34]|forbidden|permission|not found", re.I)
_OUTAGE = re.compile(r"while retrying|giving up|deadline exceeded|timed out|in time|context canceled", re.I)
_DAMAGE = re.compile(r"transactionlog|incomplete record|Failed to read")
_NO_LOSS = ("api: HTTP error", "featurechecker:")  # The first precedes an entry that says what was lost, if anything.


class Failure(NamedTuple):
    """`text` is wandb's own account."""

    text: str

    @property
    def outage(self) -> bool:
        """The server gave no answer, or said to try again."""
        return bool(_OUTAGE.search(self.text))

    def __str__(self) -> str:
        cause = " ".join(self.text.rpartition("while retrying:")[2].split()).rstrip(".")
        cause = re.sub(r"\{.*?\"message\": ?\"(.*?)\".*\}", r"\1", cause)
        if _DAMAGE.search(self.text):
            cause = re.sub(r'.*(": |transactionlog: )', "", cause).partition(". ")[0]
            return f"wandb cannot read all of this run ({cause}). Resume its job if unfinished, or delete that folder."
        if self.outage:
            cause = "no answer in time" if "service process is busy" in cause else cause
            return f"wandb's server is unreachable or failing ({cause}). Check the network and WANDB_BASE_URL."
        if _LOGIN.search(self.text):
            return f"wandb has no valid login ({cause}). Run `wandb login --relogin`, or correct WANDB_API_KEY."
        if _ACCESS.search(self.text):
            return f"wandb denies access ({cause}). Check that your login may write to the entity and project."
        return f"wandb failed ({cause})."


def request_errors() -> tuple[type[Exception], ...]:
    import wandb
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError  # It is no wandb.Error.

    return wandb.Error, WandbApiFailedError


def logged_failures(log: Path) -> dict[str, Failure]:
    """The first error in a log of wandb's, for each file that it uploaded. A live run's is under ""."""
    found: dict[str, Failure] = {}
    with suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with suppress(ValueError, KeyError):  # The last line may be half written.
                entry = json.loads(line)
                if entry["level"].startswith("ERROR") and not entry["msg"].startswith(_NO_LOSS):
                    found.setdefault(entry.get("sync_path", ""), Failure(str(entry.get("error", entry["msg"]))))
    return found


@contextmanager
def requesting() -> Iterator[None]:
    """For a command that only talks to the server. wandb would retry for days, where this gives up in seconds."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ["WANDB_MODE"] = "online"
    os.environ.setdefault("WANDB_FILE_PUSHER_TIMEOUT", "600")
    os.environ.setdefault("WANDB__FILE_STREAM_TIMEOUT_SECONDS", "60")
    for kind, retries in ("GRAPHQL", 2), ("FILE_STREAM", 3), ("FILE_TRANSFER", 3):
        os.environ.setdefault(f"WANDB__{kind}_RETRY_MAX", str(retries))
    try:
        yield
    except request_errors() as error:
        raise InputError(str(Failure(str(error)))) from error
