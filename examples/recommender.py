"""Forget a user of a recommender, and then 49 more, one at a time: python -m examples.recommender

The ratings are made up, so each user's true taste is known. A model knows a user as far as its scores for them
correlate with that taste.
"""

import argparse
import tempfile
import warnings
from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import Subset

from examples.classifier import QUIET, quieten
from examples.datasets import Rows, batches
from lightning_amnesia import AmnesiacCallback, AmnesiaWarning, CheckFailed, Unlearner

USERS, ITEMS, RATINGS = 1000, 400, 60


class Recommender(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)

    def training_step(self, batch, batch_idx):
        return binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

    @torch.no_grad()
    def scores(self, users):
        return self.users.weight[users] @ self.items.weight.T


def ratings(taste, users, each):
    who = users.repeat_interleave(each)
    what = torch.randint(ITEMS, who.shape)
    return Rows(torch.stack([who, what], 1), torch.bernoulli(taste[who, what].sigmoid()))


def train(data, epochs, seed, *callbacks):
    torch.manual_seed(seed)
    model = Recommender()
    L.Trainer(max_epochs=epochs, callbacks=list(callbacks), devices=1, **QUIET).fit(model, batches(data, 256, True))
    return model


def correlations(model, taste, users):
    return torch.stack([torch.corrcoef(torch.stack([model.scores(user), taste[user]]))[0, 1] for user in users])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", choices=["steps", "snapshots"], default="snapshots")
    parser.add_argument("--users", type=int, default=50, choices=range(1, 201), metavar="N", help="how many ask")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    quieten()
    warnings.simplefilter("ignore", AmnesiaWarning)  # they are counted below
    torch.manual_seed(0)
    taste = 2 * torch.randn(USERS, 4) @ torch.randn(4, ITEMS)
    leaving, staying = torch.arange(args.users), torch.arange(args.users, USERS)
    data, validation, test = (
        ratings(taste, torch.arange(USERS), RATINGS),
        ratings(taste, staying, 3),
        ratings(taste, staying, 20),
    )

    def accuracy(model):
        return float(((model(test.tensors[0]) > 0) == test.tensors[1]).float().mean())

    def show(name, model):
        top = model.scores(0).topk(5).indices
        liked, known = float(taste[0, top].sigmoid().mean()), float(correlations(model, taste, [0]))
        print(f"{name:11}{' '.join(f'{item:3}' for item in top.tolist()):22}{liked:12.0%}{known:13.2f}")

    def summarise(name, model):
        known = correlations(model, taste, leaving)
        print(f"{name:11}{float(known.mean()):16.2f}{float(known.std(correction=0)):8.2f}{accuracy(model):18.1%}")

    with tempfile.TemporaryDirectory() as store:
        names = [f"user-{user}" for user in data.tensors[0][:, 0].tolist()]
        model = train(data, args.epochs, 1, AmnesiacCallback(store, groups=names, keep=args.keep))
        trained = Recommender()
        trained.load_state_dict(model.state_dict())
        retrained = train(Subset(data, range(args.users * RATINGS, len(data))), args.epochs, 1)
        print(f"\n{'user-0':11}{'Top five items':22}{'Would like':>12}{'Correlation':>13}")
        show("trained", model)
        options, receipts = {"data": batches(data, 256, True), "validation": batches(validation, 256)}, []
        for user in leaving.tolist():
            request = partial(Unlearner(store).unlearn, model, groups=f"user-{user}", progress=False, **options)
            try:
                receipts.append(request())
            except CheckFailed:  # many small losses add up, and an exact request makes up for them all
                receipts.append(request(method="rewind"))
            if not user:
                show("unlearned", model)
                show("retrained", retrained)
    print(f"\n{f'{args.users} users':11}{'Mean correlation':>16}{'Spread':>8}{'Others, accuracy':>18}")
    for name, each in (("trained", trained), ("unlearned", model), ("retrained", retrained)):
        summarise(name, each)
    measured = sum(receipt.checks["forgetting"].passed is True for receipt in receipts)
    reset, exact = (sum(getattr(receipt, name) for receipt in receipts) for name in ("reset_rows", "exact"))
    print(f"{reset} rows were reset; {measured} requests passed `forgetting`, and {exact} had to rewind.")


if __name__ == "__main__":
    main()
