import contextlib
import types
import warnings

import torch
from lightning import Trainer

import regrow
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


def plain_loop(network, callbacks, data, epochs, accumulate=1, dtype=None, scaler=None, clip=None, **settings):
    """What a Trainer does with `models.Plain` and Adam, written by hand."""
    optimizer = torch.optim.Adam(network.parameters(), 0.05, **settings)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    device = next(network.parameters()).device
    with regrow.attach(network, optimizer, *callbacks) as run:
        for epoch in range(epochs):
            if isinstance(data.sampler, torch.utils.data.DistributedSampler):
                data.sampler.set_epoch(epoch)
            for place, (x, y) in enumerate(data, 1):
                holds_back = place % accumulate and isinstance(network, torch.nn.parallel.DistributedDataParallel)
                with network.no_sync() if holds_back else contextlib.nullcontext():
                    with torch.autocast(device.type, dtype, dtype is not None):
                        loss = torch.nn.functional.cross_entropy(network(x.to(device)), y.to(device)) / accumulate
                    scaler.scale(loss).backward()
                if place % accumulate == 0:
                    if clip:
                        scaler.unscale_(optimizer)
                        torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
    return run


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
