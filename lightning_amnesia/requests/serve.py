"""One request: lock the store, run the method, check, commit. If it fails before its commit, nothing has changed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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
from lightning_amnesia.store.footprint import Footprint, find_footprint
from lightning_amnesia.store.manifest import Effect, File, KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.transaction import Progress, Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.changes import Changes, RequestOptions
from lightning_amnesia.training.checker import Checker, checking
from lightning_amnesia.training.curves import Curves, loggers_for
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.request_data import Excluded, RequestData
from lightning_amnesia.training.scratch import scratch_folder
from lightning_amnesia.training.start import check_start
from lightning_amnesia.training.trainer import TrainerMaker, runs_on_every_rank
from lightning_amnesia.training.unmeasurable import NO_DATA
from lightning_amnesia.weights import parameters_of, weights_hash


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
    """Start the request's processes, lock the store, and serve the request with one method."""
    content = manifest.load(path)
    with ExitStack() as stack:
        maker = TrainerMaker(request.trainer_kwargs, stack.enter_context(scratch_folder()))
        stack.enter_context(using_kernels(content.training.kernels))
        needs_data = method.trains or content.keep == "snapshots"  # recomputing gradients takes the data too
        trainer = maker.first(request.model, content.training) if needs_data else None
        together = runs_on_every_rank(trainer, request.trainer_kwargs)
        if trainer and together and not in_process_group():
            start_ranks(trainer)
        if in_process_group() and not together and not (trainer and spawns(trainer)):
            stack.enter_context(alone())
        ranks, writer = Ranks(together), None
        with ranks.sharing_errors():
            if request.commit and ranks.rank == 0:
                writer = stack.enter_context(closing(StoreWriter(path)))
                writer.recover()
        store = DeltaStore(path)
        stack.enter_context(_unless_overtaken(store, writer))
        loggers = loggers_for(request.model, request.metrics, request.trainer_kwargs, trainer, content.training)
        curves = Curves(request.metrics, loggers)
        return _Attempt(request, method, store, writer, ranks, maker, curves, needs_data).serve(strict, notices)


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
    """One method's try at a request, with the store open."""

    request: Request
    method: Method
    store: DeltaStore
    writer: StoreWriter | None  # None for a trial, and on every rank but the first
    ranks: Ranks
    maker: TrainerMaker
    curves: Curves
    needs_data: bool

    def serve(self, strict: bool, notices: Sequence[Notice]) -> Receipt:
        """Plan, run, check and commit. If `strict`, refuse where a failed check would otherwise only be reported."""
        began = time.perf_counter()
        request, method, store, subject = self.request, self.method, self.store, self.request.subject
        store.check_files(but={file.name for file in store.manifest.live_files() if not _is_read_first(file)})
        numbers, groups = resolve(store, subject.samples, subject.groups)
        like_ids, like_labels = like_names(store, subject.samples, subject.groups)
        if (like_ids or like_labels) and LIKE_NAMES not in request.accept:
            raise RequestError(like_names_text([*like_ids, *like_labels]))
        start = self._locate()
        unserved = repeats.unserved(store, numbers, method, request)
        if not len(unserved):
            if not method.needs_weights:
                ledger.recognise(store, request.model)
            return self.ranks.from_first(partial(repeats.repeat, store, self.writer, subject, numbers))

        samples = find_footprint(store, unserved, groups, start)
        notices = [*notices, *self._older_weights(start)]
        plan = method.plan(store, samples)
        if plan.obstacle:
            raise RequestError(plan.obstacle)
        discarded = ledger.discarded_files(store, samples, method)
        store.check_files(but=discarded)

        record, options = self._record(samples, start), self._options(start)
        changes = Changes(Progress(start.logger_step, start.global_step, start.epoch))
        request_data = self._data(samples)
        given = GivenModel(request.model, store.manifest, copy_frozen=method.from_scratch or bool(request.finish))
        other_state = OtherState(given, record, options, changes, self._is_exact)
        can_mend = request.finish or "other-state" in request.accept
        if request.commit and not can_mend and (refusals := other_state.refusals()):
            raise harms.refusal(refusals)
        tensors = set(given.original), given.set_after_training
        launcher = Launcher(self.maker, record, request_data, options, changes, self.curves, *tensors)

        receipt = None
        try:
            result, metrics = self._run(Session(given, launcher, self.ranks), plan, other_state, given.original)
            receipt = make_receipt(store, request, method, record, changes, result, discarded)
            receipt.notices += notices
            if method.effect == Effect.SUBTRACTED and method.trains:
                receipt.details["advice"] = cheaper_exact_way(store, samples, plan)
            checks.excuse_exact_result(receipt)
            self._log_checks(receipt, changes.progress.logger_step)
            self._judge(record, receipt, result, strict)
            receipt.change.metrics = metrics
            receipt.change.seconds = round(time.perf_counter() - began, 3)
            self.ranks.gather(None)  # nothing is erased while another rank may still be reading
            receipt = self.ranks.from_first(partial(self._commit, record, changes, receipt))
        except BaseException:
            if not (self.writer and receipt and ledger.is_committed(store.path, receipt)):
                given.roll_back()
                if self.writer:
                    with suppress(StoreError):  # what is left is unnamed, and the next writer removes it
                        self.writer.recover()
            raise
        if last := attached_trainer(request.model):
            with suppress(Exception):  # the request stands
                restart_averages(last, request.model)
        return receipt

    @property
    def _is_exact(self) -> bool:
        return self.method.effect == Effect.EXACT

    def _older_weights(self, start: KnownWeights) -> Iterator[Notice]:
        """After the request, the store takes no weights from before it. So newer ones would be lost."""
        if not (left := ledger.stranded_steps(self.store, start)):
            return
        text = f"These are not the newest weights: {left:,} later steps are not part of the result."
        if ledger.is_the_best_kept(self.store, start):
            yield Notice("best-weights", f"{text} They are the last fit's best, and it saved no later ones.")
            return
        notice = Notice("older-weights", f"{text} The newer weights could then never be served. Load those.")
        if self.request.commit and notice.code not in self.request.accept:
            raise harms.refusal([notice])
        yield notice

    def _judge(self, record: Record, receipt: Receipt, result: Result, strict: bool) -> None:
        """Raises unless the checks allow the commit. A trial only reports them, but `tolerance` always binds."""
        accept, failed = self.request.accept, checks.failed(receipt)
        binding = [name for name in failed if name not in accept]
        if not strict and not (self.request.commit and self.method.obeys_checks):
            binding = [name for name in binding if name == "validation" and self.request.tolerance is not None]
        if binding:
            way = None if self._is_exact else exact_way(self.store, record.samples)
            raise checks.refusal(receipt, binding, way)
        if strict and result.failures:
            raise RequestError(result.failures[0].text)
        receipt.change.accepted = [name for name in failed if name in accept]
        found = harms.harms(receipt, record.manifest, self.request.ids.check_data)
        if self.request.commit and (refused := [notice for notice in found if notice.code not in accept]):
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

    def _record(self, samples: Footprint, start: KnownWeights) -> Record:
        store = self.store
        transaction = Transaction(store.path, manifest.load(store.path))
        transaction.continue_from(start)
        transaction.manifest.restore_points = list(samples.points)
        return Record(transaction, samples, start, store.manifest.steps, store.receipts())

    def _options(self, start: KnownWeights) -> RequestOptions:
        request, seed = self.request, self.request.seed
        if seed is None:  # exact methods use 0, since a seed that is taken from the weights depends on the samples
            seed = 0 if self._is_exact else int(start.weights_hash[:7], 16)
        unrelated = [*request.unrelated, *self.store.manifest.training.unrelated]
        return RequestOptions(request.commit, request.progress, request.accept, request.tolerance, unrelated, seed)

    def _data(self, samples: Footprint) -> RequestData:
        request, model, ids = self.request, self.request.model, self.request.ids
        try:
            ids = finding.sample_ids(model, request.data, ids, self.store)
            finding.check_hooks(model, request.data, ids, self.store.manifest.training)
        except RequestError:
            if self.needs_data:  # otherwise only the checks would read it, and they say why they cannot
                raise
        return RequestData(
            training=request.data,
            validation=request.validation,
            ids=ids,
            excluded=Excluded.find(self.store, request.subject, samples, self._is_exact),
            last_validation=finding.validation_loaders(model),
            is_set_up=finding.is_set_up(model, request.data),
        )

    def _run(
        self, session: Session, plan: MethodPlan, other_state: OtherState, original: dict[str, Tensor]
    ) -> tuple[Result, dict[str, dict[str, float]]]:
        """Run the method, the user's `finish` and the checks. Also return the user's metrics before and after."""
        request, model, metrics, changes = self.request, self.request.model, self.request.metrics, session.changes
        first_step = changes.progress.logger_step
        replace_inference_tensors(model)
        setup = self._setup(session.record) if metrics else None
        measured = {"before": metrics.log_to(self.curves.loggers, model, first_step, setup)} if metrics else {}
        score_before = self._score()

        with isolate_rng(session.options.seed), closing(session):
            result = self.method.run(plan, session)
            if not _is_finite(model):
                raise RequestError("The weights are no longer finite. Try a lower `strength`, or the method 'retrain'.")
            if request.finish:
                session.close()
                changes.checks = {}
            session.on_first_rank(partial(other_state.finish, request.finish))
            _round_as_trained(model, original, session.run.precision)
            given_data = any(each is not None for each in (request.data, request.validation, request.tolerance))
            if self.needs_data or given_data or finding.brings_data(model):
                session.with_passes(partial(self._scrub_and_check, session), needs_data=False)
            else:
                session.on_first_rank(partial(_end_without_data, session))
            session.on_first_rank(other_state.drop_from_snapshots)

        if score_before is not None:
            changes.checks["score"] = checks.score_check(score_before, self._score() or 0.0)
        last_step = max(changes.progress.logger_step, first_step + 1)
        changes.progress = changes.progress._replace(logger_step=last_step)
        if metrics:
            measured["after"] = metrics.log_to(self.curves.loggers, model, last_step, setup)
        return result, measured

    def _scrub_and_check(self, session: Session, passes: Passes) -> None:
        """Scrub the store's old models and run the checks, unless the method has done that itself."""
        changes = passes.changes
        if not passes.failure:
            check_start(passes)
        if changes.checks.keys() >= {"forgetting", "retained"}:
            return
        checker = Checker(passes, self._is_exact)
        if changes.scrubbed is None and not self._is_exact:
            scrub_for_another_method(session, checker)
        elif not changes.hardness and not self._is_exact:
            with checking(passes, "forgetting"):
                show_old_models(checker)
        checker.check()

    def _setup(self, record: Record) -> Setup:
        """Return the recorded run's precision and batch size, which a model from a checkpoint does not know."""
        request = self.request
        datamodule = request.data if finding.is_datamodule(request.data) else None
        precision = request.trainer_kwargs.get("precision", record.run.precision)
        return Setup.of(request.model, datamodule=datamodule, precision=precision, batch_size=record.batch_size)

    def _log_checks(self, receipt: Receipt, step: int) -> None:
        """Log the checks and close the loggers, even if the request is then refused."""
        if self.curves.metrics:
            self.curves.metrics.log_checks(self.curves.loggers, receipt.change.checks, step)
        for logger in self.curves.loggers:
            logger.finalize("success")

    def _score(self) -> float | None:
        if self.request.score is None:
            return None
        with isolate_rng(0), evaluating(self.request.model), torch.no_grad():
            return self.ranks.gather(float(self.request.score(self.request.model)))[0]

    def _commit(self, record: Record, changes: Changes, receipt: Receipt) -> Receipt:
        request = self.request
        if request.confirm and not request.confirm(receipt):
            raise _Declined("The request was not confirmed, so nothing changed.")
        if self.writer:
            if request.loaded_from in receipt.remaining_checkpoints:
                saved.note_digest(record.manifest, str(request.loaded_from))
            checkpoint = checkpoint_of(request.model, record, changes.progress, self.maker, receipt)
            effect = self.method.effect
            ledger.commit(self.writer, self.store, record, changes, request.subject, effect, checkpoint, receipt)
        return receipt


def _is_read_first(file: File) -> bool:
    """Return whether a plan is made from this file."""
    return file.name.startswith(("index-", "roster-"))


def _end_without_data(session: Session) -> None:
    changes = session.changes
    if changes.scrubbed is None and session.options.commit:
        scrub_for_another_method(session, None)
    changes.checks = dict.fromkeys(("forgetting", "retained", "validation"), Check.unknown(NO_DATA))


def _is_finite(model: nn.Module) -> bool:
    return all(
        p.isfinite().all() for p in parameters_of(model).values() if not is_quantised(p) and p.element_size() > 1
    )


@torch.no_grad()
def _round_as_trained(model: nn.Module, original: dict[str, Tensor], precision: str) -> None:
    """A half-precision run's checkpoint loads as float32. The next Trainer will round it, and must find it known."""
    half = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision)
    for name, parameter in parameters_of(model).items() if half else ():
        given = original.get(name)
        if given is not None and given.is_floating_point() and torch.equal(given.to(half).to(given.dtype), given):
            parameter.copy_(parameter.to(half))
