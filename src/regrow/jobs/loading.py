"""A finished job's final network, as a plain torch module."""

from pathlib import Path

from torch import nn

from regrow.errors import InputError
from regrow.jobs.archives import ADVICE, read
from regrow.jobs.building import build, locate
from regrow.jobs.config import is_custom
from regrow.jobs.parts import Part, stored_parts
from regrow.models.loading import load, verify_archive
from regrow.results.store import Result


def load_network(job: Result | Path | str, seed: int | None = None, model: nn.Module | None = None) -> nn.Module:
    """One seed's network as its run left it, in evaluation mode. Pruned weights are zeros, and merged units are gone.

    Our tasks give an `nn.Sequential` of torch's own layers, which takes the inputs that the task fed it.
    `task=custom` gives your own module, built from the job's config.

    Args:
        job: The job's folder.
        seed: By default, the job's first.
        model: For `task=custom`, a module to load the weights into, such as one whose `setup` has made its layers.

    Example:
        >>> from regrow.results import Sweep
        >>> job = Sweep.load(results_dir).arms["estimator=ideal"].results[0]
        >>> load_network(job, seed=1)(torch.zeros(3, 5)).shape
        torch.Size([3, 1])
    """
    job = job if isinstance(job, Result) else Result(Path(job).expanduser())
    if not job.finished:
        raise InputError(f"{job.folder} is not the folder of a finished job. Run the job to its end.")
    job.verify()
    if (seed := job.seeds[0] if seed is None else seed) not in job.seeds:
        raise InputError(f"{job.folder} has the seeds {job.seeds[0]} to {job.seeds[-1]}, and not {seed}.")
    task = job.config["task"]
    if is_custom(job.config):
        if model is None:
            model = build("task.module", task["module"])
            model.configure_model()
        verify_archive(path := Part.of(range(seed, seed + 1), job, job.seeds).network, ADVICE)
        return load(path, model)
    part = next((part for part in stored_parts(job, job.seeds) if seed in part.seeds), None)
    checkpoint = read(part.checkpoint) if part else None
    if not (part and checkpoint) or checkpoint["state_dict"]["_extra_state"]["position"] != job.metrics.step.max():
        raise InputError(f"{job.folder} has no final checkpoint. {ADVICE}")
    if model is not None:
        raise InputError("Only a job of task=custom takes a model. Leave it out.")
    return locate("task", task).plain_network(task, checkpoint, part.seeds.index(seed)).eval()
