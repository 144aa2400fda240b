"""A list of deletions that outlives a store."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, SetupError, StoreError, Unlearner, retained, track
from lightning_amnesia.cli import main
from lightning_amnesia.store import deletions, disk
from tests.kit import Net, Seen, dataset, fit, loader, reloaded, throw
from tests.store.failures import KillingOS, failing

pytestmark = pytest.mark.filterwarnings("ignore::lightning_amnesia.AmnesiaWarning")


def rows(size=48):
    return track(dataset(size), ids=[f"r{row}" for row in range(size)], groups=[f"p{row % 12}" for row in range(size)])


def trained(path, data=None, *callbacks, **options):
    model = Net()
    fit(model, loader(data or rows()), AmnesiacCallback(path, deletions="list", **options), *callbacks, max_epochs=1)
    return model


def forget(path, model, samples=(), **options):
    return Unlearner(path).unlearn(model, samples, repair=0, **options)


def listed(folder="list"):
    standing = deletions.Deletions(disk.local_path(folder)).standing
    return sorted(standing.groups.all())


def command(capsys, *arguments, code=0):
    capsys.readouterr()
    assert main(list(arguments)) == code
    return capsys.readouterr().out


def test_next_months_store_keeps_everybody_out():
    forget("january", trained("january"), ["r0"], groups="p1")
    Unlearner("january").unlearn(Net(), groups="stranger", record_unknown=True)
    grown, seen = rows(60), Seen()
    with pytest.raises(SetupError, match=r"'r0', 'r1', 'r13'.*retained\(dataset, deletions\)"):
        trained("february", grown, seen)
    assert not seen.ids
    trained("february", retained(grown, "list"), seen)
    assert sorted(seen.ids) == [row for row in range(1, 60) if row % 12 != 1]  # r49 is new, and p1's
    assert retained(grown, "january").indices == retained(grown, "list").indices
    newcomers = retained(dataset(2), "list", ids=["a", "b"], groups=["stranger", "p2"])
    assert list(newcomers.indices) == [1]

    Unlearner("february").readmit("p1")
    assert {1, 49} & set(retained(grown, "list").indices) == {49}


def test_ids_in_the_batches_stop_the_fit_before_the_step():
    forget("january", trained("january", dataset(), ids_from_batch=2), [20])
    model, callback = Net(), AmnesiacCallback("february", deletions="list", ids_from_batch=2)
    with pytest.raises(SetupError, match="forgotten samples, 20"):
        fit(model, loader(shuffle=False), callback)
    assert model.trainer.global_step == 2


def test_data_in_which_nobody_could_be_recognised_is_refused():
    forget("january", trained("january"), groups="p1")
    with pytest.raises(SetupError, match="no labels"):
        trained("february", dataset())
    with pytest.raises(SetupError, match="no labels"):
        retained(dataset(), "list")


def test_the_list_is_exported_and_holds_only_names_and_times(capsys, tmp_path):
    forget("january", trained("january"), ["r0"], groups="p1", note="she lives at 3 Elm Street")
    lines = [json.loads(line) for line in command(capsys, "export", "list").splitlines()]
    assert {line["id"] for line in lines} == {"p1", "r0", "r1", "r13", "r25", "r37"}
    assert {key for line in lines for key in line} == {"kind", "id", "since"}
    assert not any(b"Elm" in file.read_bytes() for file in (tmp_path / "list").iterdir())


def test_owed_names_the_stores_that_still_hold_somebody(capsys, tmp_path):
    first, second = trained("a"), trained("b")
    trained("c", Subset(rows(), range(2, 12)))
    forget("a", first, ["r0"], groups="p1")

    def owed(code=0):
        found = json.loads(command(capsys, "owed", "list", "--json", code=code))
        return {os.path.basename(each["store"]): each["error"] or each["samples"] + each["groups"] for each in found}

    assert owed() == {"a": [], "b": ["r0", "p1"], "c": []}
    forget("b", second, groups="p1")
    assert owed()["b"] == ["r0"]
    shutil.rmtree("c")
    assert "no store" in owed(code=3)["c"]


def test_a_missing_damaged_or_replaced_list_is_an_error(tmp_path):
    model = trained("january")
    forget("january", model, groups="p1")
    os.rename("list", "kept")

    def assert_refused(message):
        for attempt in (
            lambda: forget("january", model, groups="p2"),
            lambda: fit(reloaded(model), loader(Subset(rows(), [2])), AmnesiacCallback("january")),
            lambda: fit(reloaded(model), loader(Subset(rows(), [2])), AmnesiacCallback("january", deletions="list")),
            lambda: retained(rows(), "january"),
        ):
            with pytest.raises(StoreError, match=message):
                attempt()

    assert_refused("no list of deletions")
    with pytest.raises(StoreError, match="no list of deletions"):
        retained(rows(), "list")
    deletions.Deletions.start(tmp_path / "list")
    assert_refused("another list")
    shutil.rmtree("list")
    os.rename("kept", "list")
    next((tmp_path / "list").glob("event-*")).write_text("{}")
    assert_refused("checksum")
    assert len(DeltaStore("january").receipts()) == 1


def test_a_list_that_is_older_than_a_store_remembers_is_an_error():
    model = trained("january")
    shutil.copytree("list", "backup")
    forget("january", model, groups="p1")
    shutil.rmtree("list")
    os.rename("backup", "list")
    with pytest.raises(StoreError, match="it is missing"):
        retained(rows(), "january")


def test_starting_a_list_is_said_aloud_and_needs_no_hard_link(capsys, monkeypatch):
    monkeypatch.setattr(os, "link", throw(PermissionError("Operation not permitted")))
    forget("january", trained("january"), groups="p1")
    assert f"EMPTY list of deletions at {os.path.abspath('list')}" in capsys.readouterr().out
    trained("february", skip_forgotten=True)
    assert "EMPTY" not in capsys.readouterr().out
    with pytest.raises(StoreError, match="another list of deletions than this run has had"):
        fit(Net(), loader(rows()), AmnesiacCallback("march", deletions="other"), ckpt_path="january/current.ckpt")


def test_a_position_means_nothing_in_another_store(capsys):
    model = trained("january", dataset())
    forget("january", model, [5])
    fit(model, loader(), AmnesiacCallback("january", skip_forgotten=True))
    for data, options in ((dataset(), {}), (dataset(), {"sample_ids": range(48)}), (rows(), {})):
        with pytest.raises(SetupError, match=r"position in another store.*amnesia identify"):
            trained("february", data, skip_forgotten=True, **options)
    assert json.loads(command(capsys, "export", "list"))["id"] == 5
    command(capsys, "identify", "list", "r5")
    assert set(range(48)) - set(retained(rows(), "list").indices) == {5}
    assert 5 not in retained(dataset(), "january").indices
    command(capsys, "identify", "list", "r6", code=1)


def test_a_barred_group_identifies_its_rows_until_it_is_readmitted():
    people = [f"p{row % 12}" for row in range(48)]
    model = trained("january", dataset(), groups=people)
    forget("january", model, [1])
    forget("january", model, groups="p1")
    assert set(range(48)) - set(retained(dataset(), "list", groups=people[::-1]).indices) == {10, 22, 34, 46}
    Unlearner("january").readmit("p1")
    with pytest.raises(SetupError, match="position in another store"):
        retained(dataset(), "list", groups=people)
    Unlearner("january").readmit(samples=[1, 13, 25, 37])
    assert len(retained(dataset(), "list", groups=people)) == 48


def test_calling_a_like_name_somebody_else_readmits_nobody():
    def named(*labels):
        return track(dataset(), ids=range(48), groups=[labels[row % len(labels)] for row in range(48)])

    first, second = trained("a", named("ANN", "bo", "cy")), trained("b", named("ANN", "Ann", "ann", "bo"))
    forget("a", first, groups="ANN")
    forget("b", second, groups="Ann", accept="like-names")
    assert list(retained(dataset(3), "list", ids=[90, 91, 92], groups=["ANN", "Ann", "ann"]).indices) == [2]


def test_owed_agrees_with_the_certificate_of_a_weak_request(capsys):
    model = trained("a")
    Unlearner("a").unlearn(model, groups="p1", method="finetune")
    assert "Not removed" in Unlearner("a").certificate("page.html", group="p1").read_text()
    assert "owes a request for groups 'p1'" in command(capsys, "owed", "list")
    Unlearner("a").unlearn(model, groups="p1", method="rewind")
    assert "owes nothing" in command(capsys, "owed", "list")


def test_the_lists_of_the_first_format_open_whole_and_take_changes():
    """Row 0 and p1 were forgotten. The list with ids also has a stranger, and p2, who was readmitted."""
    fixtures = Path(__file__).parents[1] / "fixtures/format-4/lists"
    shutil.copytree(fixtures / "ids", "list")
    out = {0, 1, 13, 25, 37, 49, 2, 14, 26, 38}
    assert (listed(), set(range(60)) - set(retained(rows(60), "list").indices)) == (["p1", "stranger"], out)
    old = list(Path("list").glob("event-*"))
    forget("january", trained("january", skip_forgotten=True), groups="p3")
    assert listed() == ["p1", "p3", "stranger"]
    old[0].unlink()
    with pytest.raises(StoreError, match="it is missing"):
        listed()

    shutil.copytree(fixtures / "positions", "positions")
    with pytest.raises(SetupError, match="position in another store"):
        retained(rows(), "positions")
    assert main(["identify", "positions", "r0"]) == 0
    assert set(range(48)) - set(retained(rows(), "positions").indices) == {0, 1, 13, 25, 37}


def test_negative_numbers_are_names_too():
    def signed(size):
        return track(dataset(size), ids=[-1 - row for row in range(size)], groups=[-(row % 12) for row in range(size)])

    forget("a", trained("a", signed(48)), [-1], groups=[-5])
    assert set(range(60)) - set(retained(signed(60), "list").indices) == {0, 5, 17, 29, 41, 53}


def test_each_copy_of_a_store_joins_with_its_own_requests_even_if_its_fit_is_refused():
    fit(model := Net(), loader(rows()), AmnesiacCallback("a"), max_epochs=1)
    shutil.copytree("a", "b")
    for name, person in (("a", "p1"), ("b", "p2")):
        forget(name, own := reloaded(model), groups=person)
        with pytest.raises(SetupError, match="forgotten samples"):
            fit(own, loader(rows()), AmnesiacCallback(name, deletions="list"))
    forget("b", own, groups="p3")
    assert listed() == ["p1", "p2", "p3"]


def test_an_adoption_trains_its_early_model_on_nobody_who_is_barred(capsys):
    forget("a", trained("a"), groups="p1")
    fit(model := Net(), loader(rows()), max_epochs=20)
    Unlearner.adopt("b", model, data=loader(rows()), deletions="list", trainer_kwargs={"callbacks": [seen := Seen()]})
    assert set(seen.ids) == {row for row in range(48) if row % 12 != 1}
    assert "b: owes a request for groups 'p1'" in command(capsys, "owed", "list")


def test_two_writers_lose_nothing():
    trained("a"), trained("b")

    def record(store):
        for number in range(15):
            Unlearner(store).unlearn(Net(), groups=f"{store}{number}", record_unknown=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(record, "ab"))
    assert listed() == sorted(f"{store}{number}" for store in "ab" for number in range(15))


def fails(at, model):
    with failing(at, lasting=True) as fake:
        try:
            forget("store", model, groups="p2")
        except StoreError as error:
            assert "disk is full" in str(error)
    return fake.count >= at


def is_killed(at, model):
    if not os.fork():
        try:
            disk.os = KillingOS(at)
            forget("store", model, groups="p2")
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.wait()[1])


@pytest.mark.parametrize("stopped", [fails, *([is_killed] if hasattr(os, "fork") else [])])
def test_whoever_a_store_has_forgotten_is_on_the_list_whenever_it_stops(stopped):
    model = trained("store", attribution="step")
    forget("store", model, groups="p1")
    for name in ("store", "list"):
        shutil.copytree(name, f"clean-{name}")
    outcomes = set()
    for at in count(1):
        was_stopped = stopped(at, reloaded(model))
        served = DeltaStore("store").forgotten_groups
        assert {"p1", *served} <= set(listed())
        outcomes.add((len(served), len(listed())))
        for name in ("store", "list"):
            shutil.rmtree(name)
            shutil.copytree(f"clean-{name}", name)
        if not was_stopped:
            break
    assert outcomes == {(1, 1), (1, 2), (2, 2)}
