"""Works out from a store's own ledger which samples and groups must stay out of training."""

from collections.abc import Iterable

import numpy as np

from lightning_amnesia.store.history import Index
from lightning_amnesia.store.keys import Id, Keys
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.names import alike, composed
from lightning_amnesia.store.registry import SampleRegistry

_BARRING = "absent", "barred"  # the kinds of entry whose names stay out
_Event = tuple[int, bool, Iterable[Id]]  # (requests so far, whether it bars or admits, the ids or labels)


def _is_barred(events: Iterable[_Event]) -> dict[Id, bool]:
    """Return for each name whether its last event bars it. A name's Unicode forms count as one."""
    last: dict[Id, tuple[Id, bool]] = {}
    for _, bars, names in sorted(events, key=lambda event: event[0]):
        for name in names:
            last[composed(name)] = name, bars
    return dict(last.values())


def _barred(is_barred: dict[Id, bool]) -> list[Id]:
    return [name for name, bars in is_barred.items() if bars]


def _group_events(manifest: Manifest) -> list[_Event]:
    events: list[_Event] = [(request.number, True, request.groups) for request in manifest.requests]
    return events + [(entry.request, entry.kind in _BARRING, entry.groups) for entry in manifest.entries]


def _sample_entries(manifest: Manifest) -> list[_Event]:
    return [(entry.request, entry.kind in _BARRING, entry.samples) for entry in manifest.entries]


def _barred_and_alike(keys: Keys, is_barred: dict[Id, bool]) -> list[Id]:
    """Return the `keys` that are barred or look like a barred name, unless they were admitted as another person's."""
    admitted = {composed(name) for name, bars in is_barred.items() if not bars}
    return [key for key in alike(keys, _barred(is_barred)) if composed(key) not in admitted]


def forgotten_groups(manifest: Manifest) -> list[Id]:
    """Return the labels that a request named or that were recorded as absent, and that were not readmitted since."""
    return _barred(_is_barred(_group_events(manifest)))


def absent_samples(manifest: Manifest) -> list[Id]:
    """Return the ids that were barred without a request that changed the weights, and not readmitted since."""
    return _barred(_is_barred(_sample_entries(manifest)))


def barred_labels(manifest: Manifest, registry: SampleRegistry) -> list[Id]:
    """Return the registry's labels that are among the `forgotten_groups`, or look like one of those."""
    return _barred_and_alike(registry.groups.labels, _is_barred(_group_events(manifest)))


def barred_by_id(manifest: Manifest, registry: SampleRegistry) -> set[int]:
    """Return the samples of every request, and those that were recorded as absent, until they are readmitted."""
    requests = [(request.number, True, registry.ids(request.samples)) for request in manifest.requests]
    is_barred = _is_barred([*requests, *_sample_entries(manifest)])
    ids = _barred_and_alike(registry.keys, is_barred) if registry.keyed else _barred(is_barred)
    numbers = registry.find(ids)
    return set(numbers[numbers >= 0].tolist())


def barred_samples(manifest: Manifest, registry: SampleRegistry) -> set[int]:
    """Return the samples that are barred by their id or by their group's label, even if they joined the group later."""
    members = (registry.groups[label] for label in barred_labels(manifest, registry))
    return barred_by_id(manifest, registry).union(*members)


def unlabelled(index: Index, registry: SampleRegistry) -> int:
    """Return how many samples were trained on without a group, and so could be anybody's."""
    seen = index.seen(np.arange(index.manifest.steps), registry.size)
    return int((seen & (registry.groups.of_samples(registry.size) < 0)).sum())
