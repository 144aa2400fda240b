"""Trying requests out on copies of the model, with enough random samples for an audit to reach a verdict."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from tqdm.auto import tqdm

from lightning_amnesia.audits.audit_data import RETAINED, AuditData
from lightning_amnesia.audits.case import Case
from lightning_amnesia.audits.observation import Outputs, Results, observe_sets
from lightning_amnesia.audits.report import AuditReport
from lightning_amnesia.errors import AmnesiaWarning, RequestError, StoreError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.internals import request_fit
from lightning_amnesia.internals.copying import copy_of
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.table import kind_of, options_of
from lightning_amnesia.requests import checks
from lightning_amnesia.requests.ledger import recognise
from lightning_amnesia.samples.ids import SampleIds, ids_or_column
from lightning_amnesia.store import rehearsals
from lightning_amnesia.store.history import lineage_of
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.text import counted
from lightning_amnesia.training import data as finding

_MOST_REQUESTS = 10  # unless `size` is given
_HARMS = {  # by the check that failed
    "retained": "A request made the model worse on retained samples",
    "validation": "A request made the model worse on unseen samples",
    "score": "A request lowered your own score",
}
_REFUSED_OPTIONS = {"samples", "groups", "commit", "confirm", "metrics", "note", "record_unknown", "tickets"}


@dataclass
class Rehearsal:
    """Serves requests for random samples, and audits the results. The fields are the arguments of `rehearse`.

    Each request starts from a copy of the given weights, so that none is helped by another.
    """

    path: Path
    unlearn: Callable[..., Receipt]
    model: LightningModule
    data: Data | None
    validation: Data | None
    predict: Predict | None
    method: str | type[Method]
    progress: bool
    options: dict[str, Any]  # keyword arguments of `unlearn`

    def run(self, count: int, size: int | None, seed: int) -> AuditReport:
        """Forget `count` samples in requests of `size`, save a summary in the store, and return the report."""
        self._check_arguments(count, size)
        store = DeltaStore(self.path)
        start = recognise(store, self.model)
        ids = SampleIds(
            ids_or_column(self.options.get("sample_ids")),
            self.options.get("ids_from_batch"),
            check_data=self.options.get("check_data", True),
        )
        trainer_kwargs = self.options.get("trainer_kwargs") or {}
        with isolate_rng(seed):
            data = AuditData(store, self.model, self.data, self.validation, ids)
            seen = store.index.seen(lineage_of(store.manifest, start.serial), store.registry.size)
            unseen = data.unseen(seen)
            forget, retain = self._choose_samples(data, data.trained(seen, np.random.default_rng(seed)), count)
            setup = data.setup(trainer_kwargs.get("precision"))
            sets, comparable = data.sets(forget, retain, unseen, setup, self.predict)
        samples, before = observe_sets(sets, {"original": self.model}, self.predict, setup)
        if len(before["original"]["forget"].loss) != len(forget):
            raise RequestError("A rehearsal needs one score for each sample. Pass a `predict` that gives that.")

        size = size or max(store.registry.groups.typical_size(), math.ceil(len(forget) / _MOST_REQUESTS))
        requests = np.array_split(forget, math.ceil(len(forget) / size))
        receipts, results = [], []
        for numbers in tqdm(requests, "Rehearsing", unit="request", delay=1, disable=not self.progress):
            copy = copy_of(self.model)
            receipts.append(self._unlearn_copy(copy, data, numbers))
            _, after = observe_sets(sets, {"model": copy}, self.predict, setup)
            results.append(after["model"])
            del copy  # before the next is made

        case = Case(samples, {"model": _pooled(results, requests), **before}, alpha=0.05, comparable=comparable)
        report = case.report(self.model, "Unlearning rehearsal", failures=list(_harms(receipts)))
        summary = self._summary(report, receipts)
        notes = _notes(report, receipts)
        try:
            rehearsals.add(store.path, summary)
        except StoreError as error:
            notes.append(f"Certificates cannot cite this rehearsal: {error}")
        return replace(report, notes=notes, rehearsal=summary, checks=[receipt.change.checks for receipt in receipts])

    def _check_arguments(self, count: int, size: int | None) -> None:
        for name, value in (("count", count), ("size", 1 if size is None else size)):
            if type(value) is not int or value < 1:
                raise RequestError(f"`{name}` is {value!r}, which is not a number of samples. Pass 1 or more.")
        if refused := _REFUSED_OPTIONS & self.options.keys():
            raise RequestError(f"A rehearsal chooses its own samples and commits nothing. Leave {min(refused)} out.")

    def _choose_samples(self, data: AuditData, pool: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of samples to forget and of samples to keep, from a shuffled pool."""
        store = data.store
        servable = pool
        if kind_of(self.method) is Amnesiac and not store.registry.watch_all and not store.manifest.keeps_snapshots:
            servable = pool[np.isin(pool, list(store.registry.watched))]
        forget = servable[: min(count, len(pool) // 2)]
        forget, retain = data.gathered(forget, pool[~np.isin(pool, forget)][:RETAINED])
        if not len(forget) or not len(retain):
            raise RequestError("`data` holds too few samples that were trained on. Pass the training data.")
        return forget, retain

    def _unlearn_copy(self, copy: LightningModule, data: AuditData, numbers: np.ndarray) -> Receipt:
        options = self.options | {
            "data": data.owner,
            "validation": data.validation,
            "sample_ids": data.ids.sample_ids,
            "ids_from_batch": data.ids.ids_from_batch,
            "commit": False,
            "progress": False,
        }
        if "predict" in options_of(self.method):
            options["predict"] = self.predict
        if self.method != "auto":  # a failed check belongs in the report, but "auto" needs it to choose a method
            options["accept"] = checks.NAMES
        with warnings.catch_warnings(), ExitStack() as stack:
            if data.is_set_up and finding.is_datamodule(data.owner):  # a second `setup` might split the data otherwise
                stack.enter_context(request_fit.skipping_setup(data.owner))
            warnings.simplefilter("ignore", AmnesiaWarning)  # the report counts them
            return self.unlearn(copy, data.store.registry.ids(numbers.tolist()), method=self.method, **options)

    def _summary(self, report: AuditReport, receipts: list[Receipt]) -> dict[str, object]:
        """Return the record that the store keeps, for certificates to cite."""
        before = report.controls["loss"]
        after = report.attacks["loss"].auc
        return {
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
            "share_of_steps": _share_of_steps(receipts),
            "failed_checks": dict(Counter(name for receipt in receipts for name in checks.failed(receipt))),
            "seconds": statistics.fmean(receipt.seconds for receipt in receipts),
        }


def _share_of_steps(receipts: list[Receipt]) -> float:
    """Return the mean number of steps that a request trained for, as a share of the recorded steps."""
    return statistics.fmean(receipt.repair_steps / max(receipt.total_steps, 1) for receipt in receipts)


def _notes(report: AuditReport, receipts: list[Receipt]) -> list[str]:
    loss_before = report.performance["original"]["unseen_loss"]
    loss_after = report.performance["model"]["unseen_loss"]
    seconds = statistics.fmean(receipt.seconds for receipt in receipts)
    share = _share_of_steps(receipts)
    trained = f"for {share:.0%} as many steps as the store has recorded" if share else "nothing"
    codes = Counter(code for receipt in receipts for code in set(receipt.warning_codes))
    return [
        f"{counted(report.sizes['forget'], 'random sample')} were forgotten in {counted(len(receipts), 'request')}, "
        f"each on a copy of the weights. Their membership AUC went from {report.controls['loss']} to "
        f"{report.attacks['loss'].auc}, and the validation loss from {loss_before:.4g} to {loss_after:.4g}.",
        f"A request took {seconds:.1f} s, and trained {trained}.",
        "Random samples are typical ones. Outliers and mislabelled samples are harder to forget.",
        *(f"{counted(times, 'request')} gave the warning `{code}`." for code, times in codes.items()),
    ]


def _harms(receipts: list[Receipt]) -> Iterator[str]:
    """Yield a sentence for each check of harm that failed. The audit itself measures forgetting, on more samples."""
    for name, harm in _HARMS.items():
        if failed := [receipt.change.checks[name] for receipt in receipts if name in checks.failed(receipt)]:
            yield (
                f"{harm}: the check `{name}` failed in {len(failed)} of {counted(len(receipts), 'request')}. "
                f"In the first: {failed[0].reason}."
            )


def _pooled(results: list[Results], requests: list[np.ndarray]) -> Results:
    """Merge the results of the requests' models into those of one model.

    A forgotten sample gets the scores from its own request, and the other sets get the same mixture of requests.
    """
    own_request = np.repeat(np.arange(len(requests)), [len(numbers) for numbers in requests])
    pooled = {}
    for name, first in results[0].items():
        rows = np.arange(len(first.loss))
        chosen = own_request
        if name != "forget":
            chosen = np.resize(np.random.default_rng(0).permutation(own_request), len(rows))
        columns = {}
        for column, values in vars(first).items():
            if values is not None:
                columns[column] = np.stack([getattr(each[name], column) for each in results])[chosen, rows]
        pooled[name] = Outputs(**columns)
    return pooled
