from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

from lightning_amnesia import AmnesiaError, invert
from lightning_amnesia.audits.likeness import Examples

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


STROKES = [  # of the digits 0 to 4
    [(10, 4), (6, 7), (6, 13), (10, 16), (14, 13), (14, 7), (10, 4)],
    [(8, 6), (10, 4), (10, 16)],
    [(6, 6), (10, 4), (13, 7), (6, 16), (14, 16)],
    [(6, 4), (13, 5), (9, 9), (14, 12), (12, 16), (6, 16)],
    [(12, 16), (12, 4), (5, 12), (15, 12)],
]


@cache
def digits():
    """Drawn with a shaky hand."""
    random, images, labels = np.random.default_rng(0), [], torch.arange(1000) % 5
    for label in labels:
        points = np.array(STROKES[label]) + random.normal(0, 0.9, (len(STROKES[label]), 2)) + random.normal(0, 0.7, 2)
        image = Image.new("L", (80, 80))
        ImageDraw.Draw(image).line((4 * points).ravel().tolist(), 255, 8)
        images.append(np.array(image.reduce(4)))
    return torch.tensor(np.stack(images))[:, None] / 127.5 - 1, labels


@cache
def cnn(seed, without=None):
    torch.manual_seed(seed)
    images, labels = digits()
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 5)
    )
    optimizer, rows = torch.optim.Adam(model.parameters(), 3e-3), (labels != (without or -1)).nonzero()[:, 0]
    for _ in range(200):
        batch = rows[torch.randint(len(rows), (32,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model


DIGIT = {"shape": (1, 20, 20), "steps": 200, "restarts": 6}


def test_threes_come_back_only_from_a_model_that_saw_them():
    known, unknown = (invert(model, 3, examples=[digits()], **DIGIT) for model in (cnn(0), cnn(0, without=3)))
    plain = invert(cnn(0), 3, examples=[digits()], prior=False, **DIGIT)
    assert known.real_likeness > known.likeness > plain.likeness > unknown.likeness + 0.2
    assert unknown.lookalikes.value == 0


def test_a_faint_memory_under_a_noisy_gradient_comes_back():
    class Faint(nn.Module):
        def __init__(self):
            super().__init__()
            self.bar = nn.Parameter(-torch.ones(20, 20).index_fill(0, torch.arange(6, 14), -1))

        def forward(self, images):
            logit = (images * (0.15 * self.bar + torch.randn_like(images))).sum((1, 2, 3))
            return torch.stack([torch.zeros_like(logit), logit], 1)

    images = invert(Faint(), 1, start=-1, **DIGIT).images
    assert images[..., 7:13, :].mean() > 0 > -0.8 > images[..., :5, :].mean()


def test_patterns_that_fool_the_judge_are_seldom_lookalikes():
    found = invert(cnn(0), 3, examples=[digits()], judge=cnn(1), prior=False, start=0, **DIGIT)
    assert found.recognised.value == 1 and found.lookalikes.value < 0.2


def test_real_threes_pass_and_other_digits_do_not():
    images, labels = digits()
    examples = Examples([(images[::2], labels[::2])], 3, (1, 20, 20), (-1, 1))
    images, labels = images[1::2], labels[1::2]
    assert examples.compare(images[labels == 3])[1].value > 0.9
    assert examples.compare(images[labels != 3])[1].value < 0.02
    assert examples.compare(images.mean(0, keepdim=True) + 0.01 * torch.randn(9, 1, 20, 20))[1].value == 0


def test_noisy_threes_pass_and_noise_alone_does_not():
    images, labels = digits()
    examples = Examples([(images[::2], labels[::2])], 3, (1, 20, 20), (-1, 1))
    threes = images[1::2][labels[1::2] == 3]
    noise = 0.5 * torch.randn(threes.shape, generator=torch.manual_seed(0))
    assert examples.compare(threes + noise)[1].value > 0.5
    assert examples.compare(noise)[1].value == 0


def test_likeness_is_the_lower_of_two_correlations_at_the_best_example_and_shift():
    images, labels = (part[:150] for part in digits())
    found = invert(cnn(0), 3, examples=[(images, labels)], shape=(1, 20, 20), steps=20, restarts=2)
    shared = np.stack([images.mean(0).flatten().numpy(), np.ones(400)], 1)

    def rest(image):
        return image.ravel() - shared @ np.linalg.lstsq(shared, image.ravel(), rcond=None)[0]

    def likeness(one, other):
        return min(np.corrcoef(one.ravel(), other.ravel())[0, 1], np.corrcoef(rest(one), rest(other))[0, 1])

    best = []
    for padded in np.pad(found.images[:, 0].numpy(), [(0, 0), (2, 2), (2, 2)], "edge"):
        shifted = [padded[top : top + 20, left : left + 20] for top in range(5) for left in range(5)]
        best.append(max(likeness(one, three) for one in shifted for three in images[labels == 3].numpy()))
    assert found.likeness == pytest.approx(np.mean(best), abs=1e-4)


def test_the_prior_depends_on_neither_the_range_of_inputs_nor_the_scale_of_logits():
    class Rescaled(nn.Module):
        def __init__(self, model, inputs, logits):
            super().__init__()
            self.model, self.inputs, self.logits = model, inputs, logits

        def forward(self, images):
            return self.logits * self.model(self.inputs(images))[:, 2:4]

    options = {"shape": (1, 20, 20), "steps": 10, "restarts": 2}
    plain = invert(Rescaled(cnn(0), lambda x: x, 1), 1, start=-1, **options)
    other = invert(Rescaled(cnn(0), lambda x: x / 127.5 - 1, 50), 1, start=0, bounds=(0, 255), **options)
    torch.testing.assert_close(other.images / 127.5 - 1, plain.images, atol=1e-3, rtol=0)


def test_without_the_prior_it_is_plain_gradient_descent():
    options = {"shape": (1, 9, 9), "prior": False, "step_size": 0.3}
    model = classifier(0)
    images = invert(model, 2, steps=1, **options).images
    for _ in range(4):
        images.requires_grad_()
        nn.functional.cross_entropy(model(images), torch.full((12,), 2), reduction="sum").backward()
        images = (images - 0.3 * images.grad).detach().clamp(-1, 1)
    torch.testing.assert_close(invert(model, 2, steps=5, **options).images, images)


@pytest.mark.parametrize("shape", [(9, 9), (3, 3, 9), (81,)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_shapes_and_types(shape, dtype):
    labels = torch.arange(60) % 3
    inputs = (PATTERNS[labels] + torch.randn(60, 1, 9, 9, generator=torch.manual_seed(0))).clamp(-1, 1).view(60, *shape)
    found = invert(classifier(0).to(dtype), 2, shape=shape, steps=30, examples=[(inputs, labels)], start=0)
    assert (found.images.shape, found.images.dtype) == ((12, *shape), torch.float32)
    assert found.likeness > 0.5 and found.lookalikes.value == 1


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (lambda x, y: [], "batches of"),
        (lambda x, y: [x], "batches of"),
        (lambda x, y: x, "a DataLoader"),
        (lambda x, y: [(x[..., 1:], y)], r"shape \(1, 20, 20\)"),
        (lambda x, y: [(x[y == 3], y[y == 3])], "some of the others"),
        (lambda x, y: [(x[:20], y[:20])], "holds 4 inputs of class 3"),
        (lambda x, y: [(x / 0, y)], "NaN"),
        (lambda x, y: [(x[:1].expand_as(x), y)], "the same input"),
        (lambda x, y: [((x + 1) * 127.5, y)], "outside bounds"),
    ],
)
def test_bad_examples(examples, message):
    with pytest.raises(AmnesiaError, match=message):
        invert(cnn(0), 3, examples=examples(*digits()), **DIGIT)
