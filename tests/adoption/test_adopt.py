"""A model that was trained without the callback, against one that was retrained without the person."""

import copy
import json
import math
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Subset, TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, StoreError, Unlearner, defaults, track
from lightning_amnesia.cli import main
from lightning_amnesia.store import snapshots
from tests.kit import Net, assert_same, fit, loader, reloaded, weights

ROWS, EPOCHS, BATCH = 320, 30, 32
STEPS = EPOCHS * ROWS // BATCH
PEOPLE = [f"p{row // 8}" for row in range(ROWS)]


def rows(size=ROWS, seed=0, first=0, mislabelled=8):
    """The first person's labels are wrong, so that only memory explains them."""
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    labels = inputs[:, :3].argmax(1)
    labels[:mislabelled] = inputs[:mislabelled, :3].argmin(1)
    return TensorDataset(inputs, labels, first + torch.arange(size))


def batches(data=None):
    return loader(rows() if data is None else data, batch_size=BATCH)


def unseen():
    return loader(rows(300, seed=1, mislabelled=0), batch_size=100, shuffle=False)


def fresh():
    return Net(width=128)


def loss_on(model, data, which=slice(8)):
    with torch.no_grad():
        return float(cross_entropy(model(data.tensors[0][which]), data.tensors[1][which]))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The trained model, its checkpoints, and a model that never met the first person."""
    folder, model, oracle = tmp_path_factory.mktemp("old"), fresh(), fresh()
    saver = ModelCheckpoint(folder, "{step:04d}", save_top_k=-1, every_n_epochs=5)
    fit(model, batches(), saver, max_epochs=EPOCHS, enable_checkpointing=True)
    fit(oracle, batches(Subset(rows(), range(8, ROWS))), max_epochs=EPOCHS)
    return model, sorted(folder.glob("*.ckpt")), oracle


@pytest.mark.parametrize("kept", [1, 6])
def test_a_person_is_forgotten_and_the_papers_say_that_it_was_estimated(old, path, kept):
    model, files, oracle = reloaded(old[0]), old[1], old[2]
    unlearner = Unlearner.adopt(path, model, data=batches(), groups=PEOPLE, checkpoints=files[-kept:])
    assert_same(model, weights(old[0]))
    store = DeltaStore(path)
    store.verify()
    assert (len(store), len(list(path.glob("snapshot-*"))), list(path.glob("restore-*"))) == (STEPS, 1, [])
    plan = unlearner.plan(groups="p0")
    assert plan.samples == list(range(8)) and "estimated" in plan.warning_codes
    assert "rewind" not in [choice.method for choice in plan.choices]

    receipt = unlearner.unlearn(model, groups="p0", data=batches(), validation=unseen())
    controls = rows(300, seed=2, mislabelled=300)  # models differ in confidence
    trained, found, wanted = (
        loss_on(one, rows()) / loss_on(one, controls, slice(None)) for one in (old[0], model, oracle)
    )
    assert abs(wanted - found) < 0.6 * (wanted - trained)
    assert loss_on(model, unseen().dataset, slice(None)) < loss_on(old[0], unseen().dataset, slice(None))
    assert (receipt.strength, receipt.repair_steps, len(receipt.remaining_snapshots)) == (0, 0, 1)
    assert receipt.checks["retained"].passed and not receipt.exact and "estimated" in receipt.warning_codes
    assert receipt.remaining_checkpoints == list(map(str, files[-kept:]))
    assert all("not recorded" in str(each) and "recorded step" not in str(each) for each in (plan, receipt))
    page = unlearner.certificate("page.html", group="p0").read_text()
    assert "had not been recorded" in page and "1 earlier version of the model" in page
    DeltaStore(path).verify()


def test_the_snapshots_of_a_later_fit_lose_what_was_learnt_before_the_adoption(old, path):
    def losses():
        content, found = DeltaStore(path).manifest, []
        for snapshot in content.snapshots[1:]:
            twin, saved = fresh(), snapshots.read(path, content, snapshot).weights
            twin.load_state_dict({name: saved[name].view_as(value) for name, value in twin.state_dict().items()})
            found.append(loss_on(twin, rows()))
        return found

    unlearner = Unlearner.adopt(path, model := reloaded(old[0]), data=batches(), groups=PEOPLE, steps=STEPS)
    fit(model, batches(), AmnesiacCallback(path), max_epochs=6)
    before = losses()
    unlearner.unlearn(model, groups="p0", data=batches(), validation=unseen())
    assert len(before) > 1 and min(losses()) > 2 * max(before)


def early_weights(path):
    content = DeltaStore(path).manifest
    return snapshots.read(path, content, content.snapshots[0]).weights


@pytest.mark.parametrize("source", ["checkpoint", "base", "a base under a new head", "nothing"])
def test_the_early_model_is_a_checkpoint_or_the_base_and_is_trained_only_if_neither_serves(old, path, source):
    def base():
        made = reloaded(old[2])
        if source != "base":
            made.layers[2].reset_parameters()
        return made

    torch.save({"state_dict": old[2].state_dict(), "global_step": 10}, "early.ckpt")
    options = {"checkpoint": {"checkpoints": "early.ckpt"}, "nothing": {}}.get(source, {"model_factory": base})
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        Unlearner.adopt(path, reloaded(old[0]), data=batches(), steps=STEPS, **options)
    if source in ("checkpoint", "base"):
        assert not steps
        assert_same(early_weights(path), {name: each.flatten() for name, each in weights(old[2]).items()})
    else:
        assert len(steps) == math.ceil(defaults.ADOPTED_EARLY_SHARE * STEPS)
    for options in ({"strength": 1}, {"repair": 0}):
        with pytest.raises(RequestError, match="nothing to subtract"):
            Unlearner(path).unlearn(reloaded(old[0]), 0, data=batches(), **options)


@pytest.mark.parametrize("knows_the_base", [True, False])
def test_a_pretrained_word_is_never_reset_to_the_tables_mean(path, knows_the_base):
    class Words(Net):
        def __init__(self, vocabulary):
            L.LightningModule.__init__(self)
            self.layers = nn.Sequential(nn.Embedding.from_pretrained(vocabulary, freeze=False), nn.Linear(8, 3))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    pretrained = torch.randn(100, 8, generator=torch.Generator().manual_seed(7))
    words = torch.tensor([99, *range(10), *range(10), *range(3)])
    data = loader(TensorDataset(words, words % 3))
    fit(model := Words(pretrained.clone()), data)
    factory = partial(Words, pretrained.clone()) if knows_the_base else None
    unlearner = Unlearner.adopt(path, model, data=data, model_factory=factory)
    receipt = unlearner.unlearn(model, 0, data=data, accept="rows-not-reset")
    assert ("rows-not-reset" in receipt.warning_codes) != knows_the_base
    row = model.layers[0].weight[99].detach()
    assert torch.equal(row, pretrained[99]) if knows_the_base else torch.cosine_similarity(row, pretrained[99], 0) > 0.5


def test_a_checkpoint_gives_the_length_the_optimiser_and_the_rate(old, path):
    model = reloaded(old[0])
    model.hparams.options = {"lr": 0.5}  # not what it was trained with
    Unlearner.adopt(path, model, data=batches(), checkpoints=old[1][-1])
    run = DeltaStore(path).manifest.training
    assert (run.epochs, run.optimizers[0].kind) == (EPOCHS, "torch.optim.adam.Adam")
    assert set(run.rates["0"].values()) == {0.02}


def test_a_request_covers_the_adopted_part_and_a_later_fit(old, path):
    model, later = reloaded(old[0]), rows(64, seed=2, first=ROWS, mislabelled=4)
    both = TensorDataset(*(torch.cat(pair) for pair in zip(rows().tensors, later.tensors, strict=True)))
    data = track(both, ids=range(ROWS + 64), groups=[*PEOPLE, *["p0"] * 4, *["new"] * 60])
    unlearner = Unlearner.adopt(path, model, data=batches(Subset(data, range(ROWS))), steps=STEPS)
    fit(model, batches(data), AmnesiacCallback(path), max_epochs=10)
    with pytest.raises(RequestError, match="adopt"):
        unlearner.unlearn(model, groups="p0", data=batches(data), method="rewind")
    late = unlearner.unlearn(copy.deepcopy(model), groups="new", data=batches(data), method="rewind", commit=False)
    assert late.exact and late.rewound_to == STEPS

    before = loss_on(model, rows()), loss_on(model, later, slice(4))
    receipt = unlearner.unlearn(model, groups="p0", data=batches(data), validation=unseen())
    assert receipt.samples == [*range(8), *range(ROWS, ROWS + 4)]
    assert loss_on(model, rows()) > before[0] + 2 and loss_on(model, later, slice(4)) > before[1] + 2


def test_a_retraining_is_exact_only_from_a_fresh_model_and_runs_the_whole_length(old, path):
    model = reloaded(old[0])
    unlearner = Unlearner.adopt(path, model, data=batches(), steps=40)
    with pytest.raises(RequestError, match="model_factory"):
        unlearner.unlearn(model, range(8), data=batches(), method="retrain")
    results = []
    for data in (rows(), rows(mislabelled=0)):  # they differ only in the forgotten samples
        results.append(copy.deepcopy(model))
        options = {"method": "retrain", "model_factory": fresh, "commit": False, "check_data": False}
        receipt = unlearner.unlearn(results[-1], range(8), data=batches(data), **options)
        assert receipt.exact and receipt.repair_steps == 40
    assert_same(results[0], weights(results[1]))


def test_bad_input_leaves_no_store(old, path):
    model = reloaded(old[0])
    torch.save({"state_dict": Net().state_dict(), "global_step": 3}, "other.ckpt")
    for options, message in [
        ({}, "How long"),
        ({"steps": 0}, "from 1 to"),
        ({"steps": 10, "checkpoints": ["other.ckpt"]}, "not a checkpoint of this model"),
        ({"steps": 10, "checkpoints": ["absent.ckpt"]}, "Check the path"),
        ({"steps": 10, "groups": PEOPLE[:-1]}, "319"),
        ({"steps": 10, "model_factory": Net}, "model_factory"),
    ]:
        with pytest.raises(RequestError, match=message):
            Unlearner.adopt(path, model, data=batches(), **options)
        assert not (path / "manifest.json").exists()
    Unlearner.adopt(path, model, data=batches(), steps=10)
    with pytest.raises(StoreError, match="a store already"):
        Unlearner.adopt(path, model, data=batches(), steps=10)


def test_the_commands_need_only_the_checkpoint(old, tmp_path, capsys):
    (tmp_path / "people.txt").write_text("\n".join(PEOPLE))
    project = ["--model", "tests.kit:Net", "--data", f"{__name__}:batches", "--checkpoint", str(old[1][-1]), "--json"]
    assert main(["adopt", "store", "--groups", "people.txt", *project]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == STEPS
    assert main(["forget", "store", "--group", "p0", "--validation", f"{__name__}:unseen", "--yes", *project]) == 0
    model = Net.load_from_checkpoint(json.loads(capsys.readouterr().out)["checkpoint"])
    assert loss_on(model, rows()) > loss_on(old[0], rows()) + 2


def test_batches_with_ids_are_adopted_and_validated_without_the_forgotten_rows(old, path):
    class Noting(Net):
        def validation_step(self, batch, batch_idx):
            validated.update(batch[2].tolist())
            return cross_entropy(self(batch[0]), batch[1])

    validated = set()
    model = Noting(width=128)
    model.load_state_dict(old[0].state_dict())
    training = batches()
    validation = list(loader(rows(300, seed=1, first=1000, mislabelled=0), batch_size=100, shuffle=False))
    for _, _, ids in validation:
        ids[::4] = 3
    unlearner = Unlearner.adopt(path, model, data=training, steps=STEPS, ids_from_batch=2)
    assert sorted(DeltaStore(path).samples_of(0)) == list(range(ROWS))

    receipt = unlearner.unlearn(model, range(8), data=training, validation=validation)
    assert receipt.in_validation == [3]
    assert validated and 3 not in validated
    assert loss_on(model, rows()) > 3 * loss_on(old[0], rows())
