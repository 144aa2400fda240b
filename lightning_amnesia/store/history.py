"""Reads the index: which steps led to given weights, and which samples each step held.

Every recorded step has a serial number. Resuming from an older checkpoint makes the history a tree; a lineage is
one path through it, and its steps count from 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_amnesia.store import disk, hdf5, migrate
from lightning_amnesia.store.disk import File
from lightning_amnesia.store.format import INDEX_TABLES, SAMPLE, STEP, UPDATE, VARIANT_SHIFT
from lightning_amnesia.store.manifest import Manifest


def lineage_of(manifest: Manifest, last: int) -> np.ndarray:
    """Return the serials of the steps that led to serial `last`, ascending."""
    runs = []
    for start, parent in [*reversed(manifest.branches), [0, -1]]:
        if start <= last:
            runs.append(np.arange(start, last + 1))
            last = parent
    return np.concatenate([np.arange(0), *reversed(runs)])


@dataclass(frozen=True)
class Chunk:
    """The tables of one index file, which has consecutive steps from serial `first`. format.py has their fields."""

    first: int
    steps: np.ndarray
    samples: np.ndarray
    updates: np.ndarray  # on disk, "rows"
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
        """Return the sample numbers of all batches, end to end."""
        if len(self.batches) and not len(self.batch_samples):  # they equal the steps' samples, and are stored once
            return self.samples
        return self.batch_samples

    def items_of_batches(self) -> np.ndarray:
        """Return `samples_of_batches`, each with its variant in the bits above VARIANT_SHIFT."""
        samples = self.samples_of_batches().astype(np.int64)
        return samples + (self.variants.astype(np.int64) << VARIANT_SHIFT) if len(self.variants) else samples

    def uses(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (serials, samples) of all that the model saw, including batches after which it took no step."""
        yield np.repeat(self.first + np.arange(len(self.steps)), self.steps["samples"]), self.samples
        if len(self.batch_samples):
            yield np.repeat(self.batches["serial"], self.batches["samples"]), self.batch_samples

    def tables(self, serials: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the tables by their names on disk. Steps outside `serials` keep only their samples and updates."""

        def is_kept(table: np.ndarray) -> np.ndarray:
            return np.ones(len(table), bool) if serials is None else np.isin(table["serial"], serials)

        tables = {"steps": self.steps, "samples": self.samples, "rows": self.updates}
        for name in ("terms", "scalings", "averaging", "batches", "settings", "witnesses", "generators"):
            table = getattr(self, name)
            tables[name] = table[is_kept(table)]
        tables["rates"] = self.rates[is_kept(self.terms)]
        in_kept_batch = np.repeat(is_kept(self.batches), self.batches["samples"])
        tables["batch_samples"] = self.samples_of_batches()[in_kept_batch]
        tables["variants"] = (self.items_of_batches()[in_kept_batch] >> VARIANT_SHIFT).astype(SAMPLE)
        return tables

    def serials_at(self, places: np.ndarray) -> np.ndarray:
        """Return the step that each of these indices into `samples` belongs to."""
        return self.first + np.searchsorted(np.cumsum(self.steps["samples"], dtype=np.int64), places, "right")

    def samples_of(self, serial: int) -> np.ndarray:
        counts = self.steps["samples"]
        start = int(counts[: serial - self.first].sum())
        return self.samples[start : start + int(counts[serial - self.first])]


class Index:
    """The index files of a store, read one at a time so that memory does not grow with the run."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        # Each file's first serial, and then the number of steps.
        self.firsts = np.cumsum([0, *(file.datasets["steps"][1] for file in manifest.indexes)])
        self._cached: tuple[File, Chunk] | None = None

    def chunk(self, number: int) -> Chunk:
        file = self.manifest.indexes[number]
        if self._cached is None or self._cached[0] is not file:
            self._cached = file, self._read(file, int(self.firsts[number]))
        return self._cached[1]

    def _read(self, file: File, first: int) -> Chunk:
        path = self.folder / file.name
        data = file.read(self.folder)
        try:
            tables = {name: hdf5.unpack(data, file.datasets[name], dtype) for name, dtype in INDEX_TABLES.items()}
        except (ValueError, KeyError, OverflowError) as error:
            raise disk.damaged(path, "it is smaller than its declared tables") from error
        tables = migrate.index(tables)
        tables["updates"] = tables.pop("rows")
        chunk = Chunk(first, **tables)
        slots = len(self.manifest.slots)
        if (chunk.scalings["slot"] >= slots).any():
            raise disk.damaged(path, "it scales a parameter that the store does not have")
        if (chunk.terms["first"].astype(np.int64) + chunk.terms["count"] > slots).any():
            raise disk.damaged(path, "it moves a parameter that the store does not have")
        return chunk

    def chunk_of(self, serial: int) -> Chunk:
        return self.chunk(int(np.searchsorted(self.firsts, serial, "right")) - 1)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.chunk, range(len(self.manifest.indexes)))

    def visits(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (serials, sample numbers) of each time that a step on any branch held one of these, in order."""
        serials = [np.arange(0)]
        samples = [np.arange(0)]
        wanted = numbers.astype(SAMPLE)
        for chunk in self:
            hits = chunk.samples == wanted[0] if len(wanted) == 1 else np.isin(chunk.samples, wanted)
            places = hits.nonzero()[0]
            if len(places):
                serials.append(chunk.serials_at(places))
                samples.append(chunk.samples[places])
        return np.concatenate(serials), np.concatenate(samples)

    def unserved_visits(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `visits` without those from before a sample's readmission, which a request has served."""
        serials, samples = self.visits(numbers)
        readmitted_at = {sample: steps for sample, steps, _ in self.manifest.readmitted}
        if not readmitted_at:
            return serials, samples
        kept = serials >= np.array([readmitted_at.get(sample, 0) for sample in samples.tolist()], np.int64)
        return serials[kept], samples[kept]

    def seen(self, lineage: np.ndarray, size: int) -> np.ndarray:
        """Return a mask over the first `size` sample numbers: those that the steps of `lineage` trained on."""
        seen = np.zeros(size, dtype=bool)
        for chunk in self:
            for serials, samples in chunk.uses():
                seen[samples[np.isin(serials, lineage)]] = True
        return seen

    def first_use(self, lineage: np.ndarray, numbers: np.ndarray) -> int | None:
        """Return the first serial on `lineage` after which the weights have seen any of these samples."""
        for chunk in self:
            found = [serials[np.isin(samples, numbers)] for serials, samples in chunk.uses()]
            if len(serials := np.intersect1d(np.concatenate(found), lineage)):
                return int(serials[0])
        return None

    def unvisited(self, size: int) -> np.ndarray:
        """Return the sample numbers below `size` that no step has held."""
        unseen = np.ones(size, dtype=bool)
        for chunk in self:
            unseen[chunk.samples] = False
        return np.flatnonzero(unseen)

    def steps(self) -> np.ndarray:
        """Return the STEP entry of every serial."""
        return np.concatenate([np.empty(0, STEP), *(chunk.steps.copy() for chunk in self)])

    def updates(self, serials: np.ndarray) -> np.ndarray:
        """Return the UPDATE entries of these steps, including erased ones."""
        found = (chunk.updates[np.isin(chunk.updates["serial"], serials)] for chunk in self)
        return np.concatenate([np.empty(0, UPDATE), *found])

    def events(self, table: str, lineage: np.ndarray) -> np.ndarray:
        """Return the entries of a table such as `averaging` or `witnesses` that belong to steps of `lineage`."""
        parts = [np.empty(0, INDEX_TABLES[table])]
        for number, file in enumerate(self.manifest.indexes):
            _, length = file.datasets[table]
            if length:
                parts.append(getattr(self.chunk(number), table).copy())  # a view would keep the whole file in memory
        found = np.concatenate(parts)
        return found[np.isin(found["serial"], lineage)]

    def mean_rates(self, serials: np.ndarray) -> np.ndarray:
        """Return each slot's mean learning rate over those of these steps that updated it, or 0 if none did."""
        # A term covers a range of slots. It is added at the range's start and taken off at its end, for `cumsum`.
        sums, counts = np.zeros((2, len(self.manifest.slots) + 1))
        for chunk in self:
            chosen = np.isin(chunk.terms["serial"], serials)
            terms = chunk.terms[chosen]
            rates = chunk.rates["rate"][chosen]
            for slots, sign in ((terms["first"], 1), (terms["first"] + terms["count"], -1)):
                np.add.at(sums, slots, sign * rates)
                np.add.at(counts, slots, sign)
        counts = counts.cumsum()
        return np.where(counts > 0, sums.cumsum() / counts.clip(min=1), 0)[:-1]

    def has_plain_diffs(self, serials: np.ndarray) -> bool:
        """Return whether any of these steps is stored as the plain change of the weights, without following momentum.

        That is so with `attribution="step"`, and for an optimiser whose rule we do not know.
        """
        for chunk in self:
            terms = chunk.terms
            no_intake = (terms["intake"] == 0) & ~np.signbit(terms["intake"])  # SGD at rate 0 has -0.0
            is_plain = (terms["lead"] == 1) & no_intake
            if np.isin(terms["serial"][is_plain], serials).any():
                return True
        return False
