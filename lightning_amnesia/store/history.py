"""Which steps led to given weights, and which samples each one held.

Every recorded step has a serial number. Resuming from an older checkpoint makes the history a tree; a lineage is
one path through it, and its steps count from 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk, hdf5, migrate
from lightning_amnesia.store.format import (
    AVERAGING,
    BATCH,
    GENERATORS,
    RATE,
    SAMPLE,
    SCALING,
    SETTINGS,
    STEP,
    TERM,
    UPDATE,
    VARIANT,
    WITNESS,
)
from lightning_amnesia.store.manifest import File, Manifest

# The datasets of an index file, in the order of Chunk's fields.
_TABLES: dict[str, np.dtype] = {"steps": STEP, "samples": SAMPLE, "rows": UPDATE, "terms": TERM, "scalings": SCALING}
_TABLES |= {"averaging": AVERAGING, "rates": RATE, "batches": BATCH, "batch_samples": SAMPLE, "settings": SETTINGS}
_TABLES |= {"witnesses": WITNESS, "generators": GENERATORS, "variants": SAMPLE}


def lineage_of(manifest: Manifest, last: int) -> np.ndarray:
    """The serials of the steps that led to serial `last`, ascending."""
    runs = []
    for start, parent in [*reversed(manifest.branches), [0, -1]]:
        if start <= last:
            runs.append(np.arange(start, last + 1))
            last = parent
    return np.concatenate([np.arange(0), *reversed(runs)])


@dataclass(frozen=True)
class Chunk:
    """One index file: consecutive steps from serial `first`."""

    first: int
    steps: np.ndarray
    samples: np.ndarray
    updates: np.ndarray
    terms: np.ndarray
    scalings: np.ndarray
    averaging: np.ndarray
    rates: np.ndarray
    batches: np.ndarray
    batch_samples: np.ndarray
    settings: np.ndarray
    witnesses: np.ndarray
    generators: np.ndarray
    variants: np.ndarray

    def samples_of_batches(self) -> np.ndarray:
        """Usually they are those of the steps, and are then not stored twice."""
        return self.batch_samples if len(self.batch_samples) or not len(self.batches) else self.samples

    def items_of_batches(self) -> np.ndarray:
        samples = self.samples_of_batches().astype(np.int64)
        return samples + (self.variants.astype(np.int64) << VARIANT) if len(self.variants) else samples

    def uses(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(serials, samples) of all that the model saw, in batches that took no step too."""
        yield np.repeat(self.first + np.arange(len(self.steps)), self.steps["samples"]), self.samples
        if len(self.batch_samples):
            yield np.repeat(self.batches["serial"], self.batches["samples"]), self.batch_samples

    def tables(self, serials: np.ndarray | None) -> dict[str, np.ndarray]:
        """By dataset, to be written again. With `serials`, other steps keep only their samples and updates."""

        def chosen(table: np.ndarray) -> np.ndarray:
            return np.ones(len(table), bool) if serials is None else np.isin(table["serial"], serials)

        tables = {"steps": self.steps, "samples": self.samples, "rows": self.updates}
        for name in ("terms", "scalings", "averaging", "batches", "settings", "witnesses", "generators"):
            tables[name] = getattr(self, name)[chosen(getattr(self, name))]
        own = np.repeat(chosen(self.batches), self.batches["samples"])
        return tables | {
            "rates": self.rates[chosen(self.terms)],
            "batch_samples": self.samples_of_batches()[own],
            "variants": (self.items_of_batches()[own] >> VARIANT).astype(SAMPLE),
        }

    def serials_at(self, places: np.ndarray) -> np.ndarray:
        """The step that each of these places in `samples` belongs to."""
        return self.first + np.searchsorted(np.cumsum(self.steps["samples"], dtype=np.int64), places, "right")

    def samples_of(self, serial: int) -> np.ndarray:
        counts = self.steps["samples"]
        start = int(counts[: serial - self.first].sum())
        return self.samples[start : start + int(counts[serial - self.first])]


class Index:
    """The index files of a store, read one at a time so that memory does not grow with the run."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.firsts = np.cumsum([0, *(file.datasets["steps"][1] for file in manifest.indexes)])
        self._last: tuple[File, Chunk] | None = None

    def chunk(self, number: int) -> Chunk:
        file = self.manifest.indexes[number]
        if self._last is None or self._last[0] is not file:
            data = file.read(self.folder)
            try:
                tables = {name: hdf5.unpack(data, file.datasets[name], dtype) for name, dtype in _TABLES.items()}
            except (ValueError, KeyError, OverflowError) as error:
                raise disk.damaged(self.folder / file.name, "it is smaller than its declared tables") from error
            chunk = Chunk(int(self.firsts[number]), *migrate.index(tables).values())
            if (chunk.scalings["slot"] >= len(self.manifest.slots)).any():
                raise disk.damaged(self.folder / file.name, "it scales a parameter that the store does not have")
            if (chunk.terms["first"].astype(np.int64) + chunk.terms["count"] > len(self.manifest.slots)).any():
                raise disk.damaged(self.folder / file.name, "it moves a parameter that the store does not have")
            self._last = file, chunk
        return self._last[1]

    def chunk_of(self, serial: int) -> Chunk:
        return self.chunk(int(np.searchsorted(self.firsts, serial, "right")) - 1)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.chunk, range(len(self.manifest.indexes)))

    def visits(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(serials, sample numbers) of every visit to these samples, on any branch, in order."""
        serials, samples = [np.arange(0)], [np.arange(0)]
        wanted = numbers.astype(SAMPLE)
        for chunk in self:
            hits = chunk.samples == wanted[0] if len(wanted) == 1 else np.isin(chunk.samples, wanted)
            places = hits.nonzero()[0]
            if len(places):
                serials.append(chunk.serials_at(places))
                samples.append(chunk.samples[places])
        return np.concatenate(serials), np.concatenate(samples)

    def open_visits(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `visits`, but a readmitted sample's only since then: a request has served the earlier ones."""
        serials, samples = self.visits(numbers)
        if not (since := {sample: steps for sample, steps, _ in self.manifest.readmitted}):
            return serials, samples
        kept = serials >= np.array([since.get(sample, 0) for sample in samples.tolist()], np.int64)
        return serials[kept], samples[kept]

    def seen(self, lineage: np.ndarray, size: int) -> np.ndarray:
        """By sample number, whether the weights at the end of `lineage` have seen the sample."""
        seen = np.zeros(size, dtype=bool)
        for serials, samples in (pair for chunk in self for pair in chunk.uses()):
            seen[samples[np.isin(serials, lineage)]] = True
        return seen

    def first_use(self, lineage: np.ndarray, numbers: np.ndarray) -> int | None:
        """The first serial on `lineage` after which the weights have seen any of these samples."""
        for chunk in self:
            found = [serials[np.isin(samples, numbers)] for serials, samples in chunk.uses()]
            if len(serials := np.intersect1d(np.concatenate(found), lineage)):
                return int(serials[0])
        return None

    def unvisited(self, size: int) -> np.ndarray:
        """The sample numbers below `size` that no step has held."""
        unseen = np.ones(size, dtype=bool)
        for chunk in self:
            unseen[chunk.samples] = False
        return np.flatnonzero(unseen)

    def steps(self) -> np.ndarray:
        return np.concatenate([np.empty(0, STEP), *(chunk.steps.copy() for chunk in self)])

    def updates(self, serials: np.ndarray) -> np.ndarray:
        """Where the updates of these steps are stored, erased ones included."""
        found = (chunk.updates[np.isin(chunk.updates["serial"], serials)] for chunk in self)
        return np.concatenate([np.empty(0, UPDATE), *found])

    def events(self, table: str, lineage: np.ndarray) -> np.ndarray:
        """The entries of a table such as `scalings` or `witnesses` that belong to steps of `lineage`."""
        numbers = (n for n, file in enumerate(self.manifest.indexes) if file.datasets[table][1])
        tables = (getattr(self.chunk(number), table).copy() for number in numbers)
        found = np.concatenate([np.empty(0, _TABLES[table]), *tables])
        return found[np.isin(found["serial"], lineage)]

    def mean_rates(self, serials: np.ndarray) -> np.ndarray:
        """By slot, the mean rate of those of these steps that updated it, or 0."""
        sums, counts = np.zeros((2, len(self.manifest.slots) + 1))
        for chunk in self:
            chosen = np.isin(chunk.terms["serial"], serials)
            terms, rates = chunk.terms[chosen], chunk.rates["rate"][chosen]
            for ends, sign in ((terms["first"], 1), (terms["first"] + terms["count"], -1)):
                np.add.at(sums, ends, sign * rates)
                np.add.at(counts, ends, sign)
        counts = counts.cumsum()
        return np.where(counts > 0, sums.cumsum() / counts.clip(min=1), 0)[:-1]

    def has_plain_diffs(self, serials: np.ndarray) -> bool:
        """Whether any of these steps is stored as its diff because we could not read its optimiser, or were told to."""
        for chunk in self:
            terms = chunk.terms
            plain = (
                (terms["lead"] == 1) & (terms["intake"] == 0) & ~np.signbit(terms["intake"])
            )  # SGD at rate 0 has -0.0
            if np.isin(terms["serial"][plain], serials).any():
                return True
        return False
