"""Unlearner: the front door for deletion requests."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import (
    AmnesiaError,
    AmnesiaWarning,
    DamagedStoreError,
    Notice,
    RequestError,
    StoreBusyError,
    as_request_error,
)
from lightning_amnesia.methods import METHODS, Method
from lightning_amnesia.requests import auto, entries
from lightning_amnesia.requests.plan import Plan, make_plan, resolve
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store import manifest
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import as_ids, as_selection
from lightning_amnesia.store.manifest import Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.writer import StoreWriter

if TYPE_CHECKING:
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics
    from lightning_amnesia.evaluation.report import AuditReport


class Unlearner:
    """Takes samples out of a model that was trained with `AmnesiacCallback(path)`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        manifest.load(self.path)

    def plan(self, samples: Any = (), *, groups: Any = (), model: Any = None, method: str = "amnesiac") -> Plan:
        """What a request would take, for the newest weights or for `model`'s, by each method. Changes nothing.

        If `method` cannot serve the samples this raises, as `unlearn` would, and names the methods that can.
        """
        _check_method(method)
        store = DeltaStore(self.path)
        samples, groups = as_selection(samples, "samples"), as_selection(groups, "groups")
        return store.steadily(partial(self._plan, store, samples, groups, model, method))

    def _plan(self, store: DeltaStore, samples: Any, groups: Any, model: Any, method: str) -> Plan:
        start = None
        if model is not None:
            from lightning_amnesia.requests.ledger import recognise
            from lightning_amnesia.weights import parameters_of, weights_hash

            start = recognise(store, model, weights_hash(parameters_of(model)))
        plan = make_plan(store, *resolve(store, samples, groups), start)
        if method in METHODS:
            METHODS[method].require(plan, None)
        return plan

    def unlearn(
        self,
        model: Any,
        samples: Any = (),
        *,
        groups: Any = (),
        data: Any = None,
        method: str = "amnesiac",
        repair: float | None = None,
        strength: float | None = None,
        sample_ids: Any = None,
        metrics: "ForgettingMetrics | None" = None,
        trainer_kwargs: dict[str, Any] | None = None,
        commit: bool = True,
        ids_from_batch: str | int | Callable[[Any], Any] | None = None,
        model_factory: Callable[[], Any] | None = None,
        copies: int | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
        seed: int | None = None,
        progress: bool = True,
        check_data: bool = True,
        loaded_from: str | os.PathLike[str] | None = None,
        fade: float | None = None,
        validation: Any = None,
        tolerance: float | None = None,
        confirm: Callable[[Receipt], bool] | None = None,
        note: str | None = None,
        record_unknown: bool = False,
    ) -> Receipt:
        """Change `model` in place. If this fails or is interrupted before its commit, model and store are as they were.

        Args:
            model: the LightningModule, with weights that the recorded run or the last request left.
            samples: the ids to forget.
            groups: group labels to forget.
            data: the training DataLoader or LightningDataModule; we leave the forgotten samples out.
            method: "amnesiac", "rewind", "retrain", "relabel" or "finetune"; "auto" chooses among the first three.
            repair: the fraction of the training steps to train on for; 0 only subtracts; None is ours to choose.
            strength: the fraction of the recorded sum to subtract; None is ours to choose.
            sample_ids: the ids of `data`'s rows as they are today.
            metrics: a ForgettingMetrics, run before, during and after.
            trainer_kwargs: options for the request's Trainer: devices, logger, ...
            commit: False changes the model and leaves the store as it is.
            ids_from_batch: as for AmnesiacCallback; needed only if that was a function.
            model_factory: for "retrain": makes the model as it was before training; by default we restore that.
            copies: for "relabel": how often each sample is shown with a wrong label.
            predict: for "relabel": `predict(model, batch)` gives (logits, labels) if the model's forward does not.
            seed: for shuffling and dropout; by default it follows from the weights, or is 0 for exact methods.
            progress: False hides the progress bars.
            check_data: False skips comparing rows of `data` with those that were trained on.
            loaded_from: the checkpoint that `model` came from, for the receipt's list of files to delete.
            fade: how far to pull the weights towards the anchor, an early model; 0 is not at all; None is ours to
                choose, and 0 if `strength` is given.
            validation: unseen data; by default the DataModule's, the last Trainer's or the model's.
            tolerance: refuse, changing nothing, if the validation loss ends higher by more than this fraction.
            confirm: gets the receipt just before the commit, and returns whether to go ahead.
            note: text for the receipt and the certificate, such as a ticket's number.
            record_unknown: True records samples and groups that were never trained on as such, and serves the rest.
        """
        from lightning_amnesia.requests.transaction import LOUD
        from lightning_amnesia.samples.ids import SampleIds
        from lightning_amnesia.training.validation import check_validation

        _check_method(method)
        given_ids = None if sample_ids is None else as_ids(sample_ids, "sample_ids")
        request = Request(
            model=_checked(model),
            samples=as_selection(samples, "samples"),
            groups=as_selection(groups, "groups"),
            data=data,
            ids=SampleIds(given_ids, ids_from_batch, check_data=check_data),
            repair=repair,
            strength=strength,
            fade=fade,
            model_factory=model_factory,
            copies=copies,
            predict=predict,
            metrics=metrics,
            trainer_kwargs=dict(trainer_kwargs or {}),
            commit=commit,
            seed=seed,
            progress=progress,
            loaded_from=None if loaded_from is None else os.path.abspath(loaded_from),
            validation=validation,
            tolerance=tolerance,
            confirm=confirm,
            note=note,
        )
        if record_unknown:
            request = entries.without_absent(DeltaStore(self.path), request)
            if (request.absent_samples or request.absent_groups) and not (request.samples or request.groups):
                return entries.record_absence(self.path, request, method)
        check_validation(validation)
        try:
            receipt = self._serve(request, METHODS[method]) if method in METHODS else self._choose(request)
        except (AmnesiaError, Warning):  # a warning, if the caller has made those errors
            raise
        except Exception as error:
            raise as_request_error(error) from error
        for code, text in receipt.notices:
            if code in LOUD and not receipt.repeated:
                warnings.warn(AmnesiaWarning(text, code), stacklevel=2)
        return receipt

    def rehearse(
        self,
        model: Any,
        *,
        data: Any,
        validation: Any = None,
        count: int = 200,
        size: int | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
        seed: int = 0,
        progress: bool = True,
        **options: Any,
    ) -> "AuditReport":
        """Forget random retained samples on copies of `model`, and audit them. Model and history stay as they are.

        Args:
            data: as for `unlearn`.
            validation: unseen samples like the training data; by default found as `unlearn` finds them.
            count: how many samples to forget in all.
            size: how many in each request; by default a typical group's, but enough for at most ten requests.
            predict: as for `audit`.
            options: for `unlearn`, such as `method`, `sample_ids` or `trainer_kwargs`.
        """
        from lightning_amnesia.requests.rehearsal import Rehearsal

        rehearsal = Rehearsal(self, _checked(model), data, validation, predict, progress, options)
        return rehearsal.run(count, size, seed)

    def certificate(self, path: str | os.PathLike[str], samples: Any = (), *, group: Any = None) -> Path:
        """Write a self-contained page on what was done for one person: a group, or some samples."""
        from lightning_amnesia.requests.certificate import write_certificate

        groups = as_selection(group, "group")
        return write_certificate(DeltaStore(self.path), as_selection(samples, "samples"), groups, path)

    def readmit(self, groups: Any, *, note: str | None = None) -> Entry:
        """Let forgotten groups' new samples be trained on again. Those that were forgotten stay out."""
        return entries.amend(self.path, partial(entries.readmit, groups=as_selection(groups, "groups"), note=note))

    def record_deletion(self, *, note: str | None = None) -> Entry:
        """Put on record that the checkpoints on all receipts so far are deleted. Refuses if one is still there."""
        return entries.amend(self.path, partial(entries.record_deletion, note=note))

    def _choose(self, request: Request) -> Receipt:
        """A method that refuses has changed nothing, so the next can start from the same weights."""
        from lightning_amnesia.requests.transaction import Declined

        plan = self.plan(request.samples, groups=request.groups, model=request.model, method=auto.AUTO)
        candidates, notices = auto.candidates(plan, request), list[Notice]()
        for method, own in candidates:
            method.check(own)
        for method, own in candidates:
            try:
                return self._serve(own, method, method is not candidates[-1][0] and not method.exact, notices)
            except Declined:
                raise
            except RequestError as error:
                if len(candidates) == 1:
                    raise
                notices.append(Notice("fell-back", f"method={method.name!r} did not serve: {error}"))
        raise RequestError("\n".join(["Nothing has changed.", *(notice.text for notice in notices)]))

    def _serve(self, request: Request, method: Method, strict: bool = False, notices: Sequence[Notice] = ()) -> Receipt:
        method.check(request)
        attempt = partial(self._attempt, request, method, strict, notices)
        try:
            return attempt(within_run=False)
        except IndexError as error:  # a module may keep a table with an entry for each of the run's steps
            if method.exact:
                raise
            with suppress(Exception):
                return attempt(within_run=True)
            raise error

    def _attempt(
        self, request: Request, method: Method, strict: bool, notices: Sequence[Notice], within_run: bool
    ) -> Receipt:
        from lightning_amnesia.recording.ranks import Ranks
        from lightning_amnesia.requests.transaction import Attempt
        from lightning_amnesia.training.trainer import make_trainer, runs_on_every_rank

        content = manifest.load(self.path)
        with ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="amnesia-", ignore_cleanup_errors=True))
            trainer = writer = None
            if method.trains(request, content):
                trainer = make_trainer(request, content.training, method.from_scratch, scratch)
            together = runs_on_every_rank(trainer, request.trainer_kwargs)
            first = not together or (trainer.is_global_zero if trainer else Ranks(True).rank == 0)
            if request.commit and first:
                writer = stack.enter_context(closing(StoreWriter(self.path)))
                writer.recover()
            store = DeltaStore(self.path)
            stack.enter_context(_unless_overtaken(store, writer))
            return Attempt(
                request, method, store, writer, trainer, together, scratch, within_run, strict, notices
            ).serve()


@contextmanager
def _unless_overtaken(store: DeltaStore, writer: StoreWriter | None) -> Iterator[None]:
    """A trial holds no lock, so a writer may erase what it is about to read."""
    try:
        yield
    except DamagedStoreError as error:
        if writer or (store.manifest.erasing is None and manifest.load(store.path).commits == store.manifest.commits):
            raise
        raise StoreBusyError(f"Another writer changed the store {store.path} during this trial. Try again.") from error


def _check_method(method: Any) -> None:
    names = [*METHODS, auto.AUTO]
    if not isinstance(method, str) or method not in names:
        raise RequestError(f"method={method!r} is unknown. Choose from {', '.join(map(repr, names))}.")


def _checked(model: Any) -> Any:
    from torch import nn

    from lightning_amnesia.internals.tensors import uncompiled
    from lightning_amnesia.weights import is_sharded

    if not isinstance(model, nn.Module):
        raise RequestError(f"`model` is a {type(model).__name__}. Pass the LightningModule; load a checkpoint first.")
    if any(map(is_sharded, model.parameters())):
        raise RequestError(
            "The model is sharded. Load its checkpoint into a whole model in one process, and pass that."
        )
    return uncompiled(model)
