"""Trains an nn.TransformerEncoder at 50% sparsity with RigL's regrowth, and renews its feed-forward units."""

import lightning
import torch
from digits import Classifier, digits
from torch import nn

from regrow.callbacks import Decorrelator, GenerateAndTest, WeightPruner
from regrow.criteria import Contribution, Magnitude
from regrow.estimators import AllPairs
from regrow.generators import GradientGrowth
from regrow.models import export

lightning.seed_everything(0)
loader, (images, labels) = digits(batch_size=32)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), num_layers=2)
network = nn.Sequential(nn.Flatten(1, 2), nn.Linear(28, 32), encoder, nn.Flatten(), nn.Linear(28 * 32, 10))

pruner = WeightPruner(Magnitude(), every=10, sparsity=0.5, end=30, scope="layer", growth=GradientGrowth(0.05))
renewal = GenerateAndTest(Contribution(), every=25, share=0.05, maturity=20)
callbacks = [pruner, renewal, Decorrelator(AllPairs(decay=0.9))]
trainer = lightning.Trainer(max_steps=85, callbacks=callbacks, logger=False, enable_checkpointing=False)
trainer.fit(Classifier(network), loader)

plain = export(network, images[:2])
with torch.no_grad():
    accuracy = (plain(images).argmax(dim=1) == labels).float().mean().item()
sparsity = 1 - torch.cat([mask.flatten() for mask in pruner.masks.values()]).float().mean().item()
print(f"sparsity {sparsity:.0%}, accuracy {accuracy:.0%}")
