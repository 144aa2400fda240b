"""The recorded batches, read back as fits and epochs, and split among the ranks of a replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from lightning_amnesia.internals import generators
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage
from lightning_amnesia.store.format import NUMBER, Starts
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.restore_points import Generators

Numbers = dict[int, np.ndarray]  # a batch's items, from each loader: sample numbers, with their variants


@dataclass(slots=True)
class Window:
    """The batches whose gradients are accumulated for one step."""

    serial: int
    global_step: int
    epoch: int
    stage: int
    batches: list[Numbers] = field(default_factory=list)  # the ranks' first ones, then their second ones, and so on
    ranks: int = 1

    def numbers(self) -> np.ndarray:
        return np.concatenate([part for batch in self.batches for part in batch.values()]) & NUMBER


@dataclass
class Script:
    """One recorded fit, as far as it led to the weights."""

    fit: RecordedFit
    setup: FitSetup
    stages: dict[int, Stage]
    serials: np.ndarray
    windows: list[Window]
    settings: np.ndarray  # these two are the index's tables
    witnesses: np.ndarray
    packed: list[bytes]  # the generators' states

    def epochs(self) -> list[list[Window]]:
        return [list(windows) for _, windows in groupby(self.windows, lambda window: window.epoch)]

    def generators(self, rank: int) -> dict[tuple[int, int], dict[str, Generators]]:
        """By epoch and batch: at the epoch's "start", and by loader as its pass began."""
        found = map(generators.unpack, self.packed)
        return {(each["epoch"], each["batch"]): each["ranks"][rank % len(each["ranks"])] for each in found}


def read_scripts(index: Index, fits: list[tuple[RecordedFit, np.ndarray]]) -> list[Script]:
    manifest, serials = index.manifest, np.concatenate([np.arange(0), *(serials for _, serials in fits)])
    windows = _windows(index, serials)
    firsts = [window.serial for window in windows]
    tables = [index.events(name, serials) for name in ("settings", "witnesses", "generators")]
    scripts = []
    for fit, own in fits:
        settings, witnesses, pieces = (
            table[(table["serial"] >= own[0]) & (table["serial"] <= own[-1])] for table in tables
        )
        packed = [part["data"].tobytes() for part in np.split(pieces, np.flatnonzero(pieces["starts"]))[1:]]
        chosen = windows[np.searchsorted(firsts, own[0]) : np.searchsorted(firsts, own[-1], "right")]
        stages = {number: manifest.stages[number] for number in (*fit.stages, *(window.stage for window in chosen))}
        scripts.append(Script(fit, manifest.setups[fit.setup], stages, own, chosen, settings, witnesses, packed))
    return scripts


def _windows(index: Index, serials: np.ndarray) -> list[Window]:
    windows: list[Window] = []
    for chunk in index:
        entries, samples = chunk.batches, chunk.items_of_batches()
        ends = np.cumsum(entries["samples"], dtype=np.int64)
        chosen = np.isin(entries["serial"], serials) & (entries["starts"] != Starts.NO_STEP)
        for (*about, loader, starts, count), end in zip(entries[chosen].tolist(), ends[chosen].tolist(), strict=True):
            if starts >= Starts.WINDOW or not windows:
                windows.append(Window(*about))
            window = windows[-1]
            if starts >= Starts.RANK:
                window.batches.append({})
                window.ranks = window.ranks + 1 if starts == Starts.RANK else 1
            window.batches[-1][loader] = samples[end - count : end]
    return windows


@dataclass(frozen=True)
class Turn:
    """One of this rank's batches."""

    window: Window
    numbers: Numbers
    opens: bool  # its window
    skipped: int  # the windows just before it that have nothing left


@dataclass
class Epoch:
    number: int  # as it was recorded
    stage: Stage
    accumulate: int
    first_batch: int  # the index of its first turn
    turns: list[Turn]
    expected: int  # the number of batches that the recorded Trainer expected
    length: int  # and that this one must, so that the epoch ends as it did


@dataclass(frozen=True)
class RankSplitter:
    """Splits windows among `world` ranks, however many recorded them."""

    rank: int
    world: int
    accumulates: bool  # Lightning does it for the module, so one rank can take the batches of several in turn
    usable: Callable[[int, np.ndarray], bool]  # whether enough is left of what a loader gave to a batch

    def epoch(self, windows: list[Window], stage: Stage, first_batch: int, may_be_cut: bool) -> Epoch:
        """The run `may_be_cut` short in this epoch, before the hooks that follow its last batch."""
        each = windows[0].ranks // self.world if self._shares(windows[0]) else 1
        accumulate, turns, skipped, recorded = stage.accumulate * each, list[Turn](), 0, first_batch * each
        for window in windows:
            regrouped = self._regrouped(window)
            recorded += len(regrouped) // self.world
            if not (own := self._whole(regrouped)[self.rank :: self.world]):
                skipped += 1
                continue
            if window is not windows[-1]:  # Lightning steps on a short window only at an epoch's end
                own += own[:1] * (-(first_batch * each + len(turns) + len(own)) % accumulate)
            turns += [Turn(window, numbers, not place, 0 if place else skipped) for place, numbers in enumerate(own)]
            skipped = 0
        expected = max(recorded, (stage.batches or 0) * each)
        may_be_cut &= not recorded % accumulate
        length = first_batch * each + len(turns) + (expected - recorded if may_be_cut else 0)
        return Epoch(windows[0].epoch, stage, accumulate, first_batch * each, turns, expected, length)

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
