import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lightning_amnesia import AmnesiaError, invert

PATTERNS = -torch.ones(3, 1, 9, 9)
for _label in range(3):
    PATTERNS[_label, :, 3 * _label : 3 * _label + 3] = 1


def classifier(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(81, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(30):
        y = torch.arange(30) % 3
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(PATTERNS[y] + torch.randn(30, 1, 9, 9)), y).backward()
        optimizer.step()
    return model


def test_a_known_class_comes_back_and_an_unknown_one_does_not():
    options = {"shape": (1, 9, 9), "judge": classifier(1), "steps": 60, "process_every": 20}
    known = invert(classifier(0), 2, **options)
    assert known.recognised.value == 1
    assert known.score > 0.8 > 0.5 > known.noise_score
    assert known.score == pytest.approx(options["judge"](known.images).softmax(1)[:, 2].mean().item())
    assert torch.cosine_similarity(known.images.flatten(1), PATTERNS[2].flatten()[None]).min() > 0.7
    assert known.images.abs().max() <= 1
    ignorant = classifier(0)
    ignorant[1].weight.data[2] = ignorant[1].weight.data[0]
    assert invert(ignorant, 2, **options).score < 0.5


def test_the_png_holds_the_grid(tmp_path):
    inversion = invert(classifier(0), 0, shape=(1, 9, 9), steps=2, restarts=5)
    image = Image.open(inversion.save(tmp_path / "grid.png", columns=3))
    assert (image.format, image.size) == ("PNG", (33, 22))
    assert torch.equal(torch.tensor(np.array(image)).permute(2, 0, 1), inversion.grid(3))
    assert inversion.score is None


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": 3}, "no class 3"), ({"shape": (1, 8, 8)}, "Check `shape`"), ({"steps": 0}, "positive")],
)
def test_bad_input(options, message):
    with pytest.raises(AmnesiaError, match=message):
        invert(classifier(0), **{"target": 0, "shape": (1, 9, 9)} | options)


def test_the_judge_must_be_another_model():
    model = classifier(0)
    with pytest.raises(AmnesiaError, match="its own"):
        invert(model, 0, shape=(1, 9, 9), judge=model)
