"""Computes a step's reach: how far one unit of its stored update has moved the weights by the end of a lineage.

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
    """Arrays with a row for each step, and a column for each run of neighbouring slots that all steps treat alike."""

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

    With `averaged=None`, it is the reach into the raw weights, even where the average replaced them.
    """
    wanted = np.intersect1d(serials, lineage)
    edges = _run_edges(index, lineage)
    runs = len(edges) - 1
    reach, intake, survival = np.zeros((3, len(wanted), runs))
    state = np.zeros((runs, 3))
    state[:, AVERAGE if averaged else WEIGHTS] = 1
    between_steps = _BetweenSteps(index, lineage, edges, with_averages=averaged is not None)
    for number in reversed(range(len(index.manifest.indexes))):
        if not len(wanted) or index.firsts[number + 1] <= wanted[0]:
            break
        first, end = np.searchsorted(lineage, index.firsts[number : number + 2])
        if first == end:
            continue
        steps = lineage[first:end]
        after_step = between_steps.matrices(first, end)
        in_step, leads, intakes = _step_matrices(index.chunk(number), steps, edges)
        states, state = _scan((in_step @ after_step)[::-1], state)
        is_wanted = np.isin(steps, wanted)
        left = (after_step[is_wanted] @ states[::-1][is_wanted][..., None])[..., 0]  # of a change just after the step
        lead = leads[is_wanted]
        rows = np.searchsorted(wanted, steps[is_wanted])
        reach[rows] = np.where(np.isnan(lead), 0, lead * left[..., WEIGHTS] + left[..., MOMENTUM])
        intake[rows] = intakes[is_wanted]
        survival[rows] = left[..., WEIGHTS]
    return Reach(wanted, reach, intake, survival, runs=np.repeat(np.arange(runs), np.diff(edges)))


def _run_edges(index: Index, lineage: np.ndarray) -> np.ndarray:
    """Return the bounds of the runs of neighbouring slots that all steps treat alike. Most models have one run."""
    slots = len(index.manifest.slots)
    scalings = index.events("scalings", lineage)
    # Two slots get the same sum only if they were scaled by the same factors at the same steps.
    signatures = np.bincount(scalings["slot"], scalings["factor"] * np.sqrt(scalings["serial"] + 2.0), slots)
    is_edge = np.concatenate([[True], np.diff(signatures) != 0, [True]])[: slots + 1]
    for chunk in index:
        is_edge[chunk.terms["first"]] = True
        is_edge[chunk.terms["first"] + chunk.terms["count"]] = True
    return np.flatnonzero(is_edge)


def _identities(steps: int, runs: int) -> np.ndarray:
    return np.tile(np.eye(3), (steps, runs, 1, 1))


def _step_matrices(chunk: Chunk, steps: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrix, lead and intake of each step and run. The lead is NaN where a step did not update a run."""
    chosen = np.flatnonzero(np.isin(chunk.terms["serial"], steps))
    terms = chunk.terms[chosen]
    # A term may cover several runs, so it is repeated for each of them.
    first_runs = np.searchsorted(edges, terms["first"])
    counts = np.searchsorted(edges, terms["first"] + terms["count"]) - first_runs
    runs = np.repeat(first_runs - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    terms = np.repeat(terms, counts)
    rates = np.repeat(chunk.rates[chosen], counts)
    rows = np.searchsorted(steps, terms["serial"])
    matrices = _identities(len(steps), len(edges) - 1)
    matrices[rows, runs, WEIGHTS, WEIGHTS] = 1 - rates["decoupled"] - rates["coupled"] * terms["lead"]
    matrices[rows, runs, WEIGHTS, MOMENTUM] = -rates["coupled"]
    matrices[rows, runs, MOMENTUM, WEIGHTS] = terms["carry"]
    matrices[rows, runs, MOMENTUM, MOMENTUM] = terms["beta"]
    lead = np.full(matrices.shape[:2], np.nan)
    lead[rows, runs] = terms["lead"]
    intake = np.zeros(matrices.shape[:2])
    intake[rows, runs] = terms["intake"]
    return matrices, lead, intake


class _BetweenSteps:
    """What can happen between steps: a parameter is scaled, the average replaces the weights, or it follows them."""

    def __init__(self, index: Index, lineage: np.ndarray, edges: np.ndarray, with_averages: bool) -> None:
        self.lineage = lineage
        self.edges = edges
        scalings = index.events("scalings", lineage)
        self.scalings = scalings[np.isin(scalings["slot"], edges)]
        self.averaging = index.events("averaging", lineage if with_averages else lineage[:0])
        self.replacements = np.intersect1d(index.manifest.averaged if with_averages else [], lineage)

    def matrices(self, first: int, end: int) -> np.ndarray:
        """Return for each step of `lineage[first:end]` and each run the matrix of what happened after that step."""

        def rows_of(serials: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
            """Return the rows of the events in this range, and their mask. `shift` is -1 for events before a step."""
            rows = np.searchsorted(self.lineage, serials) + shift - first
            inside = (rows >= 0) & (rows < end - first)
            return rows[inside], inside

        matrices = _identities(end - first, len(self.edges) - 1)
        rows, inside = rows_of(self.scalings["serial"], -1)
        runs = np.searchsorted(self.edges, self.scalings["slot"][inside])
        factors = self.scalings["factor"][inside]
        np.multiply.at(matrices[:, :, WEIGHTS, WEIGHTS], (rows, runs), factors)  # type: ignore[arg-type]

        rows, _ = rows_of(self.replacements, -1)
        matrices[rows, :, AVERAGE] += matrices[rows, :, WEIGHTS]
        matrices[rows, :, WEIGHTS] = 0

        rows, inside = rows_of(self.averaging["serial"], 0)
        kept = np.ones((end - first, 1, 1))  # the share of the average that stays
        np.multiply.at(kept[:, 0, 0], rows, 1 - self.averaging["fraction"][inside])
        matrices[:, :, WEIGHTS] += (1 - kept) * matrices[:, :, AVERAGE]
        matrices[:, :, AVERAGE] *= kept
        return matrices


def _scan(matrices: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply the matrices to `state` in turn. Return the state before each one, and the last state.

    The matrices are cut into blocks whose running products are computed side by side. So for n matrices, Python
    loops only about 2 * sqrt(n) times.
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
