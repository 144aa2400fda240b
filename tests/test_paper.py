"""The paper's experiments use a lighter form of ResNet-18, which must be the same model."""

import copy

import pytest
import torch

from examples.classifier import resnet18
from examples.paper.network import without_idle_weights


@pytest.mark.parametrize("side", [28, 32])
def test_the_weights_that_are_left_out_do_nothing(side):
    pytest.importorskip("torchvision")
    torch.manual_seed(0)
    whole, images = resnet18(10, 1).double(), torch.randn(4, 1, side, side).double()
    light = without_idle_weights(copy.deepcopy(whole))
    torch.testing.assert_close(light(images), whole(images))
    for model in (whole, light):
        model(images).square().sum().backward()
    for full, part in zip(whole.parameters(), light.parameters(), strict=True):
        torch.testing.assert_close(full.grad.norm(), part.grad.norm())
