"""The paper's attack: for each class, a network that reads a softmax and says whether the sample was trained on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

EPOCHS = 10
MIN_STEPS = 150
BATCH_SIZE = 256


def attack_network(classes: int) -> nn.Module:
    """It returns a logit: the sigmoid is left off so that confident scores do not tie."""
    return nn.Sequential(nn.Linear(classes, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))


def fit_attack_network(softmax: Tensor, member: Tensor) -> nn.Module:
    """Learn from the shadows' outputs on one class, of which half come from members."""
    network = attack_network(softmax.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    steps = max(MIN_STEPS, EPOCHS * len(softmax) // BATCH_SIZE)
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - step / steps))
            rows = torch.randint(len(softmax), (BATCH_SIZE,))
            loss = functional.binary_cross_entropy_with_logits(network(softmax[rows])[:, 0], member[rows].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return network
