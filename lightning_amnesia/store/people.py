"""Who must stay out of training, and what the ledger holds about them."""

import numpy as np

from lightning_amnesia.store.history import Index
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.registry import SampleRegistry


def forgotten_groups(manifest: Manifest) -> list[Id]:
    """Those that a request named, or that were recorded as absent, and that have not been readmitted since."""
    events = [(request.number, True, request.groups) for request in manifest.requests]
    events += [(entry.request, entry.kind != "readmitted", entry.groups) for entry in manifest.entries]
    barred = {label: bars for _, bars, labels in sorted(events, key=lambda event: event[0]) for label in labels}
    return [label for label, bars in barred.items() if bars]


def barred_samples(manifest: Manifest, registry: SampleRegistry) -> set[int]:
    """The samples of every request, and any that have come under a forgotten group's label since."""
    absent = [key for entry in manifest.entries for key in entry.samples if key in registry]
    later = (registry.groups.get(label, set()) for label in forgotten_groups(manifest))
    return manifest.forgotten().union(registry.numbers(absent).tolist(), *later)


def unlabelled(index: Index, registry: SampleRegistry) -> int:
    """How many samples were trained on without a group, and so could be anybody's."""
    seen = index.seen(np.arange(index.manifest.steps), registry.size)
    return int((seen & (registry.groups.of_samples(registry.size) < 0)).sum())
