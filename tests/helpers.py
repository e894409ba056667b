import types
import warnings

import torch
from lightning import Trainer

from regrow.ops import mlp
from regrow.tasks import MnistPrune

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(task, *callbacks, ckpt_path=None, data=None, **settings):
    own = task.trainer_settings() if hasattr(task, "trainer_settings") else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(callbacks=list(callbacks), **{"accelerator": "cpu"} | QUIET | own | settings)
        trainer.fit(task, data, ckpt_path=ckpt_path, weights_only=True)
    return trainer


def small_data(inputs, count=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(-300, 1024, (count, inputs), generator=generator).clamp(min=0)
    examples = mlp.Examples(pixels, torch.arange(count) % 2.0, 1 / 300, -1.1)
    return types.SimpleNamespace(train=examples, test=examples, fingerprint="", version=1)


class LivelyNetworks:
    """Untrained networks with large weights, so that every criterion has something to tell apart."""

    def fetch(self, training, seeds, like):
        return training(seeds).weights * 3


def small_prune_task(seeds, inputs, hidden, **settings):
    return MnistPrune(seeds, small_data(inputs), LivelyNetworks(), hidden=hidden, **settings)
