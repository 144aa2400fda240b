"""The recorded batches, read back as fits and epochs, and split among the ranks of a replay."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from lightning_amnesia.internals import generators
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage
from lightning_amnesia.store.format import SAMPLE_MASK, Starts
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.restore_points import Generators

# What each loader gave to a batch. An item is a sample's number, and its high bits pick one of the sample's rows.
BatchItems = dict[int, np.ndarray]


@dataclass(slots=True)
class Window:
    """The batches whose gradients are accumulated for one optimiser step."""

    serial: int
    global_step: int
    epoch: int
    stage: int
    batches: list[BatchItems] = field(default_factory=list)  # every rank's first batch, then their second, and so on
    ranks: int = 1

    def numbers(self) -> np.ndarray:
        """Return the numbers of the window's samples."""
        return np.concatenate([items for batch in self.batches for items in batch.values()]) & SAMPLE_MASK


def items_from(loader: int, windows: Iterable[Window]) -> np.ndarray:
    """Return all items that one loader gave to these windows."""
    parts = [batch[loader] for window in windows for batch in window.batches if loader in batch]
    return np.concatenate([np.arange(0), *parts])


@dataclass
class RecordedBatches:
    """One recorded fit's batches and settings, for those of its steps that led to the model's weights."""

    fit: RecordedFit
    setup: FitSetup
    stages: dict[int, Stage]
    serials: np.ndarray
    windows: list[Window]
    settings: np.ndarray  # the index's table of learning rates and other optimiser settings
    witnesses: np.ndarray  # the index's table of digests of each step's batch and weights
    packed_generators: list[bytes]

    def epochs(self) -> list[list[Window]]:
        return [list(windows) for _, windows in groupby(self.windows, lambda window: window.epoch)]

    def windows_after(self, serial: int) -> list[Window]:
        return [window for window in self.windows if window.serial > serial]

    def generator_states(self, rank: int) -> dict[tuple[int, int], dict[str, Generators]]:
        """Return a rank's recorded random states, by epoch and batch index.

        The key "start" has the state at the epoch's start, and a loader's number the state as its pass began.
        """
        unpacked = map(generators.unpack, self.packed_generators)
        return {(each["epoch"], each["batch"]): each["ranks"][rank % len(each["ranks"])] for each in unpacked}


def read_batches(index: Index, fits: list[tuple[RecordedFit, np.ndarray]]) -> list[RecordedBatches]:
    """Read the batches of some fits. Each fit comes with the serials of the steps to read."""
    manifest = index.manifest
    all_serials = np.concatenate([np.arange(0), *(serials for _, serials in fits)])
    all_windows = _read_windows(index, all_serials)
    window_serials = [window.serial for window in all_windows]
    settings = index.events("settings", all_serials)
    witnesses = index.events("witnesses", all_serials)
    generator_pieces = index.events("generators", all_serials)

    found = []
    for fit, serials in fits:
        first, last = int(serials[0]), int(serials[-1])
        windows = all_windows[bisect_left(window_serials, first) : bisect_right(window_serials, last)]
        stage_numbers = [*fit.stages, *(window.stage for window in windows)]
        pieces = _rows_between(generator_pieces, first, last)
        states = np.split(pieces, np.flatnonzero(pieces["starts"]))[1:]
        found.append(
            RecordedBatches(
                fit=fit,
                setup=manifest.setups[fit.setup],
                stages={number: manifest.stages[number] for number in stage_numbers},
                serials=serials,
                windows=windows,
                settings=_rows_between(settings, first, last),
                witnesses=_rows_between(witnesses, first, last),
                packed_generators=[state["data"].tobytes() for state in states],
            )
        )
    return found


def _rows_between(table: np.ndarray, first: int, last: int) -> np.ndarray:
    return table[(table["serial"] >= first) & (table["serial"] <= last)]


def _read_windows(index: Index, serials: np.ndarray) -> list[Window]:
    windows: list[Window] = []
    for chunk in index:
        rows = chunk.batches
        items = chunk.items_of_batches()
        ends = np.cumsum(rows["samples"], dtype=np.int64)
        chosen = np.isin(rows["serial"], serials) & (rows["starts"] != Starts.NO_STEP)
        for row, end in zip(rows[chosen].tolist(), ends[chosen].tolist(), strict=True):
            serial, global_step, epoch, stage, loader, starts, count = row
            if starts >= Starts.WINDOW or not windows:
                windows.append(Window(serial, global_step, epoch, stage))
            window = windows[-1]
            if starts >= Starts.RANK:
                window.batches.append({})
                window.ranks = window.ranks + 1 if starts == Starts.RANK else 1
            window.batches[-1][loader] = items[end - count : end]
    return windows


@dataclass(frozen=True)
class RankBatch:
    """One batch that this rank trains on."""

    window: Window
    items: BatchItems
    starts_window: bool
    skipped_windows: int  # how many windows just before this batch have no retained sample


@dataclass
class Epoch:
    """One rank's batches in an epoch of a replay."""

    number: int  # as it was recorded
    stage: Stage
    accumulate: int
    first_batch: int  # the `batch_idx` of the first of `batches`
    batches: list[RankBatch]
    recorded_length: int  # the number of batches that the recorded Trainer expected
    length: int  # the number that the replay's Trainer must expect, so that the epoch ends as it did


@dataclass(frozen=True)
class RankSplitter:
    """Splits windows among `world_size` ranks, however many ranks recorded them."""

    rank: int
    world_size: int
    accumulates: bool  # Lightning accumulates for the module, so one rank can take the batches of several in turn
    is_usable: Callable[[int, np.ndarray], bool]  # whether enough is left of the items that a loader gave to a batch

    def epoch(self, windows: list[Window], stage: Stage, first_batch: int, may_be_cut: bool) -> Epoch:
        """Return this rank's part of an epoch's windows.

        With `may_be_cut`, the run may have ended in this epoch, before the hooks that follow an epoch's last batch.
        """
        ranks_served = windows[0].ranks // self.world_size if self._keeps_batches(windows[0]) else 1
        accumulate = stage.accumulate * ranks_served
        first_batch *= ranks_served
        batches: list[RankBatch] = []
        recorded_count = first_batch
        skipped = 0
        for window in windows:
            regrouped = self._regrouped(window)
            recorded_count += len(regrouped) // self.world_size
            own = self._replace_emptied(regrouped)[self.rank :: self.world_size]
            if not own:
                skipped += 1
                continue
            if window is not windows[-1]:  # Lightning steps on a short window only at an epoch's end
                lacking = -(first_batch + len(batches) + len(own)) % accumulate
                own += [own[0]] * lacking
            batches.append(RankBatch(window, own[0], starts_window=True, skipped_windows=skipped))
            batches += [RankBatch(window, items, starts_window=False, skipped_windows=0) for items in own[1:]]
            skipped = 0

        recorded_length = max(recorded_count, (stage.batches or 0) * ranks_served)
        length = first_batch + len(batches)
        if may_be_cut and recorded_count % accumulate == 0:
            length += recorded_length - recorded_count
        return Epoch(windows[0].epoch, stage, accumulate, first_batch, batches, recorded_length, length)

    def _keeps_batches(self, window: Window) -> bool:
        """Return whether the window's batches can be dealt out as they were recorded."""
        return window.ranks == self.world_size or (self.accumulates and window.ranks % self.world_size == 0)

    def _regrouped(self, window: Window) -> list[BatchItems]:
        """Return the window's batches. If need be, merge those that the ranks took at once, and split them anew."""
        if self._keeps_batches(window):
            return window.batches
        regrouped = []
        for number in range(math.ceil(len(window.batches) / window.ranks)):
            at_once = window.batches[number * window.ranks : (number + 1) * window.ranks]
            merged = {loader: np.concatenate([batch[loader] for batch in at_once]) for loader in at_once[0]}
            for rank in range(self.world_size):
                regrouped.append({loader: items[rank :: self.world_size] for loader, items in merged.items()})
        return regrouped

    def _replace_emptied(self, batches: list[BatchItems]) -> list[BatchItems]:
        """Put a usable batch in place of each emptied one, since every rank needs one. Return [] if none is usable."""
        usable = [all(self.is_usable(loader, items) for loader, items in batch.items()) for batch in batches]
        if not any(usable):
            return []
        spare = batches[usable.index(True)]
        return [batch if is_usable else spare for batch, is_usable in zip(batches, usable, strict=True)]
