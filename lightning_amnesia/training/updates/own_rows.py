"""Rows of embedding tables that only the samples ever looked up: a person's own parameters, or a rare token's.

Subtraction shrinks such a row and keeps its direction, and no retained sample would ever move it again.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_amnesia.errors import Notice, StoreError
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import parameters_of

Masks = dict[str, Tensor]  # by table: a bool for each row
_PARALLEL = 1 - 1e-4  # the cosine above which two rows have the same direction
_SAME_ORIGIN = 0.5  # the mean cosine above which a table has grown from the rows of another
_MOST_PASSES = 8  # over the data, if lookups are random


def tables_of(module: nn.Module, run: TrainingRun) -> dict[str, Tensor]:
    """Return the weights of the embedding layers that the run trained, by name."""
    weights = {id(part.weight) for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag))}
    trained = run.trained()
    return {name: p for name, p in parameters_of(module).items() if id(p) in weights and name in trained}


def has_grown_from(now: Tensor, first: Tensor) -> bool:
    """Return whether the table `now` was trained from the values `first`, and not from another random start."""
    return float(functional.cosine_similarity(now.detach().cpu().float(), first.float()).mean()) > _SAME_ORIGIN


def not_reset(tables: Iterable[str], cause: str) -> Notice:
    """Return the notice that the samples' own rows of these tables stay. `cause` ends with a full stop."""
    return Notice(
        "rows-not-reset",
        f"Rows of {listed(tables)} that only these samples used were not reset, and may still describe them: {cause} "
        "An exact method removes them.",
    )


class OwnRows:
    """By table, the indices of the rows that only the samples used, and the values that they are reset to."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    @torch.no_grad()
    def reset(self, tensors: Mapping[str, Tensor], to: float | None = None) -> None:
        """Set the rows to their values, or `to` a constant, in the tables among `tensors`. Those may be flattened."""
        for name in self.rows.keys() & tensors.keys():
            table = tensors[name].view(-1, self.values[name].shape[1])
            table[self.rows[name].to(table.device)] = self.values[name].to(table) if to is None else to


def find_own_rows(passes: Passes) -> OwnRows:
    """Search the data for the rows that only the request's samples look up, and find their values before training."""
    found = OwnRows()
    tables = tables_of(passes.module, passes.run)
    if not tables:
        return found
    notices = passes.changes.notices
    search = _Search(passes, tables)
    try:
        with isolate_rng(passes.options.seed):
            masks = search.run()
    except StoreError:
        raise
    except Exception as error:  # the notice refuses the request, unless the user accepts it
        notices.append(not_reset(tables, f"training_step failed during the search for them ({error!r})."))
        return found

    for name, mask in masks.items():
        rows = mask.nonzero()[:, 0]
        if name in search.initial:
            values = search.initial[name][rows]
        elif search.retained.rows[name].float().mean() >= 1 / 2:  # so the table was made for this data
            values = passes.original[name].mean(0).expand(len(rows), -1)
            text = f"The store lacks the initial values of {name}, so the samples' own rows got the mean row."
            notices.append(Notice("no-initial-values", text))
        else:
            cause = "the table may be a pretrained vocabulary, whose initial values the store lacks."
            notices.append(not_reset([name], cause))
            continue
        found.rows[name] = rows
        found.values[name] = values
    return found


def _initial_tables(record: Record, names: Iterable[str], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the named tables from before training: a restore point's, or an adopted model's pretrained ones."""
    samples = record.samples
    if samples.points:
        first = record.tensors_at(samples.points[0])
        return {name: first[name] for name in names if name in first}
    if samples.adoption and samples.adoption.start:
        first = restore_points.read(record.folder, samples.adoption.start)["state_dict"]
        return {name: first[name] for name in names if name in first and has_grown_from(given[name], first[name])}
    return {}


class _StopStep(Exception):
    """Ends a `training_step` early, once it has made the lookups that matter."""


class _Lookups(TorchFunctionMode):
    """Notes the rows that are looked up. A module's hook would miss `F.embedding`, and misread some subclasses."""

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(table): name for name, table in tables.items()}
        self.rows: Masks = {name: torch.zeros(len(table), dtype=torch.bool) for name, table in tables.items()}
        self.calls: list[str] = []  # the table of each lookup in the present step
        self.stop_after: set[str] = set()  # the step ends once it has looked all of these tables up
        self.used_whole: set[str] = set()  # the tables that were passed to an operation which is no lookup

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func in (functional.embedding, functional.embedding_bag):
            self._note_lookup(table=args[1], rows=args[0])
        elif func is Tensor.__getitem__:
            table, index = args[:2]
            self._note_lookup(table, rows=index[0] if isinstance(index, tuple) and index else index)
        elif func in (torch.index_select, Tensor.index_select) and args[1:2] == (0,) and len(args) == 3:
            self._note_lookup(table=args[0], rows=args[2])
        elif getattr(func, "__name__", "") != "__get__":  # reading an attribute, such as `shape`, does not count
            for arg in args:
                operands = arg if isinstance(arg, (list, tuple)) else [arg]
                self.used_whole.update(self._names[id(each)] for each in operands if id(each) in self._names)
        return func(*args, **(kwargs or {}))

    def _note_lookup(self, table: object, rows: object) -> None:
        name = self._names.get(id(table))
        if name is None or not isinstance(rows, Tensor):
            return
        indices = rows.values() if rows.is_nested else rows
        self.rows[name][indices.cpu()] = True
        self.calls.append(name)
        if self.stop_after and self.stop_after <= set(self.calls):
            raise _StopStep


class _Search:
    """Finds the rows that the request's samples look up, and no retained sample does."""

    def __init__(self, passes: Passes, tables: dict[str, Tensor]) -> None:
        self.retained = _Lookups(tables)
        self._passes = passes
        self._tables = tables
        self._notices = passes.changes.notices
        self._steps = 0  # run so far

    @cached_property
    def initial(self) -> dict[str, Tensor]:
        """The tables' values before training, as far as the store has them."""
        return _initial_tables(self._passes.record, self._tables, self._passes.original)

    def run(self) -> Masks:
        """Return the samples' own rows, and add a notice for each table in which they cannot be found."""
        passes = self._passes
        # Without the samples themselves, every row that training has moved may be theirs.
        has_samples = len(passes.sources) <= 1 and not len(passes.missing)
        masks = self._rows_of_samples() if has_samples else self._moved_rows()
        masks = self._without_tied_tables(masks)
        if opaque := sorted(self.retained.used_whole - set(self.retained.calls)):
            cause = "training_step uses the whole table, so its rows cannot be traced to samples."
            self._notices.append(not_reset(opaque, cause))
            masks = _without_tables(masks, opaque)

        random_tables = self._tables_with_random_lookups() if masks else set()
        masks = self._without_retained_rows(masks)
        if has_samples:
            for _ in range(min(passes.run.epochs, _MOST_PASSES) - 1):
                if random_tables & masks.keys():
                    masks = self._without_retained_rows(masks)
        elif unsure := sorted(random_tables & masks.keys()):
            self._notices.append(not_reset(unsure, "the samples have left the data, and lookups are random."))
            masks = _without_tables(masks, unsure)

        lacking = self._count_lacking_samples() if masks else 0
        if lacking and not has_samples:
            cause = f"`data` lacks the samples, and {lacking:,} others that were trained on."
            self._notices.append(not_reset(masks, cause))
            return {}
        if lacking:
            text = f"`data` lacks {lacking:,} trained samples, so embedding rows that those share may have been reset."
            self._notices.append(Notice("data-incomplete", text))
        return masks

    def _rows_of_samples(self) -> Masks:
        """Return the rows that the request's samples look up."""
        lookups = _Lookups(self._tables)
        for part in self._passes.parts_of(self._passes.trained_samples.tolist()):
            self._run_step(part.held.batch, lookups)
        return lookups.rows

    def _moved_rows(self) -> Masks:
        """Return the rows that some sample has trained. Weight decay alone keeps a row's direction."""
        masks = {}
        for name in self._tables:
            now = self._passes.original[name].float()
            first = self.initial.get(name)
            if first is None:
                cause = "the samples have left the data, and there is no restore point."
                self._notices.append(not_reset([name], cause))
                continue
            masks[name] = (now != first).any(1)
            if now.shape[1] > 1:  # a single value has no direction
                masks[name] &= functional.cosine_similarity(now, first.float(), eps=1e-30) < _PARALLEL
        return masks

    def _without_tied_tables(self, masks: Masks) -> Masks:
        """Drop the tables that are also an output layer, since every sample trains all of their rows.

        Rows that a batch has not looked up then have a gradient. One along the row itself is only a norm penalty's.
        """
        passes = self._passes
        batch = next(passes.draw(1, passes.options.seed))
        passes.scorer.watch(batch, self.retained)  # with the random numbers of the gradient below
        masks = _without_rows(masks, self.retained.rows)
        gradients = passes.scorer.loss_gradients(Held(batch)) if masks else {}
        tied = []
        for name, mask in masks.items():
            if name not in gradients:
                continue
            gradient = gradients[name].cpu()[mask]
            rows = passes.original[name][mask].float()
            is_penalty = functional.cosine_similarity(gradient, rows, eps=1e-30).abs() > _PARALLEL
            if (gradient.any(1) & ~is_penalty).any():
                tied.append(name)
        if tied:
            text = f"Every sample trains all rows of {listed(tied)}, as in a tied output layer. So none was reset."
            self._notices.append(Notice("rows-tied", text))
        return _without_tables(masks, tied)

    def _tables_with_random_lookups(self) -> set[str]:
        """Return the tables in which one batch looks up other rows each time, as with random crops or negatives."""
        if self._passes.sources[0].pass_length() is None:  # a stream gives other samples each time
            return set()
        first = _Lookups(self._tables)
        second = _Lookups(self._tables)
        for lookups in (first, second):
            self._run_step(next(self._passes.every_retained_batch()), lookups)
        return {name for name in self._tables if not torch.equal(first.rows[name], second.rows[name])}

    def _without_retained_rows(self, masks: Masks) -> Masks:
        """Go through the retained samples once, and drop the rows that they look up. Stop when none is left."""
        if not masks:
            return masks
        retained = self.retained
        for batch in self._passes.every_retained_batch():
            self._run_step(batch, retained)
            masks = _without_rows(masks, retained.rows)
            if not masks:
                break
            looks_each_table_up_once = len(retained.calls) == len(set(retained.calls))
            if looks_each_table_up_once and not retained.stop_after:
                retained.stop_after = set(masks)
        return masks

    def _run_step(self, batch: Batch, lookups: _Lookups) -> None:
        """Run `training_step` with new random numbers, so that crops and sampled negatives vary as in training."""
        lookups.calls = []
        self._steps += 1
        with suppress(_StopStep):
            self._passes.scorer.watch(batch, lookups, seed=self._steps)

    def _count_lacking_samples(self) -> int:
        """Return how many retained samples were trained on, and are not in the data."""
        passes = self._passes
        lacking = np.setdiff1d(np.flatnonzero(passes.record.seen), list(passes.excluded))
        for source in passes.sources:
            lacking = np.setdiff1d(lacking, source.present())
        return len(lacking)


def _without_rows(masks: Masks, rows: Masks) -> Masks:
    """Return the masks without these rows, and without the tables that then have no row left."""
    left = {name: mask & ~rows[name] for name, mask in masks.items()}
    return {name: mask for name, mask in left.items() if mask.any()}


def _without_tables(masks: Masks, tables: list[str]) -> Masks:
    return {name: mask for name, mask in masks.items() if name not in tables}
