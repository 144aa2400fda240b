"""Seeded sequences of requests, readmissions, late joins, kills and failed writes, against a dict."""

import os
import random
import shutil
from pathlib import Path

import pytest
from torch.utils.data import Subset

from lightning_amnesia import AmnesiacCallback, DeltaStore, RequestError, StoreError, Unlearner, retained, track
from lightning_amnesia.cli import main
from lightning_amnesia.store import disk
from tests.kit import Net, dataset, fit, loader
from tests.store.failures import KillingOS, failing

pytestmark = pytest.mark.filterwarnings("ignore::lightning_amnesia.AmnesiaWarning")
PEOPLE = [f"p{number}" for number in range(4)]


def rows(size):
    return track(dataset(size), ids=[f"r{row}" for row in range(size)], groups=[f"p{row % 8}" for row in range(size)])


OLD, ROWS = rows(16), rows(24)  # the stores train on the first, and each person has one more row that arrives later


class World:
    def __init__(self, seed):
        self.chance, self.models = random.Random(seed), {}
        self.barred, self.forgotten = dict.fromkeys(PEOPLE, False), set()  # what the list must say
        self.members, self.alone = [], {}  # the stores; for one without the list, its own `barred` and `forgotten`
        self.served = {}  # by store
        for name in "abc":
            self.train(name, OLD, deletions="list" if name != "c" else None)
            self.served[name] = set()
        self.members, self.alone = ["a", "b"], {"c": (dict.fromkeys(PEOPLE, False), set())}

    def train(self, name, rows, **options):
        model = self.models.setdefault(name, Net(width=2))
        fit(model, loader(rows), AmnesiacCallback(name, attribution="step", **options), max_epochs=1)

    def expect(self, name, person, barred):
        people, forgotten = self.alone.get(name, (self.barred, self.forgotten))
        people[person] = barred
        if barred:
            forgotten.add(person)

    def ask(self, name, person):
        Unlearner(name).unlearn(self.models[name], groups=person, repair=0, accept=("retained", "low-coverage"))

    def request(self, name, person):
        self.ask(name, person)
        self.expect(name, person, True)
        self.served[name].add(person)

    def readmit(self, name, person):
        try:
            Unlearner(name).readmit(person)
        except RequestError:
            assert not self.alone.get(name, [self.barred])[0][person]
        self.expect(name, person, False)

    def join(self, name, person):
        if name in self.alone:
            self.train(name, Subset(OLD, [4, 5]), deletions="list")
            people, forgotten = self.alone.pop(name)
            self.barred |= {each: True for each in people if people[each]}
            self.forgotten |= forgotten
            self.members.append(name)

    def failed_readmission(self, name, person):
        if name in self.members and self.barred[person]:
            with failing(self.chance.randrange(1, 16), lasting=self.chance.random() < 0.5):
                try:
                    Unlearner(name).readmit(person)
                except StoreError:
                    return
            self.barred[person] = False

    def killed_readmission(self, name, person):
        if name in self.members and self.barred[person]:
            parts = set(Path("list").glob("event-*"))
            self.killed(lambda: Unlearner(name).readmit(person), 16)
            if set(Path("list").glob("event-*")) != parts:  # the rename of its part is the commit
                assert DeltaStore(name).manifest.entries[-1].kind == "readmitted"
                self.barred[person] = False

    def killed_request(self, name, person):
        if name in self.members:
            self.killed(lambda: self.ask(name, person), 40)
            if DeltaStore(name).manifest.current:
                self.models[name] = Net.load_from_checkpoint(f"{name}/{DeltaStore(name).manifest.current.name}")
            if person in DeltaStore(name).forgotten_groups and person not in self.served[name]:
                assert int(person[1]) + 16 not in retained(ROWS, "list").indices
            self.request(name, person)

    def killed(self, action, most):
        at = self.chance.randrange(1, most)
        if not os.fork():
            try:
                disk.os = KillingOS(at)
                action()
            finally:
                os._exit(0)
        os.wait()

    def check(self):
        out = {row for row in range(24) if self.barred.get(f"p{row % 8}")}
        out |= {row for row in range(16) if f"p{row % 8}" in self.forgotten}
        for source in ("list", *self.members):
            assert set(range(24)) - set(retained(ROWS, source).indices) == out, source
        return out


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
@pytest.mark.parametrize("seed", range(5))
def test_a_person_is_barred_from_their_request_until_a_later_readmission(seed, capsys):
    world = World(seed)
    actions = [world.request] * 4 + [world.readmit] * 3 + [world.failed_readmission] * 2
    actions += [world.killed_readmission, world.killed_request, world.join]
    for _ in range(30):
        world.chance.choice(actions)(world.chance.choice("abc"), world.chance.choice(PEOPLE))
        out = world.check()
    world.train("next", ROWS, deletions="list", skip_forgotten=True)
    assert {row for row in range(24) if not DeltaStore("next").steps_of(f"r{row}")} == out

    capsys.readouterr()
    assert main(["owed", "list"]) == 0
    for name, line in zip(sorted(world.members), capsys.readouterr().out.splitlines(), strict=False):
        assert ("owes nothing" in line) == (world.forgotten <= world.served[name])

    for part in Path("list").glob("[es]*.json"):  # each is named by the marker, or by a later one
        shutil.move(part, "part")
        with pytest.raises(StoreError, match="it is missing"):
            retained(ROWS, "list")
        shutil.move("part", part)
