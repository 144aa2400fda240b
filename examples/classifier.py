"""The LightningModule and the few helpers that the experiments share."""

import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
OPTIMIZERS = ("adam", "adamw", "momentum", "sgd")


def quieten() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")


class Classifier(L.LightningModule):
    def __init__(self, network: nn.Module, optimizer: str = "adam") -> None:
        super().__init__()
        self.network, self.recipe = network, optimizer

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def base_optimizer(self) -> torch.optim.Optimizer:
        return {
            "adam": lambda p: torch.optim.Adam(p, 1e-3),
            "adamw": lambda p: torch.optim.AdamW(p, 2e-3, weight_decay=0.05),
            "momentum": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9),
            "sgd": lambda p: torch.optim.SGD(p, 0.1),
        }[self.recipe](self.parameters())

    def configure_optimizers(self):
        optimizer = self.base_optimizer()
        if self.recipe != "adamw":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def resnet18(classes: int, channels: int = 3) -> nn.Module:
    from torchvision.models import resnet18

    network = resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False) if channels != 3 else network.conv1
    return network


@torch.no_grad()
def logits_of(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    model.eval()
    logits = torch.cat([model(part) for part in inputs.split(250)])
    model.train()
    return logits


def margins(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The label's logit minus the log-sum-exp of the others."""
    logits, labels = logits_of(model, inputs), labels[:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)


def accuracy(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, top: int = 1) -> float:
    return float((logits_of(model, inputs).topk(top).indices == labels[:, None]).any(1).float().mean())


def cached(path: Path, compute: Callable[[], object]):
    """`compute()`, kept in a file. An interrupted run resumes at the first result that is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return torch.load(path, weights_only=True)
