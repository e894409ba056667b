"""The two loss-of-plasticity benchmarks (Dohare et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regrow.data.drifting import FlippingBits, PermutedImages
from regrow.data.files import fingerprint
from regrow.data.mnist import load_digits
from regrow.errors import InputError, flag, one_of, whole
from regrow.tasks.online import HEALTH, OnlineTask


class SlowRegression(OnlineTask):
    """Slowly changing regression (Dohare et al., 2024): squared error on `FlippingBits`, by SGD at batch size 1.

    The inputs are bits, and the target is a fixed network of threshold units. `mse` is taken before each update.
    `dead_pct`, `weight_size` and `effective_rank` follow the loss of plasticity.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Examples, one at a step.
        slow_bits: Inputs that stay the same for `flip_every` steps.
        fast_bits: Inputs that are redrawn at each step.
        flip_every: Steps between changes of the slow bits.
        flip_one: Whether one slow bit flips at a change. If not, all are redrawn.
        target_units: The width of the target network.
        log_every: Steps between rows of metrics.
        hidden: The learner's hidden widths. `[]` is the linear learner.
        **learner: `activation` ("relu", "tanh" or "sigmoid"), `lr` (0.01), `l2` (0), `window`, the most steps
            that are computed at once (2,000), `connections`, which makes the weights that many, wired at random,
            and `init`: "kaiming", with biases of 0, or "torch" for PyTorch's default.

    Example:
        >>> task = SlowRegression([0, 1], steps=2000, flip_every=500, log_every=1000, activation="tanh")
        >>> fit(task, GenerateAndTest(Contribution(), rate=1e-3, maturity=100))  # Continual backprop.
        >>> list(task.history.steps), task.metrics
        ([1000, 2000], ('mse', 'dead_pct', 'weight_size', 'effective_rank'))
    """

    metrics = ("mse", *HEALTH)
    probes, outputs = 200, 1

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int = 3_000_000,
        slow_bits: int = 15,
        fast_bits: int = 5,
        flip_every: int = 10_000,
        flip_one: bool = True,
        target_units: int = 100,
        log_every: int = 10_000,
        hidden: Sequence[int] = (5,),
        **learner: Any,
    ) -> None:
        slow, fast = whole("slow_bits", slow_bits), whole("fast_bits", fast_bits)
        super().__init__(seeds, steps, whole("log_every", log_every), slow + fast, hidden, **learner)
        period, units = whole("flip_every", flip_every), whole("target_units", target_units)
        self.stream = FlippingBits(self.seeds, self.steps, slow, fast, period, flag("flip_one", flip_one), units)

    def errors(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mse": (outputs[..., 0] - targets).square()}


class PermutedMnist(OnlineTask):
    """Online permuted MNIST (Dohare et al., 2024): cross-entropy on `PermutedImages`, by SGD at batch size 1.

    A task shows the training images under a new permutation of the pixels, and has one row of metrics.
    These are as for `SlowRegression`, with `error_pct` and `accuracy_pct` in place of `mse`.

    Args:
        seeds: One independent run for each, all computed at once.
        steps: Counts examples, and if given replaces `tasks`.
        tasks: The number of permutations.
        data_dir: Where MNIST is, or is downloaded to. By default $REGROW_DATA_DIR, or else the user's cache.
        hidden: The hidden layers' widths.
        task_length: The images in a task. By default all, and 5,000 in Elsayed and Mahmood (2024).
        permute: What a task permutes: "pixels", or "labels" for the ten classes.
        centred: Whether pixels run from -1 to 1, and not from 0 to 1.
        **learner: `activation` ("relu", "tanh" or "sigmoid"), `lr` (0.01), `l2` (0), `window`, the most steps
            that are computed at once (2,000), `connections`, which makes the weights that many, wired at random,
            and `init`: "kaiming", with biases of 0, or "torch" for PyTorch's default.

    Example:
        >>> task = PermutedMnist([0], tasks=2, hidden=[10], lr=0.003)
        >>> fit(task)
        >>> (task.history.values()[:, task.metrics.index("accuracy_pct"), 0] > 20).tolist()  # Chance is 10.
        [True, True]
    """

    metrics = ("error_pct", "accuracy_pct", *HEALTH)
    probes, outputs = 2000, 10
    length_keys = ("task.tasks",)

    def __init__(
        self,
        seeds: Sequence[int],
        steps: int | None = None,
        tasks: int = 120,
        data_dir: str | None = None,
        hidden: Sequence[int] = (100, 100, 100),
        task_length: int | None = None,
        permute: str = "pixels",
        centred: bool = False,
        **learner: Any,
    ) -> None:
        images, labels = load_digits(data_dir)[:2]
        length, darkest = len(labels), -1.0 if flag("centred", centred) else 0.0
        if task_length is not None:
            if (length := whole("task_length", task_length)) > len(labels):
                raise InputError(f"task_length must be at most the {len(labels):,} training images, not {length:,}.")
            self.probes = min(self.probes, -(-length // 10))  # Or measuring would take as long as learning.
        steps = whole("tasks", tasks) * length if steps is None else steps
        super().__init__(seeds, steps, length, images[0].numel(), hidden, background=darkest, **learner)
        permute = one_of("permute", permute, ("pixels", "labels"))
        self.stream = PermutedImages(self.seeds, images, labels, length, permute, darkest)
        self.fingerprint = fingerprint(images, labels)

    def errors(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        largest, guesses = outputs.max(dim=2)
        wrong = (100.0 * (guesses != targets)).where(largest.isfinite(), torch.inf)
        return {"error_pct": wrong, "accuracy_pct": 100 - wrong}
