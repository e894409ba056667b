"""Run by test_model_pruning.py. Two processes train on different data, and each saves what it ends with."""

import gc
import sys
from pathlib import Path

import torch
from helpers import fit, plain_loop
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Plain, batches, mlp
from test_model_pruning import METHODS
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from regrow.callbacks import BCAP
from regrow.merging import LeastSquares

gc.freeze()
DDP = {"strategy": "ddp", "devices": 2, "max_epochs": 3}
folder, results = Path(sys.argv[1]), {}
for name, make in (METHODS | {"bcap": lambda: [BCAP(LeastSquares(widths=[5, 4]))]}).items():
    for label, resume in (name, None), (f"{name} resumed", folder / name / "epoch=0.ckpt"):
        model, saver = (Plain(mlp(), torch.optim.Adam), ModelCheckpoint(folder / label, "{epoch}", save_top_k=-1))
        trainer = fit(model, *make(), saver, data=batches(count=64), ckpt_path=resume, enable_checkpointing=True, **DDP)
        results[label] = model.state_dict()
for name, make in METHODS.items():
    if name != "bcap":
        fit(model := Plain(mlp(), torch.optim.Adam), *make(), data=batches(count=64), accumulate_grad_batches=2, **DDP)
        results[f"{name} accumulated"] = model.network.state_dict()
        network, data = mlp(), batches(count=64).dataset
        loader = DataLoader(data, 8, sampler=DistributedSampler(data, seed=0))
        plain_loop(DistributedDataParallel(network), make(), loader, epochs=3, accumulate=2)
        results[f"{name} attached"] = network.state_dict()
torch.save(results, folder / f"rank{trainer.global_rank}.pt")
