"""LeNet-300-100 on MNIST: our criteria beside Lightning's ModelPruning, on one cubic schedule.

Each run has 6 epochs. Pruning is global, after epochs 1 to 4. Nothing is tuned.
"""

import logging

import lightning
import torch
from digits import Classifier
from lightning.pytorch.callbacks import ModelPruning
from torch import nn

from regrow.callbacks import WeightPruner
from regrow.criteria import Gradient, Magnitude
from regrow.data.classification import Mnist
from regrow.results.statistics import estimate

EPOCHS, EVENTS, SPARSITIES = 6, 4, (0.9, 0.95, 0.98)
data = Mnist(batch_size=256)
epoch = len(data.train_dataloader())


def lightnings(sparsity: float) -> ModelPruning:
    left = [1 - sparsity * (1 - (1 - min(1, event / EVENTS)) ** 3) for event in range(EPOCHS + 1)]
    return ModelPruning(
        "l1_unstructured",
        parameter_names=["weight"],
        amount=lambda done: 1 - left[done + 1] / left[done],
        use_lottery_ticket_hypothesis=False,
        prune_on_train_epoch_end=True,
    )


def accuracy(callbacks: list[lightning.Callback], seed: int) -> float:
    torch.manual_seed(seed)
    hidden = nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU()
    model = Classifier(nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **quiet).fit(model, data.train_dataloader())
    return 100 * (model(data.test[0]).argmax(dim=1) == data.test[1]).float().mean().item()


logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
torch.set_flush_denormal(True)  # Adam's moments of dead units would halve the speed.
print(f"Unpruned: {estimate([accuracy([], seed) for seed in range(3)])}")
methods = {"ModelPruning": lightnings} | {
    type(criterion).__name__: lambda s, c=criterion: WeightPruner(
        c, epoch, sparsity=s, end=EVENTS * epoch, anchor=False, guard=False
    )
    for criterion in (Magnitude(), Gradient(0.99))
}
for name, make in methods.items():
    cells = (str(estimate([accuracy([make(sparsity)], seed) for seed in range(3)])) for sparsity in SPARSITIES)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
