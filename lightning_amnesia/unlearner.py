"""Unlearner: the front door for deletion requests."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import AmnesiaError, AmnesiaWarning, RequestError
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.table import make_method
from lightning_amnesia.requests import checks, entries, removal
from lightning_amnesia.requests.names import LIKE_NAMES, like_names, like_names_text, resolve
from lightning_amnesia.requests.plan import Plan, make_plan
from lightning_amnesia.requests.tickets import Tickets, tickets_of
from lightning_amnesia.store import manifest, saved
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.footprint import find_footprint
from lightning_amnesia.store.ids import Id, Ids, as_selection
from lightning_amnesia.store.manifest import Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.training import unmeasurable

if TYPE_CHECKING:  # what needs torch is imported where it is used, so that `amnesia plan` starts without it
    from lightning.pytorch import LightningModule
    from torch import nn
    from torch.optim import Optimizer

    from lightning_amnesia.audits.report import AuditReport
    from lightning_amnesia.evaluation.batches import Predict
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics
    from lightning_amnesia.internals.trainers import Data
    from lightning_amnesia.samples.ids import IdsFromBatch
    from lightning_amnesia.training.plain import Loss

_MOST_ROWS = 1000  # that a plan shows


class Unlearner:
    """Takes samples out of a model that was trained with `AmnesiacCallback(path)`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        manifest.load(self.path)

    @classmethod
    def adopt(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        data: Data | None,
        loss: Loss | None = None,
        steps: int | None = None,
        sample_ids: Ids | None = None,
        groups: Ids | Mapping[Id, Id] | None = None,
        checkpoints: Iterable[str | os.PathLike[str]] = (),
        model_factory: Callable[[], nn.Module] | None = None,
        optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        ids_from_batch: IdsFromBatch | None = None,
        deletions: str | os.PathLike[str] | None = None,
        check_data: bool = True,
        trainer_kwargs: dict[str, Any] | None = None,
    ) -> Unlearner:
        """Make a store for a model that was trained without the callback. The model stays as it is.

        Args:
            path: the new store's folder.
            model: a LightningModule, or any other network.
            data: a DataLoader or LightningDataModule of all that the model was trained on, in the run's batches.
            loss: for any other network, `loss(network, batch)`. By default that is `network(**batch).loss`.
            steps: the training's optimiser steps; by default as the model's own checkpoint or Trainer says.
            sample_ids: as for AmnesiacCallback, and so are `groups`, `ids_from_batch`, `deletions` and `check_data`.
            checkpoints: any of that run: Lightning's, Hugging Face's folders, safetensors or state dicts. They give
                its length, optimiser and rate, and one from 1% to 10% of it saves training an early model.
            model_factory: makes the model as it was before training. Pass it for a pretrained base that the
                module's constructor does not load by itself.
            optimizer: makes the run's optimiser from the trained parameters, if neither module nor checkpoint has it.
            trainer_kwargs: the run's precision, accumulation, clipping and device, if the model has no Trainer.
        """
        from lightning_amnesia.samples.ids import SampleIds, ids_or_column, labels_or_column
        from lightning_amnesia.training.adoption import adopter, evidence

        module, folder = _checked(model, loss), local_path(path)
        paths = [checkpoints] if isinstance(checkpoints, (str, os.PathLike)) else checkpoints
        found = evidence.read_checkpoints(paths, module, steps)
        ids = SampleIds(
            ids_or_column(sample_ids), ids_from_batch, labels_or_column(groups, sample_ids), None, check_data
        )
        length, shared = adopter.steps_of(module, steps, found), local_path(deletions) if deletions else None
        with _as_request_errors("The adoption"):
            adopter.Adopter(folder, module, ids, found, length, model_factory, optimizer, shared).run(
                data, trainer_kwargs or {}
            )
        return cls(folder)

    def plan(
        self,
        samples: Ids = (),
        *,
        groups: Ids = (),
        model: nn.Module | None = None,
        method: str | type[Method] = "amnesiac",
        data: Data | None = None,
        validation: Data | None = None,
        sample_ids: Ids | None = None,
        ids_from_batch: IdsFromBatch | None = None,
        check_data: bool = True,
    ) -> Plan:
        """What a request would take, for the newest weights or for `model`'s, by each method. Changes nothing.

        If `method` cannot serve the samples this raises, as `unlearn` would, and names the methods that can. With
        `data` and its ids, as for `unlearn`, the plan also has the samples' rows. It warns of any check that will not
        be possible, so pass `validation` too if the request will get it.
        """
        chosen, store = make_method(method, {}), DeltaStore(self.path)
        module = None if model is None else _checked(model)
        named = as_selection(samples, "samples"), as_selection(groups, "groups")

        def read() -> Plan:
            start = None
            if module is not None:
                from lightning_amnesia.requests.ledger import recognise

                start = recognise(store, module)
            footprint = find_footprint(store, *resolve(store, *named), start)
            if isinstance(chosen, Method) and (obstacle := chosen.plan(store, footprint).obstacle):
                raise RequestError(obstacle)
            plan = make_plan(store, footprint, start)
            if others := [name for found in like_names(store, *named) for name in found]:
                plan.warnings.append(like_names_text(others))
                plan.warning_codes.append(LIKE_NAMES)
            causes = [] if store.manifest.training.validated else [unmeasurable.NO_VALIDATION]
            if any(each is not None for each in (model, data, validation)):
                from lightning_amnesia.internals.frameworks import isolate_rng
                from lightning_amnesia.requests.preview import obstacles_to_checks, rows_to_forget
                from lightning_amnesia.requests.run_data import RunData
                from lightning_amnesia.samples.ids import SampleIds, ids_or_column

                ids = SampleIds(ids_or_column(sample_ids), ids_from_batch, check_data=check_data)
                with isolate_rng():
                    run_data = RunData(store, module, data, validation, ids, footprint.numbers[:_MOST_ROWS], named[0])
                    plan.rows = {} if data is None else rows_to_forget(run_data, footprint)
                    causes = list(obstacles_to_checks(run_data, footprint))
            for notice in unmeasurable.foreseen(footprint, causes):
                plan.warnings.append(notice.text)
                plan.warning_codes.append(notice.code)
            return plan

        return store.steadily(read)

    def unlearn(
        self,
        model: nn.Module,
        samples: Ids = (),
        *,
        groups: Ids = (),
        data: Data | None = None,
        method: str | type[Method] = "amnesiac",
        validation: Data | None = None,
        loss: Loss | None = None,
        tolerance: float | None = None,
        score: Callable[[LightningModule], float] | None = None,
        accept: str | Collection[str] = (),
        finish: Callable[[LightningModule], object] | None = None,
        unrelated: str | Collection[str] = (),
        sample_ids: Ids | None = None,
        ids_from_batch: IdsFromBatch | None = None,
        check_data: bool = True,
        metrics: ForgettingMetrics | None = None,
        trainer_kwargs: dict[str, Any] | None = None,
        commit: bool = True,
        confirm: Callable[[Receipt], bool] | None = None,
        note: str | None = None,
        tickets: Tickets | None = None,
        record_unknown: bool = False,
        loaded_from: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        progress: bool = True,
        **options: object,
    ) -> Receipt:
        """Change `model` in place. If this fails or is interrupted before its commit, model and store are as they were.

        Args:
            model: the LightningModule or adopted network, with weights that the recorded run or the last request left.
            samples: the ids to forget.
            groups: group labels to forget.
            data: the training DataLoader or LightningDataModule; we leave the forgotten samples out.
            method: one of the names under "Methods", or a subclass of `Method`.
            validation: unseen data; by default the DataModule's, the last Trainer's or the model's.
            loss: as for `adopt`, if the model is no LightningModule.
            tolerance: the fraction by which the validation loss may rise, in place of our own limit.
            score: your own measure of the model, such as recall@k. Higher is better, and it becomes a check.
            accept: the names of checks that may fail, or the codes of refusals. Receipt and certificate say so.
            finish: gets the model before the checks, and recomputes state that no optimiser wrote, such as a memory
                bank, from the retained data. It runs in eval mode and without gradients.
            unrelated: names or patterns of such tensors that do not come from the data. The certificate says so.
            sample_ids: the ids of `data`'s rows as they are today, or their column, unless `data` is tracked.
            ids_from_batch: as for AmnesiacCallback; needed only if that was a function.
            check_data: False skips comparing rows of `data` with those that were trained on.
            metrics: a ForgettingMetrics, run before, during and after.
            trainer_kwargs: options for the request's Trainer: devices, logger, ...
            commit: False changes the model and leaves the store as it is.
            confirm: gets the receipt just before the commit, and returns whether to go ahead.
            note: text for the receipt. A certificate shows it only if the request was for that person alone.
            tickets: by sample or group, a dict of its "ticket" and the date "received", for that person's certificate.
            record_unknown: True records samples and groups that were never trained on as such, and serves the rest.
            loaded_from: the checkpoint that `model` came from, for the receipt's list of files to delete.
            seed: for shuffling and dropout; by default it follows from the weights, or is 0 for exact methods.
            progress: False hides the progress bars.
            options: the method's own, such as `repair` or `strength`. One that it does not have is an error.
        """
        from lightning_amnesia.requests.other_state import find_finish
        from lightning_amnesia.requests.request import Request
        from lightning_amnesia.requests.run_data import RunData, with_validation_named
        from lightning_amnesia.requests.serve import serve
        from lightning_amnesia.samples.ids import SampleIds, ids_or_column
        from lightning_amnesia.training.data import check_validation
        from lightning_amnesia.training.plain import PlainNetwork

        chosen, model = make_method(method, options), _checked(model, loss)
        entries.check_note(note)
        check_validation(validation)
        accepted = checks.as_accepted(accept)
        subject = Subject(as_selection(samples, "samples"), as_selection(groups, "groups"), note=note)
        subject.tickets = tickets_of(tickets, subject)
        ids = SampleIds(ids_or_column(sample_ids), ids_from_batch, check_data=check_data)
        if record_unknown:
            subject = entries.with_absent_apart(store := DeltaStore(self.path), subject)
            if (subject.absent_samples or subject.absent_groups) and not (subject.samples or subject.groups):
                subject = with_validation_named(subject, RunData(store, model, data, validation, ids))
                return _warned(entries.record_absence(self.path, subject, chosen.name, commit, confirm), accepted)
        finish = find_finish(finish, model)
        if isinstance(model, PlainNetwork):  # the user's functions expect the user's network
            score, finish = model.passing_network(score), model.passing_network(finish)
        request = Request(
            model=model,
            subject=subject,
            data=data,
            validation=validation,
            ids=ids,
            tolerance=tolerance,
            score=score,
            accept=accepted,
            finish=finish,
            unrelated=[unrelated] if isinstance(unrelated, str) else list(unrelated),
            metrics=metrics,
            trainer_kwargs=dict(trainer_kwargs or {}),
            commit=commit,
            confirm=confirm,
            loaded_from=None if loaded_from is None else saved.absolute(loaded_from),
            seed=seed,
            progress=progress,
        )
        with _as_request_errors("The request"):
            receipt = serve(self.path, request, chosen)
        return _warned(receipt, accepted)

    def rehearse(
        self,
        model: nn.Module,
        *,
        data: Data | None,
        validation: Data | None = None,
        method: str | type[Method] = "amnesiac",
        count: int = 200,
        size: int | None = None,
        loss: Loss | None = None,
        predict: Predict | None = None,
        seed: int = 0,
        progress: bool = True,
        **options: object,
    ) -> AuditReport:
        """Forget random retained samples on copies of `model`, and audit them. Model and history stay as they are.

        Args:
            data: as for `unlearn`, and so is `loss`.
            validation: unseen samples like the training data; by default found as `unlearn` finds them.
            count: how many samples to forget in all.
            size: how many in each request; by default a typical group's, but enough for at most ten requests.
            predict: as for `audit`.
            options: for `unlearn`, such as `strength`, `sample_ids` or `trainer_kwargs`.
        """
        from lightning_amnesia.audits.rehearsal import Rehearsal
        from lightning_amnesia.requests.other_state import find_finish

        model = _checked(model, loss)
        options.setdefault("finish", find_finish(None, model))  # the copies have no Trainer
        rehearsal = Rehearsal(self.path, self.unlearn, model, data, validation, predict, method, progress, options)
        return rehearsal.run(count, size, seed)

    def audit(
        self,
        model: nn.Module,
        samples: Ids = (),
        *,
        groups: Ids = (),
        data: Data | None = None,
        validation: Data | None = None,
        sample_ids: Ids | None = None,
        ids_from_batch: IdsFromBatch | None = None,
        loss: Loss | None = None,
        **options: object,
    ) -> AuditReport:
        """`audit`, with its three sets taken from the run's own data. `options` are its other arguments.

        The forget set is the samples and groups that you name, or else all that requests have served.
        """
        from lightning_amnesia.audits.audit_data import AuditData
        from lightning_amnesia.audits.auditor import audit
        from lightning_amnesia.internals.frameworks import isolate_rng
        from lightning_amnesia.samples.ids import SampleIds, ids_or_column

        store, named = DeltaStore(self.path), (as_selection(samples, "samples"), as_selection(groups, "groups"))
        if not any(named) and not store.manifest.forgotten():
            raise RequestError("No request has been served. Name the samples or groups to audit.")
        numbers = resolve(store, *(named if any(named) else (store.registry.ids(store.manifest.forgotten()), [])))[0]
        with _as_request_errors("The audit"), isolate_rng():
            ids = SampleIds(ids_or_column(sample_ids), ids_from_batch)
            sets = AuditData(store, _checked(model, loss), data, validation, ids).for_audit(numbers)
        given = {name: value for name, value in options.items() if value is not None}
        return audit(_checked(model, loss) if loss else model, **sets | given)  # type: ignore[arg-type]

    def certificate(
        self,
        path: str | os.PathLike[str],
        samples: Ids = (),
        *,
        group: Ids | None = None,
        model_name: str | None = None,
        controller: str | None = None,
    ) -> Path:
        """Write a self-contained page on what was done for one person: a group, or some samples.

        `model_name` and `controller` default to the callback's.
        """
        from lightning_amnesia.requests.certificate import write_certificate

        named = as_selection(samples, "samples"), as_selection(group, "group")
        return write_certificate(DeltaStore(self.path), *named, path, model_name, controller)

    def readmit(self, groups: Ids = (), *, samples: Ids = (), note: str | None = None) -> Entry:
        """Let forgotten groups' new samples be trained on again, or forgotten `samples` that have been corrected."""
        labels, ids = as_selection(groups, "groups"), as_selection(samples, "samples")
        return entries.readmit(self.path, labels, ids, note)

    def declare_start(self, start: str, *, note: str | None = None) -> Entry:
        """Put on record that the first weights are "unrelated" to this data, as with a public base model."""
        return entries.amend(self.path, partial(entries.declare_start, start=start, note=note))

    def record_deletion(self, *, note: str | None = None, remove: bool = False) -> Entry:
        """Put on record that the checkpoints on all receipts are deleted. With `remove`, it deletes those left."""
        entries.check_note(note)
        return entries.amend(self.path, partial(removal.record_deletion, note=note, remove=remove))


def _warned(receipt: Receipt, accepted: list[str]) -> Receipt:
    """Issue the receipt's loud notices as warnings to the caller of `unlearn`."""
    for notice in receipt.notices:
        if notice.loud and not receipt.repeated and notice.code not in accepted:
            warnings.warn(AmnesiaWarning(notice.text, notice.code), stacklevel=3)
    return receipt


@contextmanager
def _as_request_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (AmnesiaError, Warning):  # a warning, if the caller has made those errors
        raise
    except Exception as error:
        raise RequestError(
            f"{what} failed, and nothing has changed: {type(error).__name__}: {error}\nThe traceback shows where. It "
            "runs the module's hooks and steps as training did, so check that the model, `data` and `trainer_kwargs` "
            "are those of the training run."
        ) from error


def _checked(model: nn.Module, loss: Loss | None = None) -> LightningModule:
    """Return the LightningModule that a request works on: the user's, or a wrapper around their network."""
    from torch import nn

    from lightning_amnesia.internals.copying import compile_like
    from lightning_amnesia.internals.frameworks import namespace_of
    from lightning_amnesia.internals.tensors import uncompiled
    from lightning_amnesia.training.plain import PlainNetwork
    from lightning_amnesia.weights import is_sharded

    if not isinstance(model, nn.Module):
        raise RequestError(f"`model` is a {type(model).__name__}. Pass the model itself; load a checkpoint first.")
    if any(map(is_sharded, model.parameters())):
        raise RequestError(
            "The model is sharded. Load its checkpoint into a whole model in one process, and pass that."
        )
    model = uncompiled(model)
    if not isinstance(model, namespace_of(model).LightningModule):
        return PlainNetwork(model, loss)
    if loss is not None:
        raise RequestError("A LightningModule's loss is that of its training_step. Leave `loss` out.")
    compile_like(model, model)  # the compiled steps of a deep copy would run the original
    return model
