"""Rows of embedding tables that only the samples ever looked up: a person's own parameters, or a rare token's.

Subtraction shrinks such a row and keeps its direction, and no retained sample would ever move it again.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.rebatching import Held
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.weights import parameters_of

Masks = dict[str, Tensor]  # by table: a bool for each row
_PARALLEL = 1 - 1e-4  # a cosine
_SAME_ORIGIN = 0.5  # the mean cosine above which a table has grown from the rows of another
_MOST_PASSES = 8  # over the data, where lookups are random; no more than training had


def tables_of(module: nn.Module, run: TrainingRun) -> dict[str, Tensor]:
    """The trained ones."""
    weights = {id(part.weight) for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag))}
    trained = run.trained()
    return {name: p for name, p in parameters_of(module).items() if id(p) in weights and name in trained}


def has_grown_from(now: Tensor, first: Tensor) -> bool:
    """Return whether training began with these values. Those of another random start have nothing to do with them."""
    return float(functional.cosine_similarity(now.detach().cpu().float(), first.float()).mean()) > _SAME_ORIGIN


def not_reset(tables: Iterable[str], cause: str) -> Notice:
    return Notice(
        "rows-not-reset",
        f"Rows of {listed(tables)} that only these samples used were not reset, and may still describe them: {cause} "
        "An exact method removes them.",
    )


class OwnRows:
    """Each table's rows, and the values that they go back to."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    @torch.no_grad()
    def reset(self, tensors: Mapping[str, Tensor], to: float | None = None) -> None:
        """In those of these flat or shaped tensors that are tables."""
        for name in self.rows.keys() & tensors.keys():
            table = tensors[name].view(-1, self.values[name].shape[1])
            table[self.rows[name].to(table.device)] = self.values[name].to(table) if to is None else to


def find_own_rows(passes: Passes) -> OwnRows:
    """Search the data for the rows that only the request's samples look up, and find their values before training."""
    found, tables, notices = OwnRows(), tables_of(passes.module, passes.run), passes.changes.notices
    if not tables:
        return found
    search = _Search(passes, tables)
    try:
        with isolate_rng(passes.options.seed):
            masks = search.run()
    except Exception as error:
        notices.append(not_reset(tables, f"training_step failed as we looked for them ({error!r})."))
        return found
    for name, mask in masks.items():
        rows, first = mask.nonzero()[:, 0], search.initial().get(name)
        if first is not None:
            found.rows[name], found.values[name] = rows, first[rows]
        elif search.retained.seen[name].float().mean() >= 1 / 2:  # so the table was made for this data
            found.rows[name], found.values[name] = rows, passes.original[name].mean(0).expand(len(rows), -1)
            text = f"The store lacks the initial values of {name}, so the samples' own rows got the mean row."
            notices.append(Notice("no-initial-values", text))
        else:
            cause = "the table may be a pretrained vocabulary, whose initial values the store lacks."
            notices.append(not_reset([name], cause))
    return found


class _Enough(Exception):
    """The rest of the step looks nothing up."""


class _Lookups(TorchFunctionMode):
    """Notes the rows that are looked up. A module's hook would miss `F.embedding`, and misread some subclasses."""

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(table): name for name, table in tables.items()}
        self.seen = {name: torch.zeros(len(table), dtype=torch.bool) for name, table in tables.items()}
        self.calls: list[str] = []
        self.stop_after: set[str] = set()
        self.wholly: set[str] = set()  # the tables that some other operation took

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        table = rows = None
        if func in (functional.embedding, functional.embedding_bag):
            rows, table = args[:2]
        elif func is Tensor.__getitem__:
            table, rows = args[0], args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        elif func in (torch.index_select, Tensor.index_select) and args[1:2] == (0,) and len(args) == 3:
            table, _, rows = args
        elif getattr(func, "__name__", "") != "__get__":
            given = (each for arg in args for each in (arg if isinstance(arg, (list, tuple)) else (arg,)))
            self.wholly.update(self.names[id(each)] for each in given if id(each) in self.names)
        if id(table) in self.names and isinstance(rows, Tensor):
            self.seen[self.names[id(table)]][(rows.values() if rows.is_nested else rows).cpu()] = True
            self.calls.append(self.names[id(table)])
            if self.stop_after and self.stop_after <= set(self.calls):
                raise _Enough
        return func(*args, **(kwargs or {}))


class _Search:
    """The rows that the samples look up, less those that any retained sample does."""

    def __init__(self, passes: Passes, tables: dict[str, Tensor]) -> None:
        self.passes = passes
        self.tables = tables
        self.notices = passes.changes.notices
        self.retained = _Lookups(tables)
        self._initial: dict[str, Tensor] | None = None
        self._looks = 0

    def initial(self) -> dict[str, Tensor]:
        """Return the tables from before the samples: a restore point's, or an adopted model's pretrained ones."""
        if self._initial is None:
            record, values = self.passes.record, dict[str, Tensor]()
            if record.samples.points:
                values = record.tensors_at(record.samples.points[0])
            elif record.samples.adoption and record.samples.adoption.start:
                start = restore_points.read(record.folder, record.samples.adoption.start)["state_dict"]
                known = (name for name in self.tables if name in start)
                values = {
                    name: start[name] for name in known if has_grown_from(self.passes.original[name], start[name])
                }
            self._initial = {name: values[name] for name in self.tables if name in values}
        return self._initial

    def run(self) -> Masks:
        masks = self._of_the_samples()
        known = masks is not None
        retained = self.retained
        masks = self._untied(self._moved() if masks is None else masks, retained)
        if opaque := sorted(retained.wholly - set(retained.calls)):
            self.notices.append(not_reset(opaque, "the step uses them whole, so we cannot see whose a row is."))
        masks = {name: mask for name, mask in masks.items() if name not in opaque}
        varying = self._varying() if masks else set()
        masks = self._pass(masks, retained)
        for _ in range(min(self.passes.record.run.epochs, _MOST_PASSES) - 1 if known else 0):
            masks = self._pass(masks, retained) if varying & masks.keys() else masks
        if not known and (unsure := varying & masks.keys()):
            self.notices.append(not_reset(sorted(unsure), "they have left the data, and lookups are random."))
            masks = {name: mask for name, mask in masks.items() if name not in unsure}
        lacking = self._lacking() if masks else 0
        if lacking and not known:
            self.notices.append(
                not_reset(masks, f"`data` lacks them and {lacking:,} other samples that were trained on.")
            )
            return {}
        if lacking:
            text = f"`data` lacks {lacking:,} trained samples, so embedding rows that those share may have been reset."
            self.notices.append(Notice("data-incomplete", text))
        return masks

    def _pass(self, masks: Masks, retained: _Lookups) -> Masks:
        for batch in self.passes.every_retained_batch() if masks else ():
            self._look(batch, retained)
            if not (masks := _without(masks, retained.seen)):
                break
            if len(retained.calls) == len(set(retained.calls)) and not retained.stop_after:
                retained.stop_after = set(masks)  # a step looks each table up once
        return masks

    def _varying(self) -> set[str]:
        """Tables of which the same samples look up other rows each time, through random crops or negatives."""
        if self.passes.sources[0].pass_length() is None:  # a stream gives other samples each time
            return set()
        tries = _Lookups(self.tables), _Lookups(self.tables)
        for lookups in tries:
            self._look(next(self.passes.every_retained_batch()), lookups)
        return {name for name in self.tables if not torch.equal(tries[0].seen[name], tries[1].seen[name])}

    def _of_the_samples(self) -> Masks | None:
        """None if they have left the data, or a batch combines several loaders."""
        if len(self.passes.sources) > 1 or len(self.passes.missing):
            return None
        lookups = _Lookups(self.tables)
        for part in self.passes.parts_of(self.passes.trained_samples.tolist()):
            self._look(part.held.batch, lookups)
        return lookups.seen

    def _moved(self) -> Masks:
        """Rows that some sample has trained. Weight decay alone keeps a row's direction."""
        masks = {}
        for name in self.tables:
            now, first = self.passes.original[name].float(), self.initial().get(name)
            if first is None:
                self.notices.append(not_reset([name], "they have left the data, and there is no restore point."))
            else:
                turned = functional.cosine_similarity(now, first.float(), eps=1e-30) < _PARALLEL
                masks[name] = (now != first).any(1) & (turned | (now.shape[1] == 1))
        return masks

    def _untied(self, masks: Masks, lookups: _Lookups) -> Masks:
        """Every sample trains every row of a table that is also an output layer. A norm penalty does not count."""
        batch = next(self.passes.draw(1, self.passes.options.seed))
        self.passes.scorer.watch(batch, lookups)  # with the random numbers of the gradient below
        masks = _without(masks, lookups.seen)
        gradients = self.passes.scorer.loss_gradients(Held(batch)) if masks else {}
        tied = []
        for name in (name for name in masks if name in gradients):
            pushes, rows = gradients[name].cpu()[masks[name]], self.passes.original[name][masks[name]].float()
            along = functional.cosine_similarity(pushes, rows, eps=1e-30).abs() > _PARALLEL
            if (pushes.any(1) & ~along).any():
                tied.append(name)
        if tied:
            text = f"Every sample trains all rows of {listed(tied)}, as in a tied output layer. So none was reset."
            self.notices.append(Notice("rows-tied", text))
        return {name: mask for name, mask in masks.items() if name not in tied}

    def _look(self, batch: Batch, lookups: _Lookups) -> None:
        """Run the step with new random numbers, so that crops and sampled negatives vary as in training."""
        lookups.calls = []
        self._looks += 1
        with suppress(_Enough):
            self.passes.scorer.watch(batch, lookups, seed=self._looks)

    def _lacking(self) -> int:
        """How many retained samples were trained on, and are not in the data."""
        lacking = np.setdiff1d(self.passes.record.seen.nonzero()[0], list(self.passes.excluded))
        for source in self.passes.sources:
            lacking = np.setdiff1d(lacking, source.present())
        return len(lacking)


def _without(masks: Masks, seen: Masks) -> Masks:
    """Tables that have no row left are dropped."""
    left = ((name, mask & ~seen[name]) for name, mask in masks.items())
    return {name: mask for name, mask in left if mask.any()}
