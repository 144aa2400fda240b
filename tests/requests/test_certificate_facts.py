"""Every line of a certificate is true, and about its own person."""

import copy
import html
import os
import re
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, RequestError, Unlearner, track
from tests.kit import Net, assert_same, dataset, fit, loader, reports_checks, weights

pytestmark = reports_checks
NAMES = ["张伟", "李娜", "bob", "carol", "Jos\u00e9", "Erin Ng", "p1", "p10", "ann", "dan", "eve", "fay"]
PEOPLE = [name for name in NAMES for _ in range(4)]


def page(path, *samples, **options):
    text = Unlearner(path).certificate("page.html", *samples, **options).read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text.partition("<body>")[2])).split())


@pytest.fixture
def model(path):
    fit(model := Net(), loader(), AmnesiacCallback(path, groups=PEOPLE, controller="A <Bank>"))
    return model


def test_a_note_for_several_people_is_never_shown_and_each_has_their_own_ticket(path, model):
    tickets = {"bob": {"ticket": "T-1", "received": "3 March"}, "carol": {"ticket": "T-2"}, 47: {"ticket": "T-3"}}
    Unlearner(path).unlearn(model, 47, groups=["bob", "carol"], repair=0, note="Mr and Mrs Smith", tickets=tickets)
    assert "Model Net Controller A <Bank> Ticket T-1 , received 3 March, served" in page(path, group="bob")
    Unlearner(path).unlearn(model, groups="bob", repair=0, tickets={"bob": {"ticket": "T-4"}})  # asks again
    pages = page(path, group="bob"), page(path, group="carol", model_name="Other"), page(path, 47)
    assert [re.findall(r"T-\d|Smith|Other", each) for each in pages] == [["T-1", "T-4"], ["Other", "T-2"], ["T-3"]]
    with pytest.raises(RequestError, match="must name it once"):
        Unlearner(path).unlearn(model, groups="ann", tickets={"dan": {"ticket": "T-5"}})


def test_one_persons_note_is_withheld_if_it_names_another(path, model):
    for name, note, shown in [
        ("张伟", "删除张伟和李娜的数据", False),
        ("bob", "see erase_bob_carol.csv", False),
        ("ann", "ann and JOSE\u0301", False),
        ("dan", "dan and Erin\nNg", False),
        ("p10", "p10 asked in the annual review", True),
    ]:
        Unlearner(path).unlearn(model, groups=name, method="finetune", accept=("forgetting", "retained"), note=note)
        assert ("withheld" not in page(path, group=name), note in page(path, group=name)) == (shown, shown)


@pytest.mark.filterwarnings("ignore::lightning_amnesia.AmnesiaWarning")
def test_a_rehearsal_is_shown_only_for_the_same_method_options_and_model(path, model):
    unlearner, options = Unlearner(path), {"data": loader(), "validation": loader(dataset(seed=1)), "count": 8}
    unlearner.rehearse(model, size=8, method="auto", **options)  # which rewinds
    unlearner.rehearse(model, size=8, strength=0.5, **options)

    def is_cited(name, **request):
        unlearner.unlearn(model, groups=name, accept=("forgetting", "retained"), **request)
        return "was rehearsed" in page(path, group=name)

    assert [is_cited("bob"), is_cited("ann", strength=0.5), is_cited("dan", method="finetune")] == [False, True, False]
    callback = AmnesiacCallback(path, groups=PEOPLE)
    fit(model, loader(callback.retained(dataset())), callback, max_epochs=1)
    assert not is_cited("eve", strength=0.5)


def test_somebody_in_the_validation_data_is_not_absent_and_steers_no_later_request(path):
    def validation(flipped=False):
        inputs, labels, ids = dataset(40, seed=1, first=100).tensors
        labels[:10] = (labels[:10] + flipped) % 3
        return loader(
            track(TensorDataset(inputs, labels, ids), range(100, 140), ["zoe"] * 10 + ["x"] * 30), shuffle=False
        )

    fit(model := Net(), loader(track(dataset(), range(48), PEOPLE)), AmnesiacCallback(path))
    unlearner = Unlearner(path)
    unlearner.unlearn(model, groups=["zoe", "nobody"], validation=validation(), record_unknown=True)
    unlearner.unlearn(model, groups="unknown", record_unknown=True)
    assert "used for validation" in page(path, group="zoe") and "Not in the training" not in page(path, group="zoe")
    assert "had none of it either" in page(path, group="nobody")
    assert "could not be seen" in page(path, group="unknown")
    results, options = (
        [copy.deepcopy(model) for _ in range(2)],
        {"data": model.trainer.train_dataloader, "commit": False},
    )
    losses = [
        unlearner.unlearn(each, groups="bob", validation=validation(flipped), **options).validation
        for flipped, each in enumerate(results)
    ]
    assert losses[0] == losses[1]
    assert_same(results[0], weights(results[1]))


@pytest.mark.parametrize("fate", ["deleted", "removed by us", "folder moved", "moved before"])
def test_a_checkpoint_is_gone_only_if_that_was_seen(path, fate):
    fit(model := Net(), loader(), AmnesiacCallback(path), ModelCheckpoint("saved"), enable_checkpointing=True)
    (file,) = Path("saved").iterdir()
    if fate == "moved before":
        file.rename("elsewhere.ckpt")
    Unlearner(path).unlearn(model, 3, repair=0)
    assert "whose deletion has not been recorded" in page(path, 3)
    {"deleted": file.unlink, "folder moved": lambda: os.rename("saved", "archive")}.get(fate, list)()
    Unlearner(path).record_deletion(remove=fate == "removed by us")
    text, seen = page(path, 3), fate in ("deleted", "removed by us")
    assert ("seen to be gone" in text, "could not be checked" in text, file.exists()) == (seen, not seen, False)
    assert "trainer.save_checkpoint" in text


@pytest.mark.parametrize("date", ["3 March 2026", "March 3, 2026", "3. März 2026", "2026-03-03 at 3:15"])
def test_a_persons_own_date_is_shown_although_its_day_is_somebody_elses_id(path, date):
    fit(model := Net(), loader(), AmnesiacCallback(path, groups=[row // 4 for row in range(48)]))
    Unlearner(path).unlearn(model, groups=[1, 3], repair=0, tickets={1: {"ticket": "T-1", "received": date}})
    Unlearner(path).unlearn(model, groups=5, repair=0, note="asked on 3 March 2026 at 3:15")
    Unlearner(path).unlearn(model, groups=6, repair=0, note="asked with 3 in March")
    assert f"received {date}" in page(path, group=1) and "asked on 3 March 2026 at 3:15" in page(path, group=5)
    assert "withheld" in page(path, group=6)


def test_no_control_character_reaches_the_page_or_hides_a_name(path, model):
    hidden, tickets = "\u202e\u200b\x07", {"bob": {"ticket": "T\u202e-1", "received": "May\x1b"}}
    Unlearner(path).unlearn(model, groups="bob", repair=0, note=f"line{hidden} one\nline two", tickets=tickets)
    Unlearner(path).unlearn(model, groups="ann", repair=0, note="and b\u200bob")
    file = Unlearner(path).certificate("page.html", group="bob", model_name=f"M{hidden}1", controller=f"C{hidden}1")
    text = file.read_text(encoding="utf-8")
    assert text.replace("\n", "").isprintable()
    assert all(part in text for part in ("line one\nline two", "T-1", "M1", "C1"))
    assert "withheld" in page(path, group="ann")


def test_nobody_is_called_absent_from_training_that_was_not_recorded(path):
    fit(model := Net(), loader())
    today = loader(TensorDataset(*dataset()[4:]))
    unlearner = Unlearner.adopt(path, model, data=today, groups=PEOPLE[4:])
    with pytest.warns(AmnesiaWarning, match="may still have seen them"):
        receipt = unlearner.unlearn(model, groups=NAMES[0], data=today, record_unknown=True)
    text = page(path, group=NAMES[0])
    assert "was not recorded" in text and "not in the training data" not in text.lower()
    assert "not trained on" not in str(receipt)
