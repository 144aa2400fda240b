"""Finding the store's samples for the ids and group labels that a request names."""

import numpy as np

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import people
from lightning_amnesia.store.ids import Id, listed, refuse_a_mask
from lightning_amnesia.store.keys import Keys
from lightning_amnesia.store.names import alike, composed
from lightning_amnesia.store.reader import DeltaStore

LIKE_NAMES = "like-names"


def stored_forms(keys: Keys, names: list[Id]) -> list[Id]:
    """Return the names without repeats, each replaced by the Unicode forms of it that `keys` has, if there are any."""
    wanted = {composed(name) for name in names}
    not_ascii = [name for name in names if not str(name).isascii()]
    stored = [key for key in alike(keys, not_ascii) if composed(key) in wanted]
    replaced = {composed(key) for key in stored}
    unchanged = [name for name in names if composed(name) not in replaced]
    return list(dict.fromkeys(unchanged + stored))


def resolve(store: DeltaStore, ids: list[Id], groups: list[Id]) -> tuple[np.ndarray, list[Id]]:
    """Return the sorted numbers of the samples that a request names, and its groups. Raises for an unknown name."""
    registry = store.registry
    if len(ids) == registry.size:
        refuse_a_mask(ids, "samples")
    if not ids and not groups:
        raise RequestError("The request is empty. Name at least one sample or group.")
    groups = stored_forms(registry.groups.labels, groups)
    by_group = np.array([number for label in groups for number in registry.members(label)], dtype=np.int64)
    by_id = registry.numbers(stored_forms(registry.keys, ids))
    return np.union1d(by_id, by_group), groups


def like_names(store: DeltaStore, ids: list[Id], groups: list[Id]) -> tuple[list[Id], list[Id]]:
    """Return the stored ids and labels that differ from a request's only in case or outer spaces.

    Those that are already forgotten, or on record as another person's, are left out.
    """
    registry = store.registry
    content = store.manifest
    distinct = [entry for entry in content.entries if entry.kind == "distinct"]
    other_people = [name for entry in distinct for name in (*entry.samples, *entry.groups)]

    def unsettled(keys: Keys, names: list[Id], forgotten: list[Id]) -> list[Id]:
        settled = set(map(composed, [*names, *other_people, *forgotten]))
        return [key for key in alike(keys, names) if composed(key) not in settled]

    samples = unsettled(registry.keys, ids, registry.ids(content.forgotten())) if registry.keyed else []
    return samples, unsettled(registry.groups.labels, groups, people.forgotten_groups(content))


def like_names_text(names: list[Id]) -> str:
    return (
        f"The store also has {listed(names)}, which differs from a name of this request only in case or spaces. If it "
        f"is the same person, name it too. If it is somebody else, name {LIKE_NAMES!r} in `accept`."
    )
