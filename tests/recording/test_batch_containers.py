"""Walking batches of every kind of container."""

from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from lightning_amnesia.audits.observation import keys_of
from lightning_amnesia.samples.batches import copy_tensors, leaves, select_samples

Pair = namedtuple("Pair", "x y")
X, Y = torch.arange(6.0).view(3, 2), torch.tensor([5, 6, 7])


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Derived:
    x: torch.Tensor

    def __post_init__(self):
        self.y = Y.clone()


CONTAINERS = {
    "tuple": (X, Y),
    "list": [X, Y],
    "deque": deque([X, Y]),
    "named tuple": Pair(X, Y),
    "dict": {"y": Y, "x": X},
    "defaultdict": defaultdict(list, x=X, y=Y),
    "UserDict": UserDict(x=X, y=Y),
    "read-only mapping": MappingProxyType({"x": X, "y": Y}),
    "frozen dataclass": Frozen(X, Y),
    "dataclass with slots": Slotted(X, Y),
    "dataclass with an attribute of its own": Derived(X),
    "nested": (UserDict(x=X), [Y]),
}


def values(batch):
    return [leaf.tolist() for leaf in leaves(batch)]


@pytest.mark.parametrize("batch", CONTAINERS.values(), ids=CONTAINERS)
def test_a_batch_is_copied_and_cut_without_changing(batch):
    copy, cut = copy_tensors(batch), select_samples(batch, [2, 0], 3)
    assert type(copy) is type(cut) is type(batch)
    assert values(copy) == values((X, Y))
    assert values(cut) == [[[4, 5], [0, 1]], [7, 5]]
    assert torch.equal(keys_of(batch, 3), keys_of((X, Y), 3))
    for leaf in leaves(copy):
        leaf.zero_()
    assert values(batch) == [[[0, 1], [2, 3], [4, 5]], [5, 6, 7]]


def test_a_batch_is_cut_only_if_every_field_has_an_entry_per_sample():
    assert select_samples({"text": ["a", "b", "c"]}, [1], 3) == {"text": ["b"]}
    for other in (torch.zeros(2), SimpleNamespace(y=Y), "abc", None):
        assert select_samples((X, other), [1], 3) is None
