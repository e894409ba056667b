"""Run by test_hooked_pruning.py. Two processes train on different data, and each saves what it ends with."""

import sys
from pathlib import Path

import torch
from helpers import fit
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Plain, batches, mlp
from test_hooked_pruning import METHODS

from regrow.callbacks import BCAP
from regrow.merging import LeastSquares

folder, results = Path(sys.argv[1]), {}
for name, make in (METHODS | {"bcap": lambda: [BCAP(LeastSquares(widths=[5, 4]))]}).items():
    for label, resume in (name, None), (f"{name} resumed", folder / name / "epoch=0.ckpt"):
        model, saver = (Plain(mlp(), torch.optim.Adam), ModelCheckpoint(folder / label, "{epoch}", save_top_k=-1))
        settings = {"strategy": "ddp", "devices": 2, "max_epochs": 3, "enable_checkpointing": True}
        trainer = fit(model, *make(), saver, data=batches(count=64), ckpt_path=resume, **settings)
        results[label] = model.state_dict()
torch.save(results, folder / f"rank{trainer.global_rank}.pt")
