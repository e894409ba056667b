"""What the examples share: an ordinary LightningModule, and scikit-learn's digits at MNIST's size."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def digits(batch_size: int) -> tuple[DataLoader, tuple[torch.Tensor, torch.Tensor]]:
    """A training loader, and 300 test images [300, 1, 28, 28] with their labels."""
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, 28, mode="bilinear")
    loader = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size, shuffle=True, drop_last=True)
    return loader, (images[:300], labels[:300])
