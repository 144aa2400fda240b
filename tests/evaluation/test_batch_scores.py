import math

import pytest
import torch
from torch import nn

from lightning_amnesia import AmnesiaError
from lightning_amnesia.audits.observation import observe
from lightning_amnesia.evaluation.batches import possible_terms, scores_of


def scores_from(predicted, reading=0):
    return scores_of([possible_terms(predicted)[reading]], [])


def probability(logits, label):
    return math.exp(logits[label]) / sum(math.exp(value) for value in logits)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)

    def forward(self, input_ids):
        return {"logits": self.table(input_ids)}


def test_classes():
    logits, labels = torch.randn(9, 4), torch.arange(9) % 4
    scores = scores_from((logits, labels))
    for i, (row, label) in enumerate(zip(logits.tolist(), labels.tolist(), strict=True)):
        p = probability(row, label)
        assert scores.loss[i] == pytest.approx(-math.log(p), abs=1e-5)
        assert scores.margin[i] == pytest.approx(math.log(p / (1 - p)), abs=1e-5)
        assert scores.correct[i] == (row[label] == max(row))


def test_margins_still_rank_samples_whose_loss_is_zero():
    scores = scores_from((torch.tensor([[40.0, 0], [50, 0]]), torch.tensor([0, 0])))
    assert scores.margin.tolist() == [40, 50]


def test_one_logit():
    scores = scores_from((torch.tensor([[2.0], [2.0]]), torch.tensor([1, 0])), reading=1)
    assert scores.margin.tolist() == [2, -2]
    assert scores.correct.tolist() == [1, 0]


def test_regression():
    scores = scores_from((torch.tensor([[1.0, 2], [0, 0]]), torch.tensor([[0.0, 0], [0, 4]])))
    assert (scores.loss.tolist(), scores.margin.tolist(), scores.correct) == ([2.5, 8], [-2.5, -8], None)


def test_causal_language_model_is_shifted_and_ignores_padding():
    model, tokens = Tokens(), torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
    _, (scores,) = observe("set", [{"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}], [model])
    table = model.table.weight.tolist()
    for loss, pairs in zip(scores.loss, ([(1, 2), (2, 3), (3, 4)], [(5, 6)]), strict=True):
        assert loss == pytest.approx(-sum(math.log(probability(table[a], b)) for a, b in pairs) / len(pairs), abs=1e-5)


@pytest.mark.parametrize("batch", [torch.zeros(3, 2), (torch.zeros(3, 2), torch.zeros(3, 5)), {"x": torch.zeros(3, 2)}])
def test_unknown_batches_name_the_remedy(batch):
    with pytest.raises(AmnesiaError, match="`predict`"):
        observe("set", [batch], [nn.Linear(2, 3)])
