"""Requests that keep coming, people who stay out, and what the operator puts on record."""

import hashlib
from html.parser import HTMLParser

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import Subset

import lightning_amnesia
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, DeltaStore, RequestError, SetupError, Unlearner
from tests.kit import Net, Seen, assert_same, contents, dataset, fit, loader, weights

NAMES = ["Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel"]


def callback(path, size=48, **options):
    """Rows 48 and up arrive later."""
    labels = {row: NAMES[row % 6] for row in range(size)}
    return AmnesiacCallback(path, groups=labels, **options or {"sample_ids": range(size)})


def record(path, *callbacks, **options):
    model = Net()
    fit(model, loader(), callback(path, **options), *callbacks, enable_checkpointing=bool(callbacks))
    return model


def test_nobody_is_refused_because_their_steps_were_subtracted_for_others(path):
    model = record(path)
    for name in NAMES[:5]:
        plan = Unlearner(path).plan(groups=name)
        assert set(plan.coverage.values()) == {1}
        assert "batch-mates" not in Unlearner(path).unlearn(model, groups=name, repair=0).warning_codes
    assert DeltaStore(path).summary()["rows"] == 0


def test_the_advice_to_retrain_follows_the_validation_loss(path, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.methods.auto._MOMENT", 0)
    model = Net()
    fit(model, loader(batch_size=1), AmnesiacCallback(path), max_epochs=8)
    Unlearner(path).unlearn(model, 0, validation=loader(), repair=0, strength=1e-3)
    assert Unlearner(path).plan(2).recommended == "amnesiac"
    with pytest.warns(AmnesiaWarning, match="FAILED"):
        Unlearner(path).unlearn(model, 1, validation=loader(), repair=0, strength=10)
    assert Unlearner(path).plan(2).recommended == "retrain"
    assert "The last 2 requests raised the validation loss by" in Unlearner(path).plan(2).advice


@pytest.mark.parametrize("naming", [{"sample_ids": range(60)}, {"ids_from_batch": 2}], ids=["listed", "in batches"])
def test_new_rows_of_a_forgotten_group_stay_out_until_it_is_readmitted(path, naming):
    model = record(path, **{key: range(48) if key == "sample_ids" else 2 for key in naming})
    grown, seen = dataset(60), Seen()
    grown.tensors[0][:48], grown.tensors[1][:48] = dataset().tensors[:2]
    options = {"data": loader(grown), "trainer_kwargs": {"callbacks": [seen]}, **naming}
    assert "unlabelled" in Unlearner(path).unlearn(model, groups="Alder", repair=1, **options).warning_codes
    with pytest.raises(SetupError, match=r"forgotten samples, 48.*callback\.retained"):
        fit(model, loader(Subset(grown, [48, 49])), callback(path, 60, **naming))
    assert Unlearner(path).unlearn(model, groups="Alder", **options).repeated
    later = callback(path, 60, **naming)
    fit(model, loader(later.retained(grown)), later, seen)
    for sample, method in ((1, "amnesiac"), (2, "retrain")):
        Unlearner(path).unlearn(model, sample, method=method, **options)
    assert set(seen.ids) == {row for row in range(60) if row % 6}
    assert (DeltaStore(path).forgotten_groups, DeltaStore(path).forgotten[-2:]) == (["Alder"], [48, 54])

    assert Unlearner(path).readmit("Alder", note="signed up again").kind == "readmitted"
    with pytest.raises(RequestError, match="not forgotten"):
        Unlearner(path).readmit("Alder")
    fit(model, loader(later.retained(grown)), later, seen)
    assert {row for row in seen.ids if not row % 6} == {48, 54}
    assert Unlearner(path).unlearn(model, groups="Alder", **options).samples == [48, 54]
    assert DeltaStore(path).forgotten_groups == ["Alder"]


def test_unknown_people_are_recorded_and_kept_out(path):
    model = record(path)
    for request in ({"groups": "Oak"}, {"samples": "x"}):
        with pytest.raises(RequestError, match="Unknown") as error:
            Unlearner(path).unlearn(model, **request)
        assert not any(name in str(error.value) for name in NAMES)
    for near in ("alder", " Alder", "\ufeffAlder", "'A\u0301lder'", "Alder,Elm", 7):
        with pytest.raises(RequestError, match="as it was"):
            Unlearner(path).unlearn(model, groups=near, record_unknown=True)
    before, receipt = weights(model), Unlearner(path).unlearn(model, 77, groups="Oak", record_unknown=True)
    assert (receipt.number, receipt.absent_groups, receipt.absent_samples) == (None, ["Oak"], [77])
    assert_same(model, before)
    receipt = Unlearner(path).unlearn(model, groups=["Pine", "Elm"], record_unknown=True, note="T-7")
    assert (receipt.groups, receipt.absent_groups) == (["Elm"], ["Pine"])
    assert (DeltaStore(path).receipts()[0].note, receipt.version) == ("T-7", lightning_amnesia.__version__)
    assert sorted(DeltaStore(path).forgotten_groups) == ["Elm", "Oak", "Pine"]
    later = AmnesiacCallback(path, sample_ids=[77, 78, 79], groups=["Fir", "Oak", "Fir"])
    assert later.retained(dataset(3)).indices == [2]


def test_a_group_that_asks_again_is_barred_again(path, tmp_path):
    model = Net()
    fit(model, loader(), AmnesiacCallback(path, groups={row: 1001 + row % 6 for row in range(42)}))
    assert "6 samples were trained on without" in str(Unlearner(path).unlearn(model, groups=[1001, 1002], note="1002"))
    Unlearner(path).readmit(1001)
    assert Unlearner(path).unlearn(model, groups=1001).repeated
    assert DeltaStore(path).forgotten_groups == [1001, 1002]
    page = Page(Unlearner(path).certificate(tmp_path / "page.html", group=1001)).text
    assert all(text in page for text in ("asked again", "6 samples without any name")) and "1002" not in page.split()


def test_the_deletion_of_checkpoints_is_checked(path, tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", save_last=True)
    model = record(path, saver)
    receipt = Unlearner(path).unlearn(model, groups="Fir")
    best, last = sorted((tmp_path / "saved").iterdir())
    assert sorted(receipt.remaining_checkpoints) == [str(best), str(last)]
    best.unlink()
    files = contents(path)
    with pytest.raises(RequestError, match=r"last\.ckpt"):
        Unlearner(path).record_deletion()
    assert contents(path) == files
    later, saver = callback(path), ModelCheckpoint(tmp_path / "saved", save_last=True, enable_version_counter=False)
    fit(model, loader(later.retained(dataset())), later, saver, max_epochs=1, enable_checkpointing=True)
    assert len(Unlearner(path).record_deletion().checked) == 2  # the file of that name is a new one
    assert Unlearner(path).unlearn(model, groups="Elm").missing_checkpoints == []


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, text):
        self.text += text


def test_a_certificate_tells_one_persons_story_and_names_nobody_else(path, tmp_path):
    model, unlearner, hostile = record(path), Unlearner(path), "<img src=x onerror=alert(1)>"

    def page(group=None, samples=()):
        return Page(unlearner.certificate(tmp_path / "page.html", samples, group=group))

    with pytest.raises(RequestError, match="nothing to certify"):
        page("Alder")
    unlearner.unlearn(model, groups=["Alder", "Birch", hostile], record_unknown=True, note="Alder and birch wrote in")
    found = page("Alder")
    assert "Not measured" in found.text
    assert "has not been rehearsed" in found.text
    assert hashlib.sha256((path / "receipt-0001.json").read_bytes()).hexdigest() in found.text
    assert not any(name.lower() in found.text.lower() for name in (*NAMES[1:], "onerror"))
    assert "Not in the training data" in page(hostile).text
    assert hostile in page(hostile).text
    assert not {"img", "script", "src", "href", "link"} & page(hostile).tags

    unlearner.unlearn(model, 2, method="finetune", note="</td><script>")
    assert "Not removed" in page(samples=2).text
    assert "</td><script>" in page(samples=2).text
    assert "Not all removed7 samples" in page("Cedar").text
    unlearner.unlearn(model, groups="Cedar", method="rewind")
    assert "Removed exactly" in page("Cedar").text
    assert "earlier version" not in page("Cedar").text
