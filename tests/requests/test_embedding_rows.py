"""Embedding rows that only the forgotten samples used go back to their initial values, everywhere."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import Subset, TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, StoreError, Unlearner
from lightning_amnesia.store import disk, restore_points, snapshots
from lightning_amnesia.store.reach import reach_of
from tests.kit import fit, loader, reports_checks, weights

USERS = 12
EACH = 8  # ratings by each user
RARE = 9  # an item
LABELS = [f"user-{row // EACH}" for row in range(USERS * EACH)]


def ratings():
    """Return ((user, item), rating, id) rows. Only users 1 and 2 have rated the rare item."""
    generator = torch.Generator().manual_seed(0)
    users = torch.arange(USERS).repeat_interleave(EACH)
    items = torch.arange(EACH).repeat(USERS)
    items[[EACH, 2 * EACH]] = RARE
    return TensorDataset(
        torch.stack([users, items], 1), torch.randn(len(users), generator=generator), torch.arange(len(users))
    )


class Factors(L.LightningModule):
    def __init__(self, optimizer="AdamW", width=24, penalty=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer = optimizer
        self.penalty = penalty
        sparse = optimizer == "SparseAdam"
        self.users = nn.Embedding(USERS + 1, width, sparse=sparse)
        self.items = nn.EmbeddingBag(11, width, sparse=sparse)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1:])).mean(1)

    def training_step(self, batch, batch_idx):
        loss = mse_loss(self(batch[0]), batch[1])
        return loss + self.penalty * self.users.weight.square().sum() if self.penalty else loss

    def configure_optimizers(self):
        return getattr(torch.optim, self.optimizer)(self.parameters(), 0.05)


def record(path, model=None, **options):
    model = model or Factors()
    fit(model, loader(ratings()), AmnesiacCallback(path, groups=LABELS, **options), max_epochs=4)
    return model


def initial_rows(model):
    """Return, by table, the rows that have their initial values."""
    first = weights(Factors(width=model.users.embedding_dim))
    return {name: (now == first[name]).all(1).nonzero()[:, 0].tolist() for name, now in weights(model).items()}


@pytest.mark.parametrize(
    ("keep", "optimizer"),
    [("steps", "AdamW"), ("steps", "SparseAdam"), ("snapshots", "SparseAdam"), ("snapshots", "Adagrad")],
)
def test_a_row_goes_back_once_nobody_who_used_it_is_left(path, keep, optimizer):
    model = record(path, Factors(optimizer), keep=keep)
    unused = initial_rows(model)
    assert Unlearner(path).unlearn(model, groups="user-1").reset_rows == 1
    assert initial_rows(model)["users.weight"] == [1, *unused["users.weight"]]
    assert RARE not in initial_rows(model)["items.weight"]
    assert Unlearner(path).unlearn(model, groups="user-2").reset_rows == 2
    assert 2 in initial_rows(model)["users.weight"]
    assert RARE in initial_rows(model)["items.weight"]
    assert Unlearner(path).unlearn(model, 3 * EACH).reset_rows == 0  # one of a user's ratings
    store = DeltaStore(path)
    first = Factors().users.weight.detach()
    store.verify()
    for snapshot in store.manifest.snapshots:
        saved = snapshots.read(path, store.manifest, snapshot).weights["users.weight"].view_as(first)
        torch.testing.assert_close(saved[1:3], first[1:3], rtol=0.05, atol=0)  # but for later weight decay


@pytest.mark.parametrize("codec", ["float32", "int8", "int4"])
@pytest.mark.parametrize("interrupted", [False, True])
def test_no_stored_update_keeps_the_row_and_all_keep_the_others(path, codec, interrupted, monkeypatch):
    model = record(path, codec=codec)
    overwrite = disk.overwrite
    before = [DeltaStore(path).delta(step) for step in range(48)]

    def write_half_and_fail(file, pieces):
        pieces = list(pieces)
        overwrite(file, pieces[: len(pieces) // 2])
        raise StoreError("The disk failed.")

    if interrupted:
        with monkeypatch.context() as patch, pytest.warns(match="erasure is unfinished"):
            patch.setattr(disk, "zero", lambda *_: None)
            patch.setattr(disk, "overwrite", write_half_and_fail)
            Unlearner(path).unlearn(model, groups="user-5")
    else:
        Unlearner(path).unlearn(model, groups="user-5")
    assert Unlearner(path).unlearn(model, groups="user-5").repeated
    store = DeltaStore(path)
    store.verify()
    left = [step for step in range(48) if store.has_delta(step)]
    assert any(before[step]["users.weight"][5].any() for step in left)
    for step in left:
        before[step]["users.weight"][5] = 0
        torch.testing.assert_close(store.delta(step), before[step], rtol=0.05, atol=0)  # but for later weight decay


@pytest.mark.parametrize(
    "options", [{}, {"ids_from_batch": 2, "groups": dict(enumerate(LABELS))}], ids=["positions", "ids"]
)
@pytest.mark.parametrize("deleted", [False, True])
def test_with_a_penalty_on_the_table_and_after_the_ratings_were_deleted(path, options, deleted):
    model = Factors(penalty=1e-3)
    fit(model, loader(ratings()), AmnesiacCallback(path, **{"groups": LABELS} | options), max_epochs=4)
    data = loader(Subset(ratings(), range(EACH if deleted else 0, USERS * EACH)))
    receipt = Unlearner(path).unlearn(model, groups="user-0", data=data)
    assert 0 in initial_rows(model)["users.weight"]
    assert not set(initial_rows(model)["users.weight"]) & set(range(1, USERS))
    assert "rows-not-reset" not in receipt.warning_codes


def test_users_whom_the_data_lacks_keep_their_rows(path):
    model = record(path)
    half = loader(Subset(ratings(), range(6 * EACH)))
    options = {"data": half, "accept": ("rows-not-reset", "data-incomplete")}
    assert "rows-not-reset" in Unlearner(path).unlearn(model, groups="user-7", **options).warning_codes
    assert "data-incomplete" in Unlearner(path).unlearn(model, groups="user-0", **options).warning_codes
    assert set(initial_rows(model)["users.weight"]) <= {0}


def test_a_damaged_restore_point_is_not_blamed_on_the_training_step(path, monkeypatch):
    def damaged(*_):
        raise StoreError("The restore point is damaged.")

    model = record(path, keep="steps")
    without_the_user = loader(Subset(ratings(), range(EACH, USERS * EACH)))
    monkeypatch.setattr(restore_points, "read", damaged)
    with pytest.raises(StoreError, match="is damaged"):
        Unlearner(path).unlearn(model, groups="user-0", data=without_the_user, accept="rows-not-reset")


@pytest.mark.parametrize(
    ("look_up", "reset"),
    [
        (lambda table, rows: table[rows, :], 1),
        (lambda table, rows: table.index_select(0, rows), 1),
        (lambda table, rows: torch.cat([table, table])[rows], 0),
    ],
)
def test_other_ways_to_look_a_row_up(path, look_up, reset):
    model = Factors()
    model.users.forward = lambda rows: look_up(model.users.weight, rows)
    record(path, model)
    receipt = Unlearner(path).unlearn(model, groups="user-4", accept="rows-not-reset")
    assert (receipt.reset_rows, "rows-not-reset" in receipt.warning_codes) == (reset, not reset)


def test_random_lookups_do_not_make_a_row_look_unshared(path):
    model = Factors()
    model.items = nn.EmbeddingBag(300, 24)
    model.items.register_forward_pre_hook(lambda _, given: torch.randint_like(given[0], 300))
    record(path, model)
    receipt = Unlearner(path).unlearn(
        model, groups="user-0", data=loader(Subset(ratings(), range(EACH, USERS * EACH))), accept="rows-not-reset"
    )
    assert (receipt.reset_rows, "rows-not-reset" in receipt.warning_codes) == (1, True)


@reports_checks
def test_what_cannot_be_reset_is_on_the_receipt(tmp_path):
    class Tied(Factors):
        def training_step(self, batch, batch_idx):
            return cross_entropy(self.users(batch[0][:, 0]) @ self.users.weight.T / 24, batch[0][:, 1])

    model = record(tmp_path / "a", Tied())
    receipt = Unlearner(tmp_path / "a").unlearn(model, groups="user-11")
    assert (receipt.reset_rows, "tied" in " ".join(receipt.warnings)) == (0, True)
    model = record(tmp_path / "b", restore_points=0)
    with pytest.raises(RequestError, match="rows-not-reset"):
        Unlearner(tmp_path / "b").unlearn(model, groups="user-3", repair=0)
    mean = model.users.weight.detach().mean(0)
    assert "no-initial-values" in Unlearner(tmp_path / "b").unlearn(model, groups="user-4").warning_codes
    torch.testing.assert_close(model.users.weight[4].detach(), mean)


@pytest.mark.parametrize("optimizer", ["SparseAdam", "Adagrad"])
def test_a_recomputed_first_step_is_the_optimisers_own(path, optimizer):
    model = Factors(optimizer)
    fit(model, loader(Subset(ratings(), [0])), AmnesiacCallback(path, keep="snapshots"), max_epochs=1)
    moved = weights(model)["users.weight"][0] - weights(Factors())["users.weight"][0]
    store = DeltaStore(path)
    denominators = snapshots.read(path, store.manifest, store.manifest.snapshots[0]).denominators
    denominator = denominators[0].view(-1, 24)[0].float()
    fresh = Factors()
    fresh.training_step(ratings()[:1], 0).backward()
    reach = reach_of(store.index, store.lineage, store.lineage)
    recomputed = reach.reach[0, 0] * reach.intake[0, 0] * fresh.users.weight.grad[0] / denominator
    torch.testing.assert_close(recomputed.double(), moved, rtol=0.01, atol=0)
