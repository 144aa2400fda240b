"""One request: lock the store, run the method, check, commit. If it fails before its commit, nothing has changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amnesia.errors import (
    Check,
    CheckFailed,
    DamagedStoreError,
    Notice,
    RequestError,
    StoreBusyError,
    StoreError,
)
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.attributes import replace_inference_tensors
from lightning_amnesia.internals.averaging import restart_averages
from lightning_amnesia.internals.distributed import alone
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng
from lightning_amnesia.internals.kernels import using_kernels
from lightning_amnesia.internals.request_fit import spawns, start_ranks
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.tensors import is_quantised
from lightning_amnesia.internals.trainers import attached_trainer
from lightning_amnesia.methods.amnesiac.serving import scrub_for_another_method, show_old_models
from lightning_amnesia.methods.auto import Auto
from lightning_amnesia.methods.base import Method, MethodPlan, Result
from lightning_amnesia.methods.session import Session
from lightning_amnesia.recording.ranks import Ranks, in_process_group
from lightning_amnesia.requests import checks, harms, ledger, repeats
from lightning_amnesia.requests.checkpoint import checkpoint_of
from lightning_amnesia.requests.names import LIKE_NAMES, like_names, like_names_text, resolve
from lightning_amnesia.requests.other_state import OtherState
from lightning_amnesia.requests.plan import cheaper_exact_way, exact_way
from lightning_amnesia.requests.receipts import make_receipt
from lightning_amnesia.requests.request import Request
from lightning_amnesia.store import manifest, saved
from lightning_amnesia.store.deletions import standing_of
from lightning_amnesia.store.footprint import Footprint, find_footprint
from lightning_amnesia.store.manifest import Effect, KnownWeights, Manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.standing import barred_names, barred_samples
from lightning_amnesia.store.transaction import Progress, Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.training import data
from lightning_amnesia.training.checker import Checker, checking
from lightning_amnesia.training.job import Changes, Job
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.rollback import module_undo
from lightning_amnesia.training.scratch import scratch_folder
from lightning_amnesia.training.start import check_start
from lightning_amnesia.training.trainer import loggers_for, make_trainer, runs_on_every_rank
from lightning_amnesia.training.unmeasurable import NO_DATA
from lightning_amnesia.weights import load_tensors, parameters_of, tensors_of, weights_hash

_READ_FIRST = ("index-", "roster-")  # the files that a plan is made from


class _Declined(RequestError):
    """`confirm` said no."""


def serve(path: Path, request: Request, method: Method | Auto) -> Receipt:
    """A method that refuses has changed nothing, so under "auto" the next one starts from the same weights."""
    if not isinstance(method, Auto):
        return _attempt(path, request, method, strict=False, notices=[])
    store, subject, notices = DeltaStore(path), request.subject, list[Notice]()

    def choose() -> list[Method]:
        start = ledger.recognise(store, request.model)
        return method.candidates(store, find_footprint(store, *resolve(store, subject.samples, subject.groups), start))

    candidates, failed = store.steadily(choose), None
    for candidate in candidates:
        strict = candidate is not candidates[-1] and candidate.effect != Effect.EXACT
        try:
            return _attempt(path, request, candidate, strict, notices)
        except RequestError as error:
            if len(candidates) == 1 or isinstance(error, _Declined):
                raise
            failed = error if isinstance(error, CheckFailed) else failed
            notices.append(Notice("fell-back", f"The method {candidate.name!r} did not serve: {error}"))
    message = "\n".join(["Nothing has changed.", *(notice.text for notice in notices)])
    raise CheckFailed(message, failed.checks) if failed else RequestError(message)


def _attempt(path: Path, request: Request, method: Method, strict: bool, notices: Sequence[Notice]) -> Receipt:
    content, given = manifest.load(path), request.settings.trainer_kwargs
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        stack.enter_context(using_kernels(content.training.kernels))
        trainer = writer = None
        if method.trains or content.keep == "snapshots":  # gradients are recomputed inside a Trainer
            trainer = make_trainer(request.model, given, content.training, scratch)
        together = runs_on_every_rank(trainer, given)
        if trainer and together and not in_process_group():
            start_ranks(trainer)
        if in_process_group() and not together and not (trainer and spawns(trainer)):
            stack.enter_context(alone())
        first = not together or (trainer.is_global_zero if trainer else Ranks(True).rank == 0)
        with Ranks(together).sharing_errors():
            if request.settings.commit and first:
                writer = stack.enter_context(closing(StoreWriter(path)))
                writer.recover()
        store = DeltaStore(path)
        stack.enter_context(_unless_overtaken(store, writer))
        return _Attempt(request, method, store, writer, trainer, together, scratch).serve(strict, notices)


@contextmanager
def _unless_overtaken(store: DeltaStore, writer: StoreWriter | None) -> Iterator[None]:
    """A trial holds no lock, so a writer may erase what it is about to read."""
    try:
        yield
    except DamagedStoreError as error:
        if writer or (store.manifest.erasing is None and manifest.load(store.path).commits == store.manifest.commits):
            raise
        raise StoreBusyError(f"Another writer changed the store {store.path} during this trial. Try again.") from error


@dataclass
class _Attempt:
    request: Request
    method: Method
    store: DeltaStore
    writer: StoreWriter | None  # None for a trial, and on every rank but the first
    trainer: RequestTrainer | None
    together: bool  # every rank runs this
    scratch: str
    _undo: list[Callable[[], None]] = field(default_factory=list)  # besides loading the model's tensors again

    def serve(self, strict: bool, notices: Sequence[Notice]) -> Receipt:
        """If `strict`, it refuses where it would warn that a check has failed."""
        began, request, method, store = time.perf_counter(), self.request, self.method, self.store
        model, files = request.model, store.manifest.live_files()
        store.check_files(but={file.name for file in files if not file.name.startswith(_READ_FIRST)})
        numbers, groups = resolve(store, request.subject.samples, request.subject.groups)
        others = like_names(store, request.subject.samples, request.subject.groups)
        if any(others) and LIKE_NAMES not in request.accept:
            raise RequestError(like_names_text([*others[0], *others[1]]))
        start = self._locate()
        fresh = repeats.unserved(store, numbers, method, request)
        if not len(fresh):
            if not method.needs_weights:
                ledger.recognise(store, model)
            return Ranks(self.together).from_first(
                partial(repeats.repeat, store, self.writer, request.subject, numbers)
            )
        samples, notices = find_footprint(store, fresh, groups, start), [*notices, *self._older_weights(start)]
        plan = method.plan(store, samples)
        if plan.obstacle:
            raise RequestError(plan.obstacle)
        discarded = ledger.discarded_files(store, samples, method)
        store.check_files(but=discarded)
        job, receipt = self._job(samples, start), None
        other_state = OtherState(job, model, method.effect == Effect.EXACT)
        can_mend = request.finish or "other-state" in request.accept
        if job.settings.commit and not can_mend and (refusals := other_state.refusals()):
            raise harms.refusal(refusals)
        self._undo.append(module_undo(model, job.run.changing))
        try:
            result, metrics = self._run(job, plan, other_state)
            receipt = make_receipt(store, request, method, job, result, discarded)
            receipt.notices += notices
            if method.effect == Effect.SUBTRACTED and method.trains:
                receipt.details["advice"] = cheaper_exact_way(store, samples, plan)
            self._judge(job, receipt, result, strict)
            receipt.change.metrics, receipt.change.seconds = metrics, round(time.perf_counter() - began, 3)
            ranks = Ranks(self.together)
            ranks.gather(None)  # nothing is erased while another rank may still be reading
            receipt = ranks.from_first(partial(self._commit, job, receipt))
        except BaseException:
            if not (self.writer and receipt and ledger.is_committed(store.path, receipt)):
                for undo in reversed(self._undo):
                    undo()
                load_tensors(model, job.original)
                if self.writer:
                    with suppress(StoreError):  # what is left is unnamed, and the next writer removes it
                        self.writer.recover()
            raise
        if last := attached_trainer(model):
            with suppress(Exception):  # the request stands
                restart_averages(last, model)
        return receipt

    def _older_weights(self, start: KnownWeights) -> Iterator[Notice]:
        """After the request, the store takes no weights from before it. So newer ones would be lost."""
        if not (left := ledger.stranded_steps(self.store, start)):
            return
        text = f"These are not the newest weights: {left:,} later steps are not part of the result."
        if ledger.is_the_best_kept(self.store, start):
            yield Notice("best-weights", f"{text} They are the last fit's best, and it saved no later ones.")
            return
        notice = Notice("older-weights", f"{text} The newer weights could then never be served. Load those.")
        if self.request.settings.commit and notice.code not in self.request.accept:
            raise harms.refusal([notice])
        yield notice

    def _judge(self, job: Job, receipt: Receipt, result: Result, strict: bool) -> None:
        """Raises unless the checks allow the commit. A trial only reports them, but `tolerance` always binds."""
        checks.excuse_exact_result(receipt)
        self._log_checks(job, receipt)
        accept, failed = self.request.accept, checks.failed(receipt)
        binding = [name for name in failed if name not in accept]
        if not strict and not (job.settings.commit and self.method.obeys_checks):
            binding = [name for name in binding if name == "validation" and job.settings.tolerance is not None]
        if binding:
            way = None if self.method.effect == Effect.EXACT else exact_way(self.store, job.samples)
            raise checks.refusal(receipt, binding, way)
        if strict and result.failures:
            raise RequestError(result.failures[0].text)
        receipt.change.accepted = [name for name in failed if name in accept]
        found = harms.harms(receipt, job.manifest, job.settings.ids.check_data)
        if job.settings.commit and (refused := [notice for notice in found if notice.code not in accept]):
            raise harms.refusal(refused)
        receipt.change.accepted += [code for code in dict.fromkeys(each.code for each in found) if code in accept]
        receipt.notices += checks.notices(receipt, accept)

    def _locate(self) -> KnownWeights:
        model, content = self.request.model, self.store.manifest
        if self.method.effect != Effect.EXACT and not _is_finite(model):
            raise RequestError(
                "The model's weights are not finite: training diverged. Use a checkpoint from before that, or the "
                "method 'retrain'."
            )
        if self.method.needs_weights:
            return ledger.recognise(self.store, model)
        step = content.known_weights[-1].logger_step if content.known_weights else 0
        return KnownWeights(
            weights_hash(parameters_of(model)),
            content.head,
            len(content.requests),
            step,
            step,
            max(content.training.epochs - 1, 0),
        )

    def _job(self, samples: Footprint, start: KnownWeights) -> Job:
        store, registry, exact = self.store, self.store.registry, self.method.effect == Effect.EXACT
        model, subject, settings = self.request.model, self.request.subject, self.request.settings
        settings = replace(settings, unrelated=[*settings.unrelated, *store.manifest.training.unrelated])
        with suppress(*() if self.trainer else [RequestError]):  # without a Trainer, only the checks would read data
            settings = replace(settings, ids=data.sample_ids(model, settings.data, settings.ids, store))
        if self.trainer:
            data.check_hooks(model, settings.data, settings.ids, store.manifest.training)
        transaction = Transaction(store.path, manifest.load(store.path))
        transaction.continue_from(start)
        transaction.manifest.restore_points = list(samples.points)
        # Exact methods use seed 0: a seed taken from the weights would depend on the samples.
        own_seed = 0 if exact else int(start.weights_hash[:7], 16)
        unvisited, known_safe = store.index.unvisited(registry.size), None
        if samples.groups or subject.absent_groups or store.forgotten_groups:
            known_safe = registry.groups.of_samples(registry.size) >= 0
            known_safe[np.setdiff1d(np.arange(registry.size), unvisited, assume_unique=True)] = True
        absent = [number for label in subject.absent_groups for number in registry.groups.get(label, ())]
        absent += registry.numbers([key for key in subject.absent_samples if key in registry]).tolist()
        standing = standing_of(store.manifest)
        ids, labels = barred_names(store.manifest, standing)
        return Job(
            settings=settings,
            samples=samples,
            subject=subject,
            accept=self.request.accept,
            barred_names=(
                ids + subject.samples + subject.absent_samples,
                labels + subject.groups + subject.absent_groups,
            ),
            start=start,
            original=_backup(model, store.manifest, everything=self.method.from_scratch or bool(self.request.finish)),
            excluded=barred_samples(store.manifest, registry, standing).union(samples.numbers.tolist(), absent),
            untrained=np.arange(0) if exact else unvisited,
            known_safe=known_safe,
            seed=own_seed if self.request.seed is None else self.request.seed,
            loggers=loggers_for(model, settings, self.trainer, store.manifest.training),
            scratch=self.scratch,
            earlier=store.receipts(),
            last_validation=data.validation_loaders(model),
            data_is_set_up=data.is_set_up(model, settings.data),
            first_new_serial=store.manifest.steps,
            changes=Changes(transaction, Progress(start.logger_step, start.global_step, start.epoch)),
        )

    def _run(self, job: Job, plan: MethodPlan, other_state: OtherState) -> tuple[Result, dict[str, dict[str, float]]]:
        """The method, and all that any method needs after it. Also returns the user's metrics before and after."""
        model, metrics, first = self.request.model, job.settings.metrics, job.start.logger_step
        replace_inference_tensors(model)
        setup = self._setup(job) if metrics else None
        measured = {"before": metrics.log_to(job.loggers, model, first, setup)} if metrics else {}
        session = Session(model, job, self.trainer, Ranks(self.together), self._undo)
        score = self._score()
        with isolate_rng(job.seed), closing(session):
            result = self.method.run(plan, session)
            if not _is_finite(model):
                raise RequestError("The weights are no longer finite. Try a lower `strength`, or the method 'retrain'.")
            if self.request.finish:
                session.close()
                job.changes.checks = {}
            session.on_first_rank(partial(other_state.finish, self.request.finish))
            _round_as_trained(model, job)
            if self.trainer or data.is_at_hand(model, job.settings):
                session.with_passes(self._scrub_and_check, needs_data=False)
            else:
                session.on_first_rank(_end_without_data)
            session.on_first_rank(other_state.drop_from_snapshots)
        if score is not None:
            job.changes.checks["score"] = checks.score_check(score, self._score() or 0.0)
        job.changes.progress = job.changes.progress._replace(
            logger_step=max(job.changes.progress.logger_step, first + 1)
        )
        if metrics:
            measured["after"] = metrics.log_to(job.loggers, model, job.changes.progress.logger_step, setup)
        return result, measured

    def _scrub_and_check(self, passes: Passes) -> None:
        """Do what the method has not done itself."""
        job, exact = passes.job, self.method.effect == Effect.EXACT
        if not passes.failure:
            check_start(passes)
        if job.changes.checks.keys() >= {"forgetting", "retained"}:
            return
        checker = Checker(passes, exact)
        if job.changes.scrubbed is None and not exact:
            scrub_for_another_method(job, checker)
        elif not job.changes.hardness and not exact:
            with checking(job, "forgetting"):
                show_old_models(checker)
        checker.check()

    def _setup(self, job: Job) -> Setup:
        """The recorded run's, which a model from a checkpoint does not know."""
        given = job.settings.data if data.is_datamodule(job.settings.data) else None
        precision = job.settings.trainer_kwargs.get("precision", job.run.precision)
        return Setup.of(self.request.model, datamodule=given, precision=precision, batch_size=job.batch_size)

    def _log_checks(self, job: Job, receipt: Receipt) -> None:
        """Those of a request that is then refused as well."""
        if job.settings.metrics:
            job.settings.metrics.log_checks(job.loggers, receipt.change.checks, job.changes.progress.logger_step)
        for logger in job.loggers:
            logger.finalize("success")

    def _score(self) -> float | None:
        if self.request.score is None:
            return None
        with isolate_rng(0), evaluating(self.request.model), torch.no_grad():
            return Ranks(self.together).gather(float(self.request.score(self.request.model)))[0]

    def _commit(self, job: Job, receipt: Receipt) -> Receipt:
        if self.request.confirm and not self.request.confirm(receipt):
            raise _Declined("The request was not confirmed, so nothing changed.")
        if self.writer:
            if self.request.loaded_from in receipt.remaining_checkpoints:
                saved.note_digest(job.manifest, str(self.request.loaded_from))
            checkpoint = checkpoint_of(job, self.request.model, self.trainer, receipt)
            ledger.commit(self.writer, self.store, job, self.method.effect, checkpoint, receipt)
        return receipt


def _end_without_data(job: Job) -> None:
    if job.changes.scrubbed is None and job.settings.commit:
        scrub_for_another_method(job, None)
    job.changes.checks = dict.fromkeys(("forgetting", "retained", "validation"), Check.unknown(NO_DATA))


def _is_finite(model: nn.Module) -> bool:
    return all(
        p.isfinite().all() for p in parameters_of(model).values() if not is_quantised(p) and p.element_size() > 1
    )


@torch.no_grad()
def _round_as_trained(model: nn.Module, job: Job) -> None:
    """A half-precision run's checkpoint loads as float32. The next Trainer will round it, and must find it known."""
    half = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(job.run.precision)
    for name, parameter in parameters_of(model).items() if half else ():
        given = job.original.get(name)
        if given is not None and given.is_floating_point() and torch.equal(given.to(half).to(given.dtype), given):
            parameter.copy_(parameter.to(half))


def _backup(model: nn.Module, content: Manifest, everything: bool) -> dict[str, Tensor]:
    """Parameters that training left frozen are spared the copy."""
    run = content.training
    frozen = set() if everything else set(run.frozen) - {name for _, name in content.slots} - run.self_updated.keys()
    tensors = ((name, t) for name, t in tensors_of(model).items() if name not in frozen or t.requires_grad)
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}
