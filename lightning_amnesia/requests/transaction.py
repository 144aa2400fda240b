"""One request, from the checked arguments to the receipt. If it fails before its commit, nothing has changed."""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amnesia.errors import AmnesiaWarning, Notice, RequestError, StoreError
from lightning_amnesia.internals.averaging import restart_averages
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.trainers import attached_trainer
from lightning_amnesia.methods.base import Method
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.requests import ledger, repeats
from lightning_amnesia.requests.check import judge
from lightning_amnesia.requests.checkpoint import checkpoint_of
from lightning_amnesia.requests.context import Context, Outcome
from lightning_amnesia.requests.entries import unlabelled_notices
from lightning_amnesia.requests.plan import (
    Plan,
    fitted_start_notices,
    make_plan,
    resolve,
    self_update_notices,
)
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store import manifest
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import KnownWeights, Manifest
from lightning_amnesia.store.people import barred_samples
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import now
from lightning_amnesia.training.data import sample_ids, validation_loaders
from lightning_amnesia.training.trainer import loggers_for
from lightning_amnesia.version import __version__
from lightning_amnesia.weights import load_tensors, parameters_of, tensors_of, weights_hash

_FAILED_CHECKS = ("low-coverage", "not-recovered", "partly-subtracted")
_READ_FIRST = ("index-", "roster-")  # the files that a plan is made from
_INEXACT = {"not-exact", "fitted-start"}
LOUD = (*_FAILED_CHECKS, "many-skipped", "fitted-start")  # these also become Python warnings


class Declined(RequestError):
    """`confirm` said no."""


@dataclass
class Attempt:
    """`writer` is None for a trial, and on every rank but the first."""

    request: Request
    method: Method
    store: DeltaStore
    writer: StoreWriter | None
    trainer: RequestTrainer | None
    together: bool  # every rank runs this
    scratch: str
    within_run: bool = False
    strict: bool = False  # it refuses where it would warn that its check has failed
    notices: Sequence[Notice] = ()  # for the receipt

    def serve(self) -> Receipt:
        began, request, store = time.perf_counter(), self.request, self.store
        store.check_files(
            but={file.name for file in store.manifest.live_files() if not file.name.startswith(_READ_FIRST)}
        )
        numbers, groups = resolve(store, request.samples, request.groups)
        given = weights_hash(parameters_of(request.model))
        if not self.method.exact and not all(p.isfinite().all() for p in parameters_of(request.model).values()):
            raise RequestError(
                "The model's weights are not finite: training diverged. Use a checkpoint from before that, or "
                "method='retrain'."
            )
        start = self._locate(given)
        fresh = repeats.unserved(store, numbers, self.method, request)
        if not len(fresh):
            ledger.recognise(store, request.model, given)
            return repeats.repeat(store, self.writer, request, numbers, groups)
        if self.trainer:
            self.request = request = replace(request, ids=sample_ids(request.model, request.data, request.ids, store))
        ignored = list(self.method.ignored(request, store.manifest))
        for notice in ignored:
            warnings.warn(AmnesiaWarning(notice.text, notice.code), stacklevel=4)
        plan = make_plan(store, fresh, groups, start)
        self.method.require(plan, request)
        discarded = self.method.discards(store, plan)
        store.check_files(but=discarded)
        context = self._context(plan, start)
        receipt = None
        try:
            outcome, receipt = self._run(context)
            failed = [text for code, text in receipt.notices if code in _FAILED_CHECKS]
            if self.strict and failed:
                raise RequestError(failed[0])
            receipt.warn(
                *ignored, *self.notices, *unlabelled_notices(store, request), *_moved_files(store, discarded, receipt)
            )
            receipt.seconds = round(time.perf_counter() - began, 3)
            ranks = Ranks(self.together)
            ranks.gather(None)  # nothing is erased while another rank may still be reading
            receipt = ranks.from_first(partial(self._commit, context, outcome, receipt))
        except BaseException:
            if not (self.writer and receipt and ledger.is_committed(store.path, receipt)):
                load_tensors(request.model, context.original)
                with suppress(StoreError):  # what is left is unnamed, and the next writer removes it
                    self.writer and self.writer.recover()
            raise
        if last := attached_trainer(request.model):
            restart_averages(last, request.model)
        return receipt

    def _locate(self, given: str) -> KnownWeights:
        content = self.store.manifest
        if self.method.from_scratch and self.request.model_factory:  # it only overwrites them, so any weights will do
            logger_step = content.known_weights[-1].logger_step if content.known_weights else 0
            return KnownWeights(given, content.head, len(content.requests), logger_step)
        return ledger.recognise(self.store, self.request.model, given)

    def _context(self, plan: Plan, start: KnownWeights) -> Context:
        request, store = self.request, self.store
        transaction = Transaction(store.path, manifest.load(store.path))
        transaction.continue_from(start)
        transaction.manifest.restore_points = list(plan.route.points)
        repairs = self.trainer and not self.method.exact
        own_seed = 0 if self.method.exact else int(start.weights_hash[:7], 16)  # the weights depend on the samples
        unvisited, known_safe = store.index.unvisited(store.registry.size), None
        if plan.groups or request.absent_groups or store.forgotten_groups:
            known_safe = np.ones(store.registry.size, dtype=bool)
            known_safe[unvisited] = False
            known_safe |= store.registry.groups.of_samples(store.registry.size) >= 0
        return Context(
            request=request,
            plan=plan,
            transaction=transaction,
            start=start,
            original=_backup(request.model, store.manifest, everything=self.method.from_scratch),
            excluded=barred_samples(store.path, store.manifest, store.registry).union(
                plan.numbers.tolist(), _absent(store, request)
            ),
            untrained=unvisited if repairs else np.arange(0),
            known_safe=known_safe,
            step_sizes=store.index.steps()[plan.lineage],
            seed=own_seed if request.seed is None else request.seed,
            loggers=loggers_for(request, self.trainer, store.manifest.training),
            scratch=self.scratch,
            earlier=store.receipts(),
            last_validation=validation_loaders(request.model),
            within_run=self.within_run,
        )

    def _run(self, context: Context) -> tuple[Outcome, Receipt]:
        model, metrics, first = self.request.model, self.request.metrics, context.start.logger_step
        measured = {"before": metrics.log_to(context.loggers, model, first)} if metrics else {}
        with isolate_rng(context.seed):
            outcome = self.method.run(context, self.trainer)
        if not all(parameter.isfinite().all() for parameter in parameters_of(model).values()):
            raise RequestError("The weights are no longer finite. Try a lower strength, or method='retrain'.")
        outcome.progress = outcome.progress._replace(logger_step=first + max(outcome.steps, 1))
        if metrics:
            measured["after"] = metrics.log_to(context.loggers, model, outcome.progress.logger_step)
        for logger in context.loggers:
            logger.finalize("success")
        return outcome, replace(self._receipt(context, outcome), metrics=measured)

    def _receipt(self, context: Context, outcome: Outcome) -> Receipt:
        request, store, plan = self.request, self.store, context.plan
        erased = self.method.erases(store, plan) if request.commit else ()
        snapshots = (outcome.transaction.manifest if request.commit else store.manifest).snapshots
        snapshots = [] if self.method.exact and request.commit else snapshots  # none of them met the samples
        holders, missing = ledger.holders(store, plan)
        if request.loaded_from and request.loaded_from not in (*holders, str(store.checkpoint)):
            holders.append(request.loaded_from)
        receipt = Receipt(
            number=None,
            time=now(),
            method=self.method.name,
            samples=plan.samples,
            groups=plan.groups,
            steps=[],
            total_steps=plan.total_steps,
            coverage=plan.coverage,
            batch_mates=0,
            strength=None,
            strength_reason="",
            repair_steps=outcome.steps,
            seconds=0.0,
            weights_before=context.start.weights_hash,
            weights_after=weights_hash(parameters_of(request.model)),
            remaining_rows=len(np.setdiff1d(plan.held, erased)),
            remaining_snapshots=[snapshot.name for snapshot in snapshots],
            remaining_checkpoints=holders,
            missing_checkpoints=missing,
            note=request.note,
            version=__version__,
            absent_samples=request.absent_samples,
            absent_groups=request.absent_groups,
        )
        receipt = replace(receipt, **outcome.details)
        receipt.warn(*outcome.notices, *judge(receipt.validation, request.tolerance, self.method.exact))
        receipt.warn(*fitted_start_notices(outcome.transaction.manifest.training))
        receipt.exact = self.method.exact and _INEXACT.isdisjoint(receipt.warning_codes)
        if not self.method.exact:
            receipt.warn(*self_update_notices(_self_updated(request.model, context)))
        if left := len(np.setdiff1d(store.lineage, plan.lineage)):
            text = f"These are not the newest weights: {left:,} later steps are not part of the result."
            receipt.warn(Notice("older-weights", text))
        return receipt

    def _commit(self, context: Context, outcome: Outcome, receipt: Receipt) -> Receipt:
        if self.request.confirm and not self.request.confirm(receipt):
            raise Declined("The request was not confirmed, so nothing changed.")
        if self.writer:
            checkpoint = checkpoint_of(context, self.trainer, outcome.progress, receipt)
            erase = self.method.erases(self.store, context.plan)
            ledger.commit(self.writer, outcome, checkpoint, receipt, erase, self.method.exact)
        return receipt


def _absent(store: DeltaStore, request: Request) -> list[int]:
    """Those that the store knows, though it never trained on them."""
    registry = store.registry
    members = [number for label in request.absent_groups for number in registry.groups.get(label, ())]
    return members + registry.numbers([key for key in request.absent_samples if key in registry]).tolist()


def _moved_files(store: DeltaStore, discarded: set[str], receipt: Receipt) -> Iterator[Notice]:
    live = (file.name for file in store.manifest.live_files() if file.name in discarded)
    if gone := [name for name in live if not (store.path / name).exists()] + receipt.missing_checkpoints:
        yield Notice(
            "moved-files",
            f"{listed(map(os.path.basename, gone), longest=None)} held the samples, and are no longer where they were "
            "written. If they were moved and not deleted, delete them where they are now.",
        )


def _backup(model: nn.Module, content: Manifest, everything: bool) -> dict[str, Tensor]:
    """Frozen parameters are spared the copy, where the store vouches that the module leaves them alone."""
    run = content.training
    changing = {name for _, name in content.slots} | run.self_updated.keys()
    everything = everything or not run.optimizers
    return {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in tensors_of(model).items()
        if everything or name in changing or tensor.requires_grad or name not in content.parameters
    }


def _self_updated(model: nn.Module, context: Context) -> dict[str, str | None]:
    """Those that recording noticed, and any that only this request shows to move without an optimiser."""
    trained = {name for _, name in context.transaction.manifest.slots}
    moved = [
        name
        for name, parameter in parameters_of(model).items()
        if name not in trained and name in context.original
        if not torch.equal(parameter.detach().to(context.original[name]), context.original[name])
    ]
    return dict.fromkeys(moved) | context.run.self_updated
