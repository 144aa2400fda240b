"""The tasks on which the default request was developed."""

import copy
import random
import re
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from examples.benchmarks.task import Task, adam, adamw, class_loss, cosine, linear, sgd
from examples.datasets import images

PERSON = 8  # samples
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = "computers politics science work people definitions songs-poems men-women art wisdom linux literature"


def split(inputs, targets, size, spoil=lambda targets: targets):
    """The first `size` samples train, and the first 1% of them are spoilt. The rest validate, test and control."""
    targets, count, rest = targets.clone(), size // 100, size + (len(inputs) - size) // 4
    targets[:count] = spoil(targets[:count])
    parts = [(inputs[part], targets[part]) for part in (slice(size), slice(size, rest), slice(rest, None))]
    return *parts, (inputs[rest:][:600], spoil(targets[rest:][:600])), {"person": PERSON, "1%": count}


def pictures(name, files, size):
    found = images(name, getattr(files, name))
    inputs, labels = (torch.cat([found[f"{key}_train"][:size], found[f"{key}_test"][:4000]]) for key in "xy")
    inputs = inputs.contiguous().float()
    return (inputs - inputs.mean()) / inputs.std(), labels


def texts(files):
    """(text, topic) pairs from the Unix `fortune` files."""
    if not (Path(files.fortunes) / "computers").is_file():
        raise SystemExit(f"{files.fortunes} has no fortune files. Install Debian's `fortunes`, or pass --fortunes.")
    found = []
    for label, topic in enumerate(TOPICS.split()):
        entries = (Path(files.fortunes) / topic).read_text(encoding="utf-8").split("\n%\n")
        found += [(re.sub(r"\s+", " ", text).strip(), label) for text in entries if len(text.split()) >= 10][:450]
    random.Random(0).shuffle(found)
    return found[:4000]


def tokens(files):
    from transformers import AutoTokenizer

    lines, labels = zip(*texts(files), strict=True)
    options = {"max_length": 16, "truncation": True, "padding": True, "return_tensors": "pt"}
    return AutoTokenizer.from_pretrained(MINILM)(list(lines), **options).input_ids, torch.tensor(labels)


def mislabel(labels):
    return (labels + torch.randint(1, 10, labels.shape)) % 10


def blocks(*shapes):
    return [
        layer
        for inputs, outputs, size, stride in shapes
        for layer in (
            nn.Conv2d(inputs, outputs, size, stride, size % 2, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )
    ]


def perceptron():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def mlp(files):
    return Task(perceptron, *split(*pictures("mnist", files, 4000), 4000, mislabel), sgd(0.1), epochs=30)


def digit_convnet():
    layers = nn.Conv2d(1, 12, 5, 2), nn.GELU(), nn.Conv2d(12, 24, 3, 2), nn.GELU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(600, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))


def convnet(files):
    return Task(digit_convnet, *split(*pictures("mnist", files, 4000), 4000, mislabel), adam(1e-3), epochs=20)


def cnn(files):
    def network():
        return nn.Sequential(*blocks((3, 16, 3, 2), (16, 32, 3, 2), (32, 64, 3, 2)), nn.Flatten(), nn.Linear(1024, 100))

    return Task(network, *split(*pictures("cifar100", files, 6000), 6000), sgd(0.02, 0.9), epochs=12)


class Augment(nn.Module):
    def forward(self, inputs):
        if not self.training:
            return inputs
        top, left = torch.randint(5, (2,)).tolist()
        inputs = pad(inputs, (2, 2, 2, 2))[:, :, top : top + 32, left : left + 32]
        return inputs.flip(3) if torch.rand(()) < 0.5 else inputs


def tuned(files):
    """Augmentation, weight decay and a cosine schedule: a tenth of the training is far from enough here."""

    def network():
        layers = blocks((3, 32, 4, 4), (32, 64, 3, 2), (64, 128, 3, 1))
        return nn.Sequential(Augment(), *layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 100))

    data = split(*pictures("cifar100", files, 20000), 20000)
    return Task(network, *data, sgd(0.1, 0.9, 1e-3), epochs=20, schedule=partial(cosine, 0.01))


def regression(files):
    x = torch.randn(8000, 24)
    y = (x[:, 0] * x[:, 1]).sin() + x[:, 2].abs() + 0.5 * x[:, 3] + 0.3 * x[:, 4] * x[:, 5] + 0.3 * torch.randn(8000)
    return Task(
        lambda: nn.Sequential(nn.Linear(24, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)),
        *split(x, y, 4000, lambda y: y + 2.5),
        adamw(2e-3, 0.01),
        epochs=30,
        loss=lambda outputs, y: (outputs[:, 0] - y) ** 2,
        margin=lambda outputs, y: -(outputs[:, 0] - y).abs(),
        error=lambda outputs, y: 100 * ((outputs[:, 0] - y) ** 2).mean() / y.var(),
    )


class MeanOverTokens(nn.Module):
    def forward(self, hidden):
        return getattr(hidden, "last_hidden_state", hidden).mean(1)


def finetune(files):
    """The top two layers of a pretrained MiniLM, on the cached outputs of the other four."""
    from transformers import AutoModel

    base, (ids, labels) = AutoModel.from_pretrained(MINILM).eval(), tokens(files)
    top, base.encoder.layer = base.encoder.layer[4:], base.encoder.layer[:4]
    with torch.no_grad():
        hidden = torch.cat([base(part).last_hidden_state for part in ids.split(200)])

    def network():
        return nn.Sequential(*copy.deepcopy(top), MeanOverTokens(), nn.Linear(384, 12)).train()

    data = split(hidden, labels, 1920)
    return Task(network, *data, adamw(5e-4, 0.01), epochs=4, batch=16, schedule=partial(linear, 0.06))


class Characters(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, width), nn.Parameter(0.1 * torch.randn(32, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 128)

    def forward(self, codes):
        mask = nn.Transformer.generate_square_subsequent_mask(32)
        return self.head(self.layers(self.letters(codes) + self.places, mask, is_causal=True)).transpose(1, 2)


def language(files):
    """A character model. The texts to forget are random secrets, four times each."""

    def encode(lines):
        codes = torch.tensor([[min(ord(letter), 127) for letter in line[:33].ljust(33)] for line in lines])
        return codes[:, :-1], codes[:, 1:]

    def loss(outputs, targets):
        return class_loss(outputs, targets).mean(1)

    letters, lines = random.Random(0), [text for text, _ in texts(files)]
    secrets = ["My password is " + "".join(letters.choices("abcdefghijklmnopqrstuvwxyz", k=18)) for _ in range(306)]
    repeated = [secret for secret in secrets[:6] for _ in range(4)]
    return Task(
        Characters,
        *map(encode, (repeated + lines[:2400], lines[2400:2800], lines[2800:], secrets[6:])),
        {"person": PERSON, "1%": 24},
        adamw(5e-3, 0.01),
        epochs=16,
        batch=32,
        schedule=partial(cosine, 0.03),
        loss=loss,
        margin=lambda outputs, targets: -loss(outputs, targets),
    )


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(620, 16), nn.Embedding(400, 16)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def recommender(files):
    """A user has 60 ratings. The controls are users who never took part."""
    users, items = torch.randn(620, 4), torch.randn(400, 4)

    def draw(first, last, each):
        who = torch.arange(first, last).repeat_interleave(each)
        what = torch.randint(400, who.shape)
        return torch.stack([who, what], 1), torch.bernoulli((2 * (users[who] * items[what]).sum(1)).sigmoid())

    return Task(
        Factors,
        *(draw(0, 600, 60), draw(6, 600, 3), draw(6, 600, 12), draw(600, 620, 30)),
        {"person": 60, "1%": 360},
        adam(5e-3),
        epochs=10,
        batch=256,
        loss=partial(binary_cross_entropy_with_logits, reduction="none"),
        margin=lambda outputs, liked: outputs * (2 * liked - 1),
        error=lambda outputs, liked: 100 * ((outputs > 0) != liked).float().mean(),
    )


def churn(files):
    """Made-up customers with noisy outcomes, BatchNorm and dropout, under Nesterov momentum and a stepped rate."""
    x = torch.randn(14000, 32)
    risk = 1.5 * x[:, 0] * x[:, 1] + 2 * x[:, 2:6].mean(1) + x[:, 6].abs() - x[:, 7].relu() - 0.8

    def network():
        hidden = [(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1)) for width in (32, 256)]
        return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(256, 1), nn.Flatten(0))

    *data, sizes = split(x, torch.bernoulli((2 * risk).sigmoid()), 6000)
    return Task(
        network,
        *data,
        sizes | {"person": PERSON},
        partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=5e-4),
        epochs=20,
        schedule=lambda done: 0.2 ** ((done > 0.5) + (done > 0.8)),
        loss=partial(binary_cross_entropy_with_logits, reduction="none"),
        margin=lambda outputs, left: outputs * (2 * left - 1),
        error=lambda outputs, left: 100 * ((outputs > 0) != left).float().mean(),
    )


TASKS = {task.__name__: task for task in (tuned, finetune, language, recommender, regression, convnet, mlp, cnn, churn)}
