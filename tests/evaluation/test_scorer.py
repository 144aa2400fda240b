"""One scorer gives margins, and their gradients, from any kind of `training_step`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

from lightning_amnesia import AmnesiacCallback, ForgettingMetrics, Unlearner
from lightning_amnesia.evaluation.scorer import Scorer, Source
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.samples.rebatching import Held
from tests.kit import Net, dataset, fit, loader

INPUTS, LABELS, _ = dataset(6).tensors
YES = (INPUTS[:, :3] > 0).float()


class Stepping(Net):
    """Its loss is `loss(outputs, batch)`, and it has no `forward` that could help."""

    forward = nn.Module.forward

    def __init__(self, loss, **options):
        super().__init__(**options)
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.layers(batch[0]), batch)


def margin(logits, labels):
    own = logits.gather(1, labels[:, None])[:, 0]
    return own - (logits.exp().sum(1) - own.exp()).log()


def dice(outputs, targets, dim=None):
    return 2 * (outputs.sigmoid() * targets).sum(dim) / (outputs.sigmoid().sum(dim) + targets.sum(dim))


def variational(outputs, batch):
    mean, log_variance = outputs[:, :2], outputs[:, 2:]
    divergence = -0.5 * torch.sum(1 + log_variance - mean.square() - log_variance.exp(), 1)
    return (mean - batch[0][:, :2]).square().sum(1), divergence


PADDED = LABELS.masked_fill(torch.arange(6) == 2, -100)
CASES = {  # the loss, where the margins come from, and those margins
    "classes": (lambda x, _: functional.cross_entropy(x, LABELS), Source.LOSS_FUNCTIONS, lambda x: margin(x, LABELS)),
    "padded tokens": (
        lambda x, _: functional.cross_entropy(x.view(2, 3, 3).transpose(1, 2), PADDED.view(2, 3)),
        Source.LOSS_FUNCTIONS,
        lambda x: margin(x, LABELS)[PADDED >= 0],
    ),
    "several labels, or pixels": (
        lambda x, _: functional.binary_cross_entropy_with_logits(x, YES),
        Source.LOSS_FUNCTIONS,
        lambda x: (x * (2 * YES - 1)).flatten(),
    ),
    "in-batch negatives": (
        lambda x, _: functional.cross_entropy(x @ YES.T, torch.arange(6)),
        Source.LOSS_FUNCTIONS,
        lambda x: margin(x @ YES.T, torch.arange(6)),
    ),
    "regression": (
        lambda x, _: functional.l1_loss(x, YES),
        Source.LOSS_FUNCTIONS,
        lambda x: -(x - YES).square().mean(1).sqrt(),
    ),
    "a VAE's loss": (
        lambda x, batch: variational(x, batch)[0].mean() + 0.1 * variational(x, batch)[1].sum() / len(x),
        Source.REDUCTIONS,
        lambda x: -variational(x, [INPUTS])[0] - 0.1 * variational(x, [INPUTS])[1],
    ),
    "Dice by sample": (lambda x, _: 1 - dice(x, YES, 1).mean(), Source.REDUCTIONS, lambda x: dice(x, YES, 1)),
    "Dice by batch": (lambda x, _: 1 - dice(x, YES), Source.BATCH, lambda x: (dice(x, YES) - 1).reshape(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_margins_and_their_gradients(name):
    loss, source, by_hand = CASES[name]
    model, gradients = Stepping(loss), {}
    scorer = Scorer(model, Setup())
    scorer.choose_source([INPUTS])
    found = scorer.add_margin_gradients(Held([INPUTS]), lambda margins: 1.0 + torch.arange(len(margins)), gradients)
    expected = by_hand(model.layers(INPUTS))
    if source is not Source.LOSS_FUNCTIONS:  # a positive loss is stretched near zero
        expected = expected - torch.log(1 + 1000 * (-expected).clamp(min=0))
    assert scorer.source is source
    torch.testing.assert_close(found, expected.detach())
    torch.testing.assert_close(torch.tensor(scorer.measure(Held([INPUTS])).predictions.margin).float(), found)
    assert all(parameter.grad is None for parameter in model.parameters())
    (expected @ (1.0 + torch.arange(len(expected)))).backward()
    torch.testing.assert_close(gradients, {name: parameter.grad for name, parameter in model.named_parameters()})


class Detector(Net):
    """It gives its losses only in train mode, and for as many targets as its own weights choose."""

    def __init__(self, **options):
        super().__init__(**options)
        self.layers.insert(1, nn.Dropout(0.1))

    def forward(self, inputs, labels=None):
        logits = self.layers(inputs)
        if not self.training:
            return list(logits.argmax(1))
        again = logits[:, 0] > 0
        return {
            "class": functional.cross_entropy(torch.cat([logits, logits[again]]), torch.cat([labels, labels[again]]))
        }

    def training_step(self, batch, batch_idx):
        return sum(self(*batch[:2]).values())


def test_a_module_that_gives_its_loss_only_in_train_mode_is_scored_without_dropout():
    model = Detector().eval()
    scorer = Scorer(model, Setup())
    scorer.choose_source([INPUTS, LABELS])
    torch.testing.assert_close(
        scorer.margins(Held([INPUTS, LABELS]))[:6], margin(model.layers(INPUTS), LABELS).detach()
    )
    assert not any(part.training for part in model.modules())


def test_forgetting_metrics_score_a_hand_written_loss():
    model = Stepping(lambda x, batch: sum(variational(x, batch)).mean())
    expected = pytest.approx(model.training_step([INPUTS], 0).item())
    assert ForgettingMetrics([[INPUTS]], [[INPUTS]]).evaluate(model)["forget_loss"] == expected


def one_hot(batch):
    return torch.eye(3)[batch[1]]


MODULES = {
    "detector": lambda: Detector(width=128),
    "hand-written cross-entropy": lambda: Stepping(
        lambda x, b: -(x.log_softmax(1) * one_hot(b)).sum(1).mean(), width=128
    ),
    "a function of the whole batch's loss": lambda: Stepping(
        lambda x, b: (1 - (x.log_softmax(1) * one_hot(b)).mean()).log(), width=128
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_default_request_forgets_wrong_labels_under_any_loss(path, name):
    def rows(size, seed):
        inputs, _, ids = dataset(size, seed).tensors
        return TensorDataset(inputs * torch.tensor([1.0, 1, 1, 2, 2, 2, 2, 2]), inputs[:, :3].argmax(1), ids)

    def accuracy(model, data):
        return float((copy.deepcopy(model).eval().layers(data[:][0]).argmax(1) == data[:][1]).float().mean())

    data, model = rows(128, 0), MODULES[name]()
    data.tensors[1][:2] = data.tensors[0][:2, :3].argsort(1)[:, 1]
    fit(model, loader(data, batch_size=16), AmnesiacCallback(path, keep="snapshots"), max_epochs=64)
    own, others = Subset(data, range(2)), Subset(data, range(2, 128))
    assert accuracy(model, own) == 1
    before = accuracy(model, others)
    receipt = Unlearner(path).unlearn(model, range(2), validation=loader(rows(256, 1)))
    assert receipt.corrections and receipt.checks["retained"].passed
    assert accuracy(model, own) <= 0.5 and accuracy(model, others) >= before - 0.03
