"""Trying requests out on copies of the model, with enough random samples for an audit to tell."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from tqdm.auto import tqdm

from lightning_amnesia.audits.audit_data import RETAINED, AuditData
from lightning_amnesia.audits.auditor import Case, Results, conclude, score
from lightning_amnesia.audits.observation import Outputs
from lightning_amnesia.audits.report import AuditReport
from lightning_amnesia.errors import AmnesiaWarning, RequestError, StoreError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.internals import request_fit
from lightning_amnesia.internals.copying import copy_of
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.table import kind_of, options_of
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.ledger import recognise
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds, ids_or_column
from lightning_amnesia.store import rehearsals
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.text import counted
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.job import Data

_MOST_REQUESTS = 10  # by default
_HARM = {
    "retained": "A request made the model worse on retained samples",
    "validation": "A request made the model worse on unseen samples",
    "score": "A request lowered your own score",
}
_OURS = {"samples", "groups", "commit", "confirm", "metrics", "note", "record_unknown", "tickets"}


@dataclass
class Rehearsal:
    """Each request starts from the given weights, so that none is helped by another."""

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
        given = ids_or_column(self.options.get("sample_ids")), self.options.get("ids_from_batch")
        with isolate_rng(seed):
            ids = SampleIds(*given, check_data=self.options.get("check_data", True))
            found_data = self._data = AuditData(store, self.model, self.data, self.validation, ids)
            seen = store.index.seen(lineage_of(store.manifest, start.serial), store.registry.size)
            unseen = found_data.unseen(seen)
            forget, retain = self._choose(found_data.trained(seen, np.random.default_rng(seed)), count)
            self._setup = found_data.setup((self.options.get("trainer_kwargs") or {}).get("precision"))
            sets, comparable = found_data.sets(forget, retain, unseen, self._setup, self.predict)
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

    def _choose(self, pool: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples to forget and to keep."""
        store, registry = self.store, self.store.registry
        any_sample = registry.watch_all or store.manifest.keeps_snapshots or kind_of(self.method) is not Amnesiac
        servable = np.isin(pool, list(registry.watched)) | any_sample
        forget = pool[servable][: min(count, len(pool) // 2)]
        forget, retain = self._data.gathered(forget, pool[~np.isin(pool, forget)][:RETAINED])
        if not len(forget) or not len(retain):
            raise RequestError("`data` holds too few samples that were trained on. Pass the training data.")
        return forget, retain

    def _try(self, numbers: np.ndarray, sets: dict[str, list[Batch]]) -> tuple[Receipt, Results]:
        model, data = copy_of(self.model), self._data
        options = self.options | {"data": data.owner, "validation": data.validation, "commit": False, "progress": False}
        options |= {"sample_ids": data.ids.sample_ids, "ids_from_batch": data.ids.ids_from_batch}
        options |= {"predict": self.predict} if "predict" in options_of(self.method) else {}
        if self.method != "auto":  # which chooses by the checks. Otherwise `tolerance` would make a trial raise
            options["accept"] = checks.NAMES
        with warnings.catch_warnings(), ExitStack() as stack:
            if data.is_set_up and finding.is_datamodule(data.owner):  # a second `setup` might split it anew
                stack.enter_context(request_fit.skipping_setup(data.owner))
            warnings.simplefilter("ignore", AmnesiaWarning)  # the report counts them
            receipt = self.unlearn(model, self.store.registry.ids(numbers.tolist()), method=self.method, **options)
        return receipt, score(sets, {"model": model}, self.predict, False, False, self._setup)[1]["model"]

    def _complete(self, report: AuditReport, receipts: list[Receipt]) -> AuditReport:
        before, after = report.controls["loss"], report.attacks["loss"].auc
        share = statistics.fmean(receipt.repair_steps / max(receipt.total_steps, 1) for receipt in receipts)
        trained = f"for {share:.0%} as many steps as the store has recorded" if share else "nothing"
        summary = {
            "method": kind_of(self.method).name,
            "served_by": sorted({receipt.method for receipt in receipts}),
            "options": receipts[0].options,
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
            f"A request took {summary['seconds']:.1f} s, and trained {trained}.",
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
