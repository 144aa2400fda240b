"""From the names in a request to the store's samples."""

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import people
from lightning_amnesia.store.ids import Id, listed, refuse_a_mask
from lightning_amnesia.store.keys import Keys
from lightning_amnesia.store.names import alike, composed
from lightning_amnesia.store.reader import DeltaStore

LIKE_NAMES = "like-names"


def forms(keys: Keys, names: list[Id]) -> list[Id]:
    """The names, and every other Unicode form of them that the store has."""
    wanted = {composed(name) for name in names}
    found = [key for key in alike(keys, [name for name in names if not str(name).isascii()]) if composed(key) in wanted]
    known = {composed(key) for key in found}
    return list(dict.fromkeys([*(name for name in names if composed(name) not in known), *found]))


def resolve(store: DeltaStore, ids: list[Id], groups: list[Id]) -> tuple[np.ndarray, list[Id]]:
    """The sorted sample numbers that a request names, and its distinct groups."""
    registry = store.registry
    if len(ids) == registry.size:
        refuse_a_mask(ids, "samples")
    if not ids and not groups:
        raise RequestError("The request is empty. Name at least one sample or group.")
    groups = forms(registry.groups.labels, groups)
    members = [number for label in groups for number in registry.members(label)]
    return np.union1d(registry.numbers(forms(registry.keys, ids)), np.array(members, dtype=np.int64)), groups


def like_names(store: DeltaStore, ids: list[Id], groups: list[Id]) -> tuple[list[Id], list[Id]]:
    """The samples and the groups that differ from a request's only in case or outer spaces, and are not settled."""
    registry, content = store.registry, store.manifest
    settled = [
        name for entry in content.entries if entry.kind == "distinct" for name in (*entry.samples, *entry.groups)
    ]

    def others(keys: Keys, names: list[Id], served: list[Id]) -> list[Id]:
        known = set(map(composed, [*names, *settled, *served]))
        return [key for key in alike(keys, names) if composed(key) not in known]

    samples = others(registry.keys, ids, registry.ids(content.forgotten())) if registry.keyed else []
    return samples, others(registry.groups.labels, groups, people.forgotten_groups(content))


def like_names_text(names: list[Id]) -> str:
    return (
        f"The store also has {listed(names)}, which differs from a name of this request only in case or spaces. If it "
        f"is the same person, name it too. If it is somebody else, name {LIKE_NAMES!r} in `accept`."
    )
