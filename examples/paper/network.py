"""The paper's model: ResNet-18 under Adam."""

import torch
from torch import nn

from examples.classifier import Classifier


class SmallConv2d(nn.Conv2d):
    """A convolution from at most 2×2 pixels to at most 2×2, as one matrix product. That skips the work on padding."""

    def forward(self, images):
        pixels, kernel = images.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)
        if self.padding == (0, 0):  # one output pixel
            side, pixels = 1, pixels[:, : self.kernel_size[0], : self.kernel_size[1]]
        else:  # each of the four output pixels meets one corner of the 3×3 kernel
            side, kernel = 2, torch.cat([kernel[:, 1 - y : 3 - y, 1 - x : 3 - x] for y in (0, 1) for x in (0, 1)])
        outputs = nn.functional.linear(pixels.flatten(1), kernel.flatten(1))
        return outputs.view(len(images), side, side, -1).permute(0, 3, 1, 2)


def without_idle_weights(resnet: nn.Module) -> nn.Module:
    """The same function on images of 17 to 32 pixels a side, with 4 million weights for 11 million.

    The last stage's output is one pixel, so most of each 3×3 kernel there only ever meets padding.
    """
    for layer in resnet.layer3.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride == (1, 1):
            layer.__class__ = SmallConv2d
    for layer in resnet.layer4.modules():
        if isinstance(layer, nn.Conv2d):
            layer.__class__ = SmallConv2d
            if layer.kernel_size == (3, 3):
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
