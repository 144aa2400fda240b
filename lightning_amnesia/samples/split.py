"""Held-out data that holds samples which a request must not be judged by: trained ones, and forgotten ones."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress

import numpy as np
from torch.utils.data import DataLoader, Subset

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.pipeline import Pipeline
from lightning_amnesia.samples.sample_map import SampleMap
from lightning_amnesia.samples.state import objects_in


def subsets_in(owners: Iterable[object]) -> Iterator[Subset]:
    """Those that some loaders, modules or DataModules hold."""
    parts = [part for owner in owners for part in (owner, *getattr(owner, "__dict__", {}).values())]
    parts += [each for part in parts if type(part) in (list, tuple) and len(part) < 16 for each in part]  # type: ignore[attr-defined, arg-type]
    found = objects_in([part.dataset if isinstance(part, DataLoader) else part for part in parts][:256])
    return (each for each in found if type(each) is Subset)


def put_back_split(samples: SampleMap, held_out: Iterable[Subset], seen: np.ndarray, undo: ExitStack) -> int:
    """If a split was drawn anew, exchange rows between its parts until training has its own again. Returns how many."""
    own = [each for each in objects_in(samples.pipelines[0].top) if type(each) is Subset]
    held_out, was_seen, count = (
        [each for each in held_out if not any(each is part for part in own)],
        np.append(seen, False),
        0,
    )

    def trained(subset: Subset) -> np.ndarray:
        with suppress(AmnesiaError):
            return was_seen[samples.of_other(Pipeline(subset)).clip(max=len(seen))]
        return np.zeros(len(subset), bool)

    for train in own if len(samples.pipelines) == 1 else ():
        for other in (each for each in held_out if each.dataset is train.dataset):
            indices = [np.array(list(map(int, each.indices)), np.int64) for each in (train, other)]
            new, lost = (
                np.flatnonzero(~trained(train)),
                np.flatnonzero(trained(other) & ~np.isin(indices[1], indices[0])),
            )
            new, lost = new[: len(lost)], lost[: len(new)]
            indices[0][new], indices[1][lost] = indices[1][lost], indices[0][new]
            for subset, rows in zip((train, other), indices, strict=True) if len(new) else ():
                undo.callback(setattr, subset, "indices", subset.indices)
                subset.indices = rows.tolist()
            count += len(new)
    return count
