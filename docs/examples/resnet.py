"""Prunes torchvision's ResNet-18 to 80% while it learns, and exports it."""

import lightning
import torch
import torchvision
from digits import Classifier, digits

from regrow.callbacks import WeightPruner
from regrow.criteria import Activation
from regrow.models import export

lightning.seed_everything(0)
loader, (images, labels) = digits(batch_size=16)
network = torchvision.models.resnet18(num_classes=10)
network.conv1 = torch.nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)

pruner = WeightPruner(Activation(decay=0.9), every=5, sparsity=0.8, end=10, scope="layer")
trainer = lightning.Trainer(max_steps=45, callbacks=[pruner], logger=False, enable_checkpointing=False)
trainer.fit(Classifier(network), loader)

plain = export(network, images[:2])
with torch.no_grad():
    accuracy = (plain(images).argmax(dim=1) == labels).float().mean().item()
sparsity = 1 - torch.cat([mask.flatten() for mask in pruner.masks.values()]).float().mean().item()
print(f"sparsity {sparsity:.0%}, accuracy {accuracy:.0%}")
