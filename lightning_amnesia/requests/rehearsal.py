"""Trying requests out on copies of the model, with enough random samples for an audit to tell."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaWarning, RequestError, StoreError
from lightning_amnesia.evaluation.auditor import Case, Results, conclude, score
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.observation import Outputs, device_for, hold
from lightning_amnesia.evaluation.report import AuditReport
from lightning_amnesia.evaluation.scoring import Setup, depends_on_batch
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.copying import copy_of
from lightning_amnesia.internals.frameworks import isolate_rng, namespace_of
from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.table import kind_of, options_of
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.ledger import recognise
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds, ids_or_column
from lightning_amnesia.samples.loaders import open_sources
from lightning_amnesia.samples.rebatching import Pool, concatenated, pool_of, size_of
from lightning_amnesia.samples.source import Selection, Source
from lightning_amnesia.store import rehearsals
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.people import barred_samples
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.text import counted
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.held_out import held_out
from lightning_amnesia.training.job import Data
from lightning_amnesia.training.validation import check_validation, first_loader, validation_data

_MOST_REQUESTS = 10  # by default; about one retraining in all
_RETAINED = 500  # samples that are audited beside the forgotten ones
_UNSEEN = 4000  # samples
_UNSEEN_BATCHES = 100  # if they cannot be batched anew
_HARM = {
    "retained": "A request made the model worse on retained samples",
    "validation": "A request made the model worse on unseen samples",
    "score": "A request lowered your own score",
}
_OURS = {"samples", "groups", "commit", "confirm", "metrics", "note", "record_unknown"}


@dataclass
class Rehearsal:
    """Each request starts from the given weights, so that none is helped by another's repair."""

    path: Path
    unlearn: Callable[..., Receipt]
    model: LightningModule
    data: Data | None
    validation: Data | None
    predict: Predict | None
    method: str | type[Method]
    progress: bool
    options: dict[str, Any]

    def run(self, count: int, size: int | None, seed: int) -> AuditReport:
        for name, value in (("count", count), ("size", 1 if size is None else size)):
            if type(value) is not int or value < 1:
                raise RequestError(f"`{name}` is {value!r}, which is not a number of samples. Pass 1 or more.")
        if ours := _OURS & self.options.keys():
            raise RequestError(f"A rehearsal chooses its own samples and commits nothing. Leave {min(ours)} out.")
        store = self.store = DeltaStore(self.path)
        start = recognise(store, self.model)
        on_cuda = store.manifest.training.device == "cuda" and torch.cuda.is_available()
        device = device_for(self.model, "cuda" if on_cuda else None)
        with isolate_rng(seed):
            source, seen = (
                self._open_data(),
                store.index.seen(lineage_of(store.manifest, start.serial), store.registry.size),
            )
            unseen = held_out(self._unseen(), source, self._barred, seen, [])
            if unseen is None:
                raise RequestError("All of `validation` has been forgotten. Pass other unseen samples.")
            forget, retain = self._choose(source, start.serial, count, np.random.default_rng(seed))
            self._setup = self._run_setup(source, device)
            sets, comparable = self._sets(source, forget, retain, unseen)
        size = size or max(store.registry.groups.typical_size(), math.ceil(len(forget) / _MOST_REQUESTS))
        requests = np.array_split(forget, math.ceil(len(forget) / size))
        samples, found = score(sets, {"original": self.model}, self.predict, False, False, self._setup)
        if len(found["original"]["forget"].loss) != len(forget):
            raise RequestError("A rehearsal needs one score for each sample. Pass a `predict` that gives that.")
        bar = tqdm(requests, "Rehearsing", unit="request", delay=1, disable=not self.progress)
        receipts, results = zip(*(self._try(numbers, sets) for numbers in bar), strict=True)
        case = Case(samples, {"model": _pooled(results, requests)} | found, 0.05, comparable)
        report = conclude(case, list(case.margin_trials()), self.model, [], failures=list(_harm(receipts)))
        return self._complete(report, list(receipts))

    def _open_data(self) -> Source:
        model, store, given = self.model, self.store, self.options.get("sample_ids")
        own = SampleIds(ids_or_column(given), self.options.get("ids_from_batch"))
        ids = finding.sample_ids(model, self.data, replace(own, check_data=self.options.get("check_data", True)), store)
        self.options |= {"sample_ids": ids.sample_ids, "ids_from_batch": ids.ids_from_batch}
        owner = self.data = finding.training_data(model, self.data, ids)
        lightning = namespace_of(model)
        loader = finding.training_loaders(model, owner, ids)
        self._is_set_up = finding.is_set_up(model, owner)
        combine = lightning.utilities.CombinedLoader
        barred = barred_samples(store.manifest, store.registry)
        selection = Selection(
            ids, Transaction(store.path, store.manifest), barred, np.arange(0), None, False, np.arange(0), []
        )
        source, *others = open_sources(loader if isinstance(loader, combine) else combine(loader), selection)
        if others:
            raise RequestError("A rehearsal scores single samples, so it needs a single loader.")
        self._barred, self._owner = barred, owner
        return source

    def _run_setup(self, source: Source, device: torch.device | None) -> Setup:
        precision = (self.options.get("trainer_kwargs") or {}).get("precision", self.store.manifest.training.precision)
        datamodule = self._owner if finding.is_datamodule(self._owner) else None
        with isolate_rng(0, source.original):
            size = getattr(source.original, "batch_size", None) or size_of(next(iter(source.original), None))
        return Setup.of(self.model, datamodule=datamodule, precision=precision, batch_size=size, device=device)

    def _sets(
        self, source: Source, forget: np.ndarray, retain: np.ndarray, unseen: Iterable[Batch]
    ) -> tuple[dict[str, list[Batch]], bool]:
        """In whole batches of the run's size where the data allows, and whether their scores can be compared."""

        def pool(numbers: np.ndarray) -> Pool:
            return Pool(len(numbers), lambda places: concatenated(own_batches(numbers[places])))

        def own_batches(numbers: np.ndarray) -> list[Batch]:
            return [batch for _, batch in source.batches_of(numbers.tolist())]

        with isolate_rng(0, unseen):
            probes = pool_of(unseen, _UNSEEN)
        if probes and self._setup.batch_size:
            size = min(self._setup.batch_size, probes.count, len(forget) + len(retain))
            whole = {
                "forget": list(pool(np.concatenate([forget, retain])).batches(size, len(forget))),
                "retain": list(pool(np.concatenate([retain, forget])).batches(size, len(retain))),
                "unseen": list(probes.batches(size)),
            }
            if all(held.batch is not None for batches in whole.values() for held in batches):
                return whole, True
        sets = {"forget": own_batches(forget), "retain": own_batches(retain)}
        sets["unseen"] = hold("validation", islice(unseen, _UNSEEN_BATCHES))
        firsts = [batch for batches in sets.values() for batch in batches[:1]]
        return sets, not depends_on_batch(firsts, self.model, self.predict, self._setup)

    def _unseen(self) -> Iterable[Batch]:
        check_validation(self.validation)
        last = trainers.attached_trainer(self.model)
        owners = self._owner, last and trainers.datamodule_of(last)
        found = validation_data(self.validation, owners, finding.validation_loaders(self.model), self.model)
        self.validation = first_loader(found)
        if self.validation is None:
            raise RequestError("A rehearsal audits against unseen samples. Pass a loader of them as `validation`.")
        return self.validation

    def _choose(
        self, source: Source, head: int, count: int, chance: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Samples to forget and to keep, among those that were trained on and are in the data."""
        store, registry = self.store, self.store.registry
        trained = store.index.seen(lineage_of(store.manifest, head), registry.size)
        trained[list(self._barred)] = False
        pool = chance.permutation(np.flatnonzero(trained))
        pool = pool[np.isin(pool, source.present())] if source.pass_length() is not None else pool
        any_sample = registry.watch_all or store.manifest.keeps_snapshots or kind_of(self.method) is not Amnesiac
        servable = np.isin(pool, list(registry.watched)) | any_sample
        forget = pool[servable][: min(count, len(pool) // 2)]
        retain = pool[~np.isin(pool, forget)][:_RETAINED]
        missing = source.gather(np.concatenate([forget, retain]))
        forget, retain = (numbers[~np.isin(numbers, missing)] for numbers in (forget, retain))
        if not len(forget) or not len(retain):
            raise RequestError("`data` holds too few samples that were trained on. Pass the training data.")
        return forget, retain

    def _try(self, numbers: np.ndarray, sets: dict[str, list[Batch]]) -> tuple[Receipt, Results]:
        model = copy_of(self.model)
        options = self.options | {"data": self.data, "validation": self.validation, "commit": False, "progress": False}
        options |= {"predict": self.predict} if "predict" in options_of(self.method) else {}
        if self.method != "auto":  # which chooses by the checks. Otherwise `tolerance` would make a trial raise
            options["accept"] = checks.NAMES
        with warnings.catch_warnings(), ExitStack() as stack:
            if self._is_set_up and finding.is_datamodule(self.data):  # a second `setup` might split it anew
                stack.enter_context(request_fit.skipping_setup(self.data))
            warnings.simplefilter("ignore", AmnesiaWarning)  # the report counts them
            receipt = self.unlearn(model, self.store.registry.ids(numbers.tolist()), method=self.method, **options)
        return receipt, score(sets, {"model": model}, self.predict, False, False, self._setup)[1]["model"]

    def _complete(self, report: AuditReport, receipts: list[Receipt]) -> AuditReport:
        before, after = report.controls["loss"], report.attacks["loss"].auc
        share = statistics.fmean(receipt.repair_steps / max(receipt.total_steps, 1) for receipt in receipts)
        summary = {
            "method": kind_of(self.method).name,
            "options": {
                key: float(self.options[key])
                for key in ("repair", "strength", "fade")
                if self.options.get(key) is not None
            },
            "time": report.time,
            "weights_hash": report.weights_hash,
            "verdict": report.verdict.value,
            "samples": report.sizes["forget"],
            "requests": len(receipts),
            "auc_before": [before.value, before.low, before.high],
            "auc_after": [after.value, after.low, after.high],
            "loss_before": report.performance["original"]["unseen_loss"],
            "loss_after": report.performance["model"]["unseen_loss"],
            "share_of_steps": share,
            "failed_checks": dict(Counter(name for receipt in receipts for name in checks.failed(receipt))),
            "seconds": statistics.fmean(receipt.seconds for receipt in receipts),
        }
        notes = [
            f"{counted(report.sizes['forget'], 'random sample')} were forgotten in "
            f"{counted(len(receipts), 'request')}, "
            f"each on a copy of the weights. Their membership AUC went from {before} to {after}, and the validation "
            f"loss from {summary['loss_before']:.4g} to {summary['loss_after']:.4g}.",
            f"A request took {summary['seconds']:.1f} s, and {share:.0%} as many steps as the store has recorded.",
            "Random samples are typical ones. Outliers and mislabelled samples are harder to forget.",
        ]
        codes = Counter(code for receipt in receipts for code in set(receipt.warning_codes))
        notes += [f"{counted(times, 'request')} gave the warning `{code}`." for code, times in codes.items()]
        try:
            rehearsals.add(self.store.path, summary)
        except StoreError as error:
            notes.append(f"Certificates cannot cite this rehearsal: {error}")
        found = [receipt.change.checks for receipt in receipts]
        return replace(report, title="Unlearning rehearsal", notes=notes, rehearsal=summary, checks=found)


def _harm(receipts: tuple[Receipt, ...]) -> Iterator[str]:
    """A failed `forgetting` check is only reported: the audit measures that on more samples."""
    for name, harm in _HARM.items():
        if failed := [receipt.change.checks[name] for receipt in receipts if name in checks.failed(receipt)]:
            yield (
                f"{harm}: the check `{name}` failed in {len(failed)} of {counted(len(receipts), 'request')}. "
                f"In the first: {failed[0].reason}."
            )


def _pooled(results: tuple[Results, ...], requests: list[np.ndarray]) -> Results:
    """A forgotten sample is scored by its own request's model, and the other sets by the same mixture of models."""
    owners = np.repeat(np.arange(len(requests)), [len(numbers) for numbers in requests])
    pooled = {}
    for name, outputs in results[0].items():
        rows = np.arange(len(outputs.loss))
        chosen = owners if name == "forget" else np.resize(np.random.default_rng(0).permutation(owners), len(rows))
        columns = ([getattr(found[name], entry.name) for found in results] for entry in fields(Outputs))
        pooled[name] = Outputs(*(None if each[0] is None else np.stack(each)[chosen, rows] for each in columns))  # type: ignore[arg-type]
    return pooled
