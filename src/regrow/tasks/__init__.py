"""A LightningModule for each task. None of them knows a pruner."""

from regrow.tasks.classifier import Classifier
from regrow.tasks.mnist_prune import MnistPrune
from regrow.tasks.mnist_train import MnistTrain
from regrow.tasks.multi_mnist import MultiMnist
from regrow.tasks.plasticity import PermutedMnist, SlowRegression
from regrow.tasks.pretrained import Pretrained
from regrow.tasks.synthetic import Synthetic

__all__ = [
    "Classifier",
    "MnistPrune",
    "MnistTrain",
    "MultiMnist",
    "PermutedMnist",
    "Pretrained",
    "SlowRegression",
    "Synthetic",
]
