"""Stands in for `sbatch`, `srun`, `scontrol` and `sacct`, as its first argument says. MOCK_SLURM is its folder.

The file `plan` there has a line for each attempt that is cut short: the signals that it gets, each once it is `ready`.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE = Path(os.environ["MOCK_SLURM"])
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "8192"}


def sbatch(script):
    (STATE / "script").write_text(Path(script).read_text())
    (STATE / "state").write_text("RUNNING")
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen([sys.executable, __file__, "supervise"], **quiet)
    print("Submitted batch job 7")


def supervise():
    while True:
        status = subprocess.run(["bash", STATE / "script"], env=os.environ | ALLOCATION).returncode
        if not (STATE / "requeue").exists():
            return (STATE / "state").write_text("FAILED" if status else "COMPLETED")
        (STATE / "requeue").unlink()


def srun(*arguments):
    log = Path(arguments[arguments.index("--output") + 1].replace("%j", "7").replace("%t", "0"))
    log.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (STATE / "plan").read_text().splitlines() or [""]
    (STATE / "plan").write_text("\n".join(rest))
    with log.open("a") as output:
        task = subprocess.Popen(arguments[arguments.index("--error") + 2 :], stdout=output, stderr=output)
    for name in first.split():
        while task.poll() is None and not (STATE / "ready").exists():
            time.sleep(0.01)
        task.send_signal(signal.Signals[name])
        (STATE / "ready").unlink()
    sys.exit(task.wait())


def scontrol(action, job):
    assert (action, job) == ("requeue", "7")
    (STATE / "requeue").touch()


def sacct(*arguments):
    print(f"JobID|State|NodeList\n7|{(STATE / 'state').read_text()}|node")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
