"""Rows of embedding tables that only the samples ever looked up: a person's own parameters, or a rare token's.

Subtraction shrinks such a row and keeps its direction, and no retained sample would ever move it again.
"""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_amnesia.errors import Notice
from lightning_amnesia.internals.attributes import keeping_attributes
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng
from lightning_amnesia.internals.trainers import prepare_batch
from lightning_amnesia.methods.restoring import tensors_at
from lightning_amnesia.requests.context import Context
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.loss import training_loss, without_trace
from lightning_amnesia.weights import parameters_of

Masks = dict[str, Tensor]  # by table: a bool for each row
_PARALLEL = 1 - 1e-4  # a cosine
_MOST_PASSES = 8  # over the data, where lookups are random; no more than training had


def tables_of(module: nn.Module, context: Context) -> dict[str, Tensor]:
    """The trained ones. The paper's formula leaves them to the subtraction."""
    manifest = context.transaction.manifest
    if (manifest.keep, manifest.attribution) == ("steps", "step"):
        return {}
    weights = {id(part.weight) for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag))}
    trained = context.run.trained()
    return {name: p for name, p in parameters_of(module).items() if id(p) in weights and name in trained}


def not_reset(tables: Iterable[str], cause: str) -> Notice:
    return Notice(
        "rows-not-reset",
        f"Rows of {listed(tables)} that only these samples used were not reset, and may still describe them: {cause} "
        "method='rewind' removes them.",
    )


class OwnRows:
    """Each table's rows, and the values that they go back to."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}
        self.notices: list[Notice] = []

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    @torch.no_grad()
    def reset(self, tensors: Mapping[str, Tensor], to: float | None = None) -> None:
        """In those of these flat or shaped tensors that are tables."""
        for name in self.rows.keys() & tensors.keys():
            table = tensors[name].view(-1, self.values[name].shape[1])
            table[self.rows[name].to(table.device)] = self.values[name].to(table) if to is None else to


def find_own_rows(loop: RequestLoop) -> OwnRows:
    found, tables = OwnRows(), tables_of(loop.module, loop.context)
    if not tables:
        return found
    search = _Search(loop, tables)
    try:
        with isolate_rng(loop.context.seed), without_trace(loop.module, loop.context.run):
            masks = search.run()
    except Exception as error:
        found.notices.append(not_reset(tables, f"training_step failed as we looked for them ({error!r})."))
        return found
    found.notices += search.notices
    for name, mask in masks.items():
        rows, first = mask.nonzero()[:, 0], search.initial().get(name)
        found.rows[name] = rows
        found.values[name] = loop.context.original[name].mean(0).expand(len(rows), -1) if first is None else first[rows]
    if guessed := [name for name in masks if name not in search.initial()]:
        text = (
            f"No restore point has the initial values of {listed(guessed)}, so the samples' own rows got the mean row."
        )
        found.notices.append(Notice("no-initial-values", text))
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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

    def __init__(self, loop: RequestLoop, tables: dict[str, Tensor]) -> None:
        self.loop, self.context, self.tables = loop, loop.context, tables
        self.notices: list[Notice] = []
        self._initial: dict[str, Tensor] | None = None

    def initial(self) -> dict[str, Tensor]:
        """No restore point that is left has met the samples, so in any of them their rows are as they began."""
        if self._initial is None:
            points = self.context.plan.route.points
            values = tensors_at(self.context, points[0]) if points else {}
            self._initial = {name: values[name] for name in self.tables if name in values}
        return self._initial

    def run(self) -> Masks:
        masks = self._of_the_samples()
        known = masks is not None
        retained = _Lookups(self.tables)
        masks = self._untied(self._moved() if masks is None else masks, retained)
        if opaque := sorted(retained.wholly - set(retained.calls)):
            self.notices.append(not_reset(opaque, "the step uses them whole, so we cannot see whose a row is."))
        masks = {name: mask for name, mask in masks.items() if name not in opaque}
        with evaluating(self.loop.module):
            varying = self._varying() if masks else set()
            masks = self._pass(masks, retained)
            for _ in range(min(self.context.run.epochs, _MOST_PASSES) - 1 if known else 0):
                masks = self._pass(masks, retained) if varying & masks.keys() else masks
        masks = _without(masks, self._on_any_rank(retained.seen))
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
        for batch in self.loop.every_retained_batch() if masks else ():
            self._look(batch, retained)
            if not (masks := _without(masks, retained.seen)):
                break
            if len(retained.calls) == len(set(retained.calls)) and not retained.stop_after:
                retained.stop_after = set(masks)  # a step looks each table up once
        return masks

    def _varying(self) -> set[str]:
        """Tables of which the same samples look up other rows each time, through random crops or negatives."""
        if self.loop.sources[0].pass_length() is None:  # a stream gives other samples each time
            return set()
        tries = _Lookups(self.tables), _Lookups(self.tables)
        for lookups in tries:
            self._look(next(self.loop.every_retained_batch()), lookups)
        return {name for name in self.tables if not torch.equal(tries[0].seen[name], tries[1].seen[name])}

    def _of_the_samples(self) -> Masks | None:
        """None if they have left the data, or a batch combines several loaders."""
        (source, *others), plan, lookups = self.loop.sources, self.context.plan, _Lookups(self.tables)
        missing = plan.numbers if others else source.gather(plan.numbers)
        everywhere = set.intersection(*self.loop.ranks.gather(set(missing.tolist())))
        if self.context.seen[list(everywhere)].any():
            return None
        numbers = np.setdiff1d(plan.numbers, missing).tolist()
        with evaluating(self.loop.module):
            try:
                for _, batch in source.batches_of(numbers):
                    self._look(batch, lookups)
            except Exception:
                if not self.context.fixed_batches:
                    raise
                for number in numbers:
                    self._look(source.repeated(number, self.context.batch_size), lookups)
        return self._on_any_rank(lookups.seen)

    def _moved(self) -> Masks:
        """Rows that some sample has trained. Weight decay alone keeps a row's direction."""
        masks = {}
        for name in self.tables:
            now, first = self.context.original[name].float(), self.initial().get(name)
            if first is None:
                self.notices.append(not_reset([name], "they have left the data, and there is no restore point."))
            else:
                turned = functional.cosine_similarity(now, first.float(), eps=1e-30) < _PARALLEL
                masks[name] = (now != first).any(1) & (turned | (now.shape[1] == 1))
        return masks

    def _untied(self, masks: Masks, lookups: _Lookups) -> Masks:
        """Every sample trains every row of a table that is also an output layer. A norm penalty does not count."""
        batches = self.loop.retained_batches(1)
        with keeping_attributes(self.loop.module), lookups:
            loss = training_loss(self.loop.module, copy.deepcopy(batches[0]), gradients=False)
        masks = _without(masks, lookups.seen)
        if not masks or loss is None or not loss.requires_grad:
            return masks
        gradients = torch.autograd.grad(loss, [self.tables[name] for name in masks], allow_unused=True)
        tied = []
        for (name, mask), gradient in zip(masks.items(), gradients, strict=True):
            if gradient is not None and not gradient.is_sparse:
                pushes, rows = gradient.cpu()[mask].float(), self.context.original[name][mask].float()
                along = functional.cosine_similarity(pushes, rows, eps=1e-30).abs() > _PARALLEL
                tied += [name] * bool((pushes.any(1) & ~along).any())
        self.notices += [not_reset(tied, "every sample trains them, as in a tied output layer.")] if tied else []
        return {name: mask for name, mask in masks.items() if name not in tied}

    def _look(self, batch: Any, lookups: _Lookups) -> None:
        batch, lookups.calls = prepare_batch(self.loop.trainer, batch), []
        with keeping_attributes(self.loop.module), suppress(_Enough), lookups:
            training_loss(self.loop.module, batch, gradients=False)

    def _on_any_rank(self, masks: Masks) -> Masks:
        parts = self.loop.ranks.gather(masks)
        return {name: torch.stack([part[name] for part in parts]).any(0) for name in masks}

    def _lacking(self) -> int:
        """How many retained samples were trained on, and are not in the data."""
        lacking = np.setdiff1d(self.context.seen.nonzero()[0], list(self.context.excluded))
        for source in self.loop.sources:
            lacking = np.setdiff1d(lacking, source.present())
        return len(lacking)


def _without(masks: Masks, seen: Masks) -> Masks:
    """Tables that have no row left are dropped."""
    left = ((name, mask & ~seen[name]) for name, mask in masks.items())
    return {name: mask for name, mask in left if mask.any()}
