"""A harmful request is refused, unless `accept` names the harm."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, SetupError, Unlearner
from tests.adoption.test_adopt import batches, unseen
from tests.kit import Net, assert_same, contents, dataset, fit, loader, weights

CHECKS = "forgetting", "retained", "validation"


class Centred(Net):
    """Keeps running means in a matrix buffer."""

    def __init__(self, width=12):
        super().__init__(width=width)
        self.centre = nn.Parameter(torch.zeros(2, 8), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.centre.data.lerp_(batch[0].mean(0), 0.1)
        return super().training_step(batch, batch_idx)


def older_weights(path):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    older = Net()
    older.load_state_dict(model.state_dict())
    fit(model, loader(), AmnesiacCallback(path))
    return older, {"data": loader()}


def skipped_samples(path):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    return model, {"data": loader(Subset(dataset(), range(47))), "method": "rewind"}


def other_state(path):
    fit(model := Centred(), loader(), AmnesiacCallback(path))
    return model, {}


def old_models_untouched(path):
    fit(model := Net(), loader(), AmnesiacCallback(path, keep="snapshots"))
    return model, {"data": loader(Subset(dataset(), range(4, 48))), "method": "finetune"}


@pytest.mark.parametrize("case", [older_weights, skipped_samples, other_state, old_models_untouched])
def test_it_is_refused_until_it_is_accepted_by_name(path, case):
    (model, options), code = case(path), case.__name__.replace("_", "-")
    before, given = contents(path), weights(model)
    with pytest.raises(RequestError, match=f"'{code}' in `accept`"):
        Unlearner(path).unlearn(model, 3, accept="retained", **options)
    assert contents(path) == before
    assert_same(model, given)
    receipt = Unlearner(path).unlearn(model, 3, accept=("retained", code), **options)
    assert code in receipt.accepted and code in receipt.warning_codes
    assert f"<code>{code}</code>" in Unlearner(path).certificate("page.html", 3).read_text()


def test_no_check_waives_a_refusal(path):
    fit(model := Centred(128), batches(), AmnesiacCallback(path), max_epochs=20)
    with pytest.raises(RequestError, match="'other-state' in `accept`"):
        Unlearner(path).unlearn(model, range(8), validation=unseen(), accept="forgetting")
    receipt = Unlearner(path).unlearn(model, range(8), validation=unseen(), accept="other-state")
    assert receipt.checks["forgetting"].passed and receipt.accepted == ["other-state"]


def test_the_best_checkpoint_is_served_if_no_later_one_was_kept(path):
    class Worsening(Net):
        def on_train_epoch_end(self):
            self.log("error", float(self.current_epoch))

    saver = ModelCheckpoint("saved", monitor="error")
    fit(Worsening(), loader(), AmnesiacCallback(path), saver, enable_checkpointing=True)
    receipt = Unlearner(path).unlearn(Net.load_from_checkpoint(saver.best_model_path), 3, repair=0)
    assert (receipt.total_steps, "best-weights" in receipt.warning_codes) == (6, True)


def test_new_rows_without_labels_are_refused_once_a_group_is_forgotten(path):
    fit(model := Net(), loader(), AmnesiacCallback(path, sample_ids=range(48), groups=[row // 4 for row in range(48)]))
    Unlearner(path).unlearn(model, groups=0, repair=0)
    with pytest.raises(SetupError, match="Give `groups`"):
        fit(model, loader(), AmnesiacCallback(path, sample_ids=range(100, 148)))


@pytest.mark.filterwarnings("ignore:The check '")
def test_a_corrected_row_is_admitted_again_and_can_be_forgotten_again(path):
    rows, unlearner = dataset(), lambda: Unlearner(path)
    fit(model := Net(), loader(rows), AmnesiacCallback(path))
    first = unlearner().unlearn(model, 3, accept=CHECKS)
    with pytest.raises(RequestError, match="not forgotten"):
        unlearner().readmit(samples=4)
    rows.tensors[1][3] = (rows.tensors[1][3] + 1) % 3
    unlearner().readmit(samples=3)
    assert DeltaStore(path).forgotten == []
    assert unlearner().unlearn(model, 3).repeated and DeltaStore(path).forgotten == [3]
    unlearner().readmit(samples=3)
    fit(model, loader(rows), AmnesiacCallback(path))
    assert "Not all removed" in unlearner().certificate("page.html", 3).read_text()
    assert (
        unlearner().unlearn(copy.deepcopy(model), 3, data=loader(rows), method="rewind", commit=False).rewound_to == 0
    )
    second = unlearner().unlearn(model, 3, accept=CHECKS)
    visits = DeltaStore(path).steps_of(3)
    assert (first.steps, second.steps, second.repeated) == (visits[:2], visits[2:], False)
    assert DeltaStore(path).forgotten == [3]
    DeltaStore(path).verify()
