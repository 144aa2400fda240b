"""How far each step's update has moved the weights by the end of a lineage.

A step moves the weights by `lead * w + carry * u` and leaves the momentum `beta * u + w`, where w is its stored update
and u the momentum before it. Going back from the end, we follow how much is left there of a change in the weights, in
their moving average and in the momentum. Each step changes those three numbers by a matrix.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_amnesia.store.history import Chunk, Index

WEIGHTS, AVERAGE, MOMENTUM = range(3)


@dataclass(frozen=True)
class Reach:
    """A row for each of some steps, and a column for each run of slots that every step has treated alike."""

    serials: np.ndarray  # ascending
    reach: np.ndarray  # how far one unit of the step's update has moved the weights, or their average
    intake: np.ndarray  # how much of a gradient went into the update
    survival: np.ndarray  # how much weight decay has left of a change that was made just after the step
    runs: np.ndarray  # by slot, its column

    def by_slot(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each serial with its reach by slot."""
        return ((serial, row[self.runs]) for serial, row in zip(self.serials.tolist(), self.reach, strict=True))


def reach_of(index: Index, lineage: np.ndarray, serials: np.ndarray, averaged: bool | None = False) -> Reach:
    """Return the reach of these steps of `lineage` into the weights at its end, or if `averaged`, into their average.

    With None, it is the reach into the raw weights even where the average replaced them.
    """
    wanted, edges = np.intersect1d(serials, lineage), _edges(index, lineage)
    found = np.zeros((3, len(wanted), len(edges) - 1))
    state = np.zeros((len(edges) - 1, 3))
    state[:, AVERAGE if averaged else WEIGHTS] = 1
    events = _Events(index, lineage, edges, with_averages=averaged is not None)
    for number in reversed(range(len(index.manifest.indexes))):
        first, end = np.searchsorted(lineage, index.firsts[number : number + 2])
        if not len(wanted) or index.firsts[number + 1] <= wanted[0]:
            break
        if first == end:
            continue
        steps = lineage[first:end]
        after, (step, lead, intake) = events.after(first, end), _steps(index.chunk(number), steps, edges)
        states, state = _scan((step @ after)[::-1], state)
        own = np.isin(steps, wanted)
        left = (after[own] @ states[::-1][own][..., None])[..., 0]
        reach = np.where(np.isnan(lead[own]), 0, lead[own] * left[..., WEIGHTS] + left[..., MOMENTUM])
        found[:, np.searchsorted(wanted, steps[own])] = reach, intake[own], left[..., WEIGHTS]
    return Reach(wanted, *found, np.repeat(np.arange(len(edges) - 1), np.diff(edges)))  # type: ignore[call-arg]


def _edges(index: Index, lineage: np.ndarray) -> np.ndarray:
    """Return the bounds of the runs of neighbouring slots that every step has treated alike. Most models have one."""
    slots, scalings = len(index.manifest.slots), index.events("scalings", lineage)
    marks = np.bincount(scalings["slot"], scalings["factor"] * np.sqrt(scalings["serial"] + 2.0), slots)
    is_edge = np.concatenate([[True], np.diff(marks) != 0, [True]])[: slots + 1]
    for chunk in index:
        is_edge[chunk.terms["first"]] = is_edge[chunk.terms["first"] + chunk.terms["count"]] = True
    return np.flatnonzero(is_edge)


def _identities(steps: int, runs: int) -> np.ndarray:
    return np.tile(np.eye(3), (steps, runs, 1, 1))


def _steps(chunk: Chunk, steps: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each step's matrix, lead and intake by run. The lead is NaN where it left a run alone."""
    chosen = np.flatnonzero(np.isin(chunk.terms["serial"], steps))
    terms = chunk.terms[chosen]
    firsts = np.searchsorted(edges, terms["first"])
    counts = np.searchsorted(edges, terms["first"] + terms["count"]) - firsts
    runs = np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    terms, rates = np.repeat(terms, counts), np.repeat(chunk.rates[chosen], counts)
    rows = np.searchsorted(steps, terms["serial"])
    matrices = _identities(len(steps), len(edges) - 1)
    matrices[rows, runs, WEIGHTS, WEIGHTS] = 1 - rates["decoupled"] - rates["coupled"] * terms["lead"]
    matrices[rows, runs, WEIGHTS, MOMENTUM] = -rates["coupled"]
    matrices[rows, runs, MOMENTUM, WEIGHTS] = terms["carry"]
    matrices[rows, runs, MOMENTUM, MOMENTUM] = terms["beta"]
    lead, intake = np.full(matrices.shape[:2], np.nan), np.zeros(matrices.shape[:2])
    lead[rows, runs], intake[rows, runs] = terms["lead"], terms["intake"]
    return matrices, lead, intake


class _Events:
    """What happened between two steps: averaging, the average replacing the weights, and older releases' scaling."""

    def __init__(self, index: Index, lineage: np.ndarray, edges: np.ndarray, with_averages: bool) -> None:
        self.lineage, self.edges = lineage, edges
        scalings = index.events("scalings", lineage)
        self.scalings = scalings[np.isin(scalings["slot"], edges)]
        self.averaging = index.events("averaging", lineage if with_averages else lineage[:0])
        self.replacements = np.intersect1d(index.manifest.averaged if with_averages else [], lineage)

    def after(self, first: int, end: int) -> np.ndarray:
        """Return the matrices of what followed the steps from place `first` of the lineage up to `end`."""

        def rows_of(serials: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
            rows = np.searchsorted(self.lineage, serials) + shift - first
            inside = (rows >= 0) & (rows < end - first)
            return rows[inside], inside

        matrices = _identities(end - first, len(self.edges) - 1)
        rows, inside = rows_of(self.scalings["serial"], -1)
        runs = np.searchsorted(self.edges, self.scalings["slot"][inside])
        np.multiply.at(matrices[:, :, WEIGHTS, WEIGHTS], (rows, runs), self.scalings["factor"][inside])  # type: ignore[arg-type]
        rows, _ = rows_of(self.replacements, -1)
        matrices[rows, :, AVERAGE] += matrices[rows, :, WEIGHTS]
        matrices[rows, :, WEIGHTS] = 0
        rows, inside = rows_of(self.averaging["serial"], 0)
        kept = np.ones((end - first, 1, 1))  # of the average
        np.multiply.at(kept[:, 0, 0], rows, 1 - self.averaging["fraction"][inside])
        matrices[:, :, WEIGHTS] += (1 - kept) * matrices[:, :, AVERAGE]
        matrices[:, :, AVERAGE] *= kept
        return matrices


def _scan(matrices: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply the matrices to `state` in turn. Return the state before each one, and the last state.

    Blocks of matrices are multiplied up side by side, so that Python loops over only the root of their number.
    """
    count, runs = matrices.shape[:2]
    width = math.isqrt(count - 1) + 1
    blocks = np.concatenate([matrices, _identities(-count % width, runs)]).reshape(-1, width, runs, 3, 3)
    for column in range(1, width):
        blocks[:, column] = blocks[:, column] @ blocks[:, column - 1]
    starts = [state[..., None]]
    for block in blocks[:-1]:
        starts.append(block[-1] @ starts[-1])
    after = (blocks @ np.stack(starts)[:, None]).reshape(-1, runs, 3)[:count]
    return np.concatenate([state[None], after[:-1]]), after[-1]
