"""Tiny versions, with random weights, of models that other people wrote. Each comes with a batch of inputs."""

import torch
import transformers
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))

        self.down, self.bottom, self.up = block(3, 8), block(8, 16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.merge, self.out = block(16, 8), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.out(self.merge(torch.cat([skip, self.up(self.bottom(nn.functional.max_pool2d(skip, 2)))], 1)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, tokens):
        return self.head(self.lstm(self.table(tokens))[0])


def resnet():
    network = models.resnet18(num_classes=3)
    network.layer3, network.layer4, network.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 3)
    return network


def vit():
    network = models.VisionTransformer(16, 8, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(network.heads.head.weight)  # At zero, no gradient would reach the rest.
    return network


TEXT = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "use_cache": False}
_MAKERS = {
    "ResNet": resnet,
    "MobileNet": lambda: models.mobilenet_v3_small(num_classes=3, width_mult=0.25),
    "DenseNet": lambda: models.DenseNet(8, (2, 2), 8, 2, num_classes=3),
    "ConvNeXt": lambda: models.ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)], 0.1, 1, num_classes=3),
    "ViT": vit,
    "U-Net": UNet,
    "LSTM": Tagger,
    "BERT": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT, intermediate_size=32)),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT, bos_token_id=0, eos_token_id=0)),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, intermediate_size=32)),
}
NAMES = list(_MAKERS)


def build(name):
    torch.manual_seed(0)
    text = name in ("LSTM", "BERT", "GPT-2", "Llama")
    return _MAKERS[name](), torch.randint(1, 50, (4, 6)) if text else torch.randn(4, 3, 16, 16)


def logits(network, x):
    output = network(x)
    return output if isinstance(output, torch.Tensor) else output.logits
