"""Who must stay out of training, and what the ledger holds about them."""

from collections.abc import Iterable

import numpy as np

from lightning_amnesia.store.history import Index
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.keys import Keys
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.names import alike, composed
from lightning_amnesia.store.registry import SampleRegistry

_BARRING = "absent", "barred"  # the kinds of entry whose names stay out


def _standing(events: Iterable[tuple[int, bool, Iterable[Id]]]) -> dict[Id, bool]:
    """By name, whether its last event bars it. An event has the number of requests before it."""
    ordered, last = sorted(events, key=lambda event: event[0]), dict[Id, tuple[Id, bool]]()
    last |= ((composed(name), (name, bars)) for _, bars, names in ordered for name in names)
    return dict(last.values())


def _groups(manifest: Manifest) -> dict[Id, bool]:
    events = [(request.number, True, request.groups) for request in manifest.requests]
    return _standing(events + [(entry.request, entry.kind in _BARRING, entry.groups) for entry in manifest.entries])


def _samples(manifest: Manifest, registry: SampleRegistry) -> dict[Id, bool]:
    events = [(request.number, True, registry.ids(request.samples)) for request in manifest.requests]
    return _standing(events + [(entry.request, entry.kind in _BARRING, entry.samples) for entry in manifest.entries])


def forgotten_groups(manifest: Manifest) -> list[Id]:
    """Those that a request named, or that were recorded as absent, and that have not been readmitted since."""
    return [label for label, bars in _groups(manifest).items() if bars]


def absent_samples(manifest: Manifest) -> list[Id]:
    events = ((entry.request, entry.kind in _BARRING, entry.samples) for entry in manifest.entries)
    return [key for key, bars in _standing(events).items() if bars]


def _with_like_names(keys: Keys, standing: dict[Id, bool]) -> list[Id]:
    """A name that only looks like a barred one stays out too, until somebody says that it is another person's."""
    admitted = {composed(name) for name, bars in standing.items() if not bars}
    return [
        key for key in alike(keys, (name for name, bars in standing.items() if bars)) if composed(key) not in admitted
    ]


def barred_labels(manifest: Manifest, registry: SampleRegistry) -> list[Id]:
    return _with_like_names(registry.groups.labels, _groups(manifest))


def barred_by_id(manifest: Manifest, registry: SampleRegistry) -> set[int]:
    """Return the samples of every request, and those that were recorded as absent, until they are readmitted."""
    standing = _samples(manifest, registry)
    own = _with_like_names(registry.keys, standing) if registry.keyed else [key for key in standing if standing[key]]
    numbers = registry.find(own)
    return set(numbers[numbers >= 0].tolist())


def barred_samples(manifest: Manifest, registry: SampleRegistry) -> set[int]:
    """Return those, and any that have come under a forgotten group's label since."""
    members = (registry.groups[label] for label in barred_labels(manifest, registry))
    return barred_by_id(manifest, registry).union(*members)


def unlabelled(index: Index, registry: SampleRegistry) -> int:
    """How many samples were trained on without a group, and so could be anybody's."""
    seen = index.seen(np.arange(index.manifest.steps), registry.size)
    return int((seen & (registry.groups.of_samples(registry.size) < 0)).sum())
