"""The recorded batches, read back as fits and epochs, and split among the ranks of a replay."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lightning_amnesia.store.format import Starts
from lightning_amnesia.store.history import Index

Numbers = dict[int, np.ndarray]  # a batch's sample numbers, from each loader


@dataclass(slots=True)
class Window:
    """The batches whose gradients are accumulated for one step."""

    serial: int
    global_step: int
    epoch: int
    stage: int
    starts: int
    batches: list[Numbers] = field(default_factory=list)  # the ranks' first ones, then their second ones, and so on
    ranks: int = 1
    settings: np.ndarray | None = None  # of the steps that followed


@dataclass
class Epoch:
    number: int
    accumulate: int
    windows: list[Window]
    batches: list[Numbers]  # this rank's; each window but the last has `accumulate`


def read_fits(index: Index, serials: np.ndarray) -> list[list[Window]]:
    fits: list[list[Window]] = []
    for chunk in index:
        entries, samples = chunk.batches, chunk.samples_of_batches().astype(np.int64)
        ends = np.cumsum(entries["samples"], dtype=np.int64)
        chosen = np.isin(entries["serial"], serials) & (entries["starts"] != Starts.NO_STEP)
        for (*about, loader, starts, count), end in zip(entries[chosen].tolist(), ends[chosen].tolist(), strict=True):
            if starts == Starts.FIT or not fits:
                fits.append([])
            if starts >= Starts.WINDOW or not fits[-1]:
                fits[-1].append(Window(*about, starts))  # type: ignore[call-arg]
            window = fits[-1][-1]
            if starts >= Starts.RANK:
                window.batches.append({})
                window.ranks = window.ranks + 1 if starts == Starts.RANK else 1
            window.batches[-1][loader] = samples[end - count : end]
    settings, windows = index.events("settings", serials), [window for fit in fits for window in fit]
    firsts = np.unique([window.serial for window in windows])
    places = [*np.searchsorted(settings["serial"], firsts).tolist(), len(settings)]
    by_serial = {serial: settings[a:b] for serial, (a, b) in zip(firsts.tolist(), pairwise(places), strict=True)}
    for window in windows:
        window.settings = by_serial[window.serial]
    return fits


@dataclass(frozen=True)
class RankSplitter:
    """Splits windows among `world` ranks, however many recorded them."""

    rank: int
    world: int
    accumulates: bool  # Lightning does it for the module, so one rank can take the batches of several in turn
    accumulate_at: Callable[[int], int]  # the recorded setting, by stage
    usable: Callable[[int, np.ndarray], bool]  # whether enough is left of what a loader gave to a batch

    def epochs(self, windows: list[Window]) -> Iterator[Epoch]:
        """Lightning steps on a short window only at an epoch's end, so one in mid-epoch ends an epoch here."""
        epoch, starts = None, False
        for window in windows:
            starts |= window.starts >= Starts.EPOCH
            if not (batches := self._whole(self._regrouped(window))):
                continue
            accumulate = self.accumulate_at(window.stage) * (window.ranks // self.world if self._shares(window) else 1)
            if not epoch or starts or accumulate != epoch.accumulate or len(epoch.batches) % accumulate:
                yield from [epoch] if epoch else ()
                epoch, starts = Epoch(window.epoch, accumulate, [], []), False
            epoch.windows.append(window)
            epoch.batches += batches[self.rank :: self.world]
        yield from [epoch] if epoch else ()

    def _shares(self, window: Window) -> bool:
        return window.ranks == self.world or (self.accumulates and window.ranks % self.world == 0)

    def _regrouped(self, window: Window) -> list[Numbers]:
        if self._shares(window):
            return window.batches
        regrouped = []
        for turn in range(math.ceil(len(window.batches) / window.ranks)):
            batches = window.batches[turn * window.ranks :][: window.ranks]
            merged = {loader: np.concatenate([batch[loader] for batch in batches]) for loader in batches[0]}
            regrouped += [{key: each[rank :: self.world] for key, each in merged.items()} for rank in range(self.world)]
        return regrouped

    def _whole(self, batches: list[Numbers]) -> list[Numbers]:
        """An emptied batch repeats another of its window, since every rank needs one. An emptied window is dropped."""
        usable = [batch for batch in batches if all(self.usable(*part) for part in batch.items())]
        kept = set(map(id, usable))
        return [batch if id(batch) in kept else usable[0] for batch in batches] if usable else []
