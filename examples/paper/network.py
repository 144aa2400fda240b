"""The paper's model: ResNet-18 under Adam."""

import torch
from torch import nn

from examples.classifier import Classifier


def without_idle_weights(resnet: nn.Module) -> nn.Module:
    """The same function on images of 17 to 32 pixels a side, with 4 million weights for 11 million.

    The last stage's output is one pixel, so most of each 3×3 kernel there only ever meets padding.
    """
    for layer in resnet.layer4.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            size = layer.stride[0]
            layer.weight = nn.Parameter(layer.weight.detach()[..., 1 : 1 + size, 1 : 1 + size].clone())
            layer.kernel_size, layer.padding = (size, size), (0, 0)
    return resnet.to(memory_format=torch.channels_last)


class ResNet(Classifier):
    adam: dict | None = None  # an optimiser's state to go on from

    def base_optimizer(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-3, fused=True)
        if self.adam:
            optimizer.load_state_dict(self.adam)
        return optimizer
