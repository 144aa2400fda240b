"""The next fit: it starts from one path, and can leave the forgotten out by itself."""

import os
import shutil

import lightning as L
import pytest
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from lightning_amnesia import AmnesiacCallback, DeltaStore, SetupError, StoreError, Unlearner, track
from lightning_amnesia.cli import main
from tests.kit import QUIET, Net, Seen, assert_same, dataset, fit, loader, reports_checks, weights

PEOPLE = [f"p{row // 4}" for row in range(48)]


@reports_checks
@pytest.mark.parametrize("links", [True, False])
def test_one_path_has_the_current_weights_and_a_fit_starts_from_it(path, links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat("no such call"))
    fit(model := Net(), loader(), AmnesiacCallback(path))
    current = Unlearner(path).unlearn(model, 1, repair=0).checkpoint
    assert Unlearner(path).unlearn(model, 2, repair=0).checkpoint == current == path / "current.ckpt"
    assert_same(Net.load_from_checkpoint(current), weights(model))

    callback, later = AmnesiacCallback(path, skip_forgotten=True), Net(seed=1)
    fit(later, loader(), callback, ckpt_path=current)
    fit(model, loader(callback.retained(dataset())))
    assert_same(later, weights(model))
    assert_same(Net.load_from_checkpoint(current), weights(later))
    assert Unlearner(path).unlearn(Net.load_from_checkpoint(current), 3, data=loader(), method="rewind").exact
    assert sorted(file.name for file in path.glob("[ctu]*.ckpt")) == ["current.ckpt", "unlearned-0003.ckpt"]


@reports_checks
def test_a_current_checkpoint_that_is_out_of_date_is_found_and_mended(path):
    fit(model := Net(), loader(), AmnesiacCallback(path))
    shutil.copy(Unlearner(path).unlearn(model, 1, repair=0).checkpoint, "old.ckpt")
    os.replace("old.ckpt", Unlearner(path).unlearn(model, 2, repair=0).checkpoint)
    assert_same(Net.load_from_checkpoint(DeltaStore(path).checkpoint), weights(model))
    with pytest.raises(StoreError, match="does not hold the current weights"):
        DeltaStore(path).verify()
    assert main(["verify", "--finish", str(path)]) == 0
    assert_same(Net.load_from_checkpoint(path / "current.ckpt"), weights(model))


@pytest.mark.parametrize(
    ("sampler", "drawn"),
    [
        (lambda: None, range(4, 48)),
        (lambda: SubsetRandomSampler(range(0, 48, 2)), range(4, 48, 2)),
        (lambda: WeightedRandomSampler([1] * 20 + [0] * 28, 400), range(4, 20)),
        (lambda: list(range(48)), None),
    ],
    ids=["sequential", "subset", "weighted", "unknown"],
)
def test_skipping_keeps_the_sampler_and_filters_validation(path, sampler, drawn):
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            validated.update(batch[2].tolist())

    rows, validated, seen = track(dataset(), range(48), PEOPLE), set(), Seen()
    validation = loader(track(dataset(8, first=100), range(100, 108), ["p0", "x"] * 4), shuffle=False)
    fit(model := Validating(), loader(rows), AmnesiacCallback(path))
    Unlearner(path).unlearn(model, groups="p0", repair=0)
    data, callback = loader(rows, shuffle=False, sampler=sampler()), AmnesiacCallback(path, skip_forgotten=True)
    trainer = L.Trainer(callbacks=[callback, seen], max_epochs=1, **QUIET)
    if drawn is None:
        with pytest.raises(SetupError, match="retained"):
            trainer.fit(model, data, validation)
    else:
        trainer.fit(model, data, validation)
        assert (set(seen.ids), validated) == (set(drawn), {101, 103, 105, 107})
