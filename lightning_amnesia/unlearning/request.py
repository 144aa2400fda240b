"""One request, from the checked arguments to the receipt. If it fails before its commit, nothing has changed."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.errors import RequestError, StoreError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.frameworks import isolate_rng
from lightning_amnesia.recording import internals
from lightning_amnesia.recording.callback import AmnesiacCallback
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.samples import SampleIds
from lightning_amnesia.recording.weights import parameters_of, weights_hash
from lightning_amnesia.store import manifest
from lightning_amnesia.store.manifest import KnownWeights
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning import fitting, ledger, strength
from lightning_amnesia.unlearning.context import Context, Outcome
from lightning_amnesia.unlearning.plan import Plan, already_served, make_plan, resolve
from lightning_amnesia.unlearning.subtraction import prepare


@dataclass
class Request:
    """The arguments of `Unlearner.unlearn`."""

    model: Any
    samples: Any
    groups: Any
    data: Any
    method: str
    repair: float | None
    strength: float | None
    fade: float | None
    ids: SampleIds
    metrics: ForgettingMetrics | None
    trainer_kwargs: dict[str, Any]
    commit: bool
    model_factory: Callable[[], Any] | None
    copies: int | None
    predict: Predict | None
    seed: int | None
    progress: bool
    loaded_from: str | None

    def trains(self, keep: str) -> bool:
        return self.repair != 0 or keep == "snapshots" or self.method == "retrain"


def serve(request: Request, store: DeltaStore, writer: StoreWriter | None, trainer: Any, together: bool) -> Receipt:
    """`writer` is None for a trial, and on every rank but the first."""
    start, model = time.perf_counter(), request.model
    store.check_files()
    numbers, groups = resolve(store, request.samples, request.groups)
    weights = weights_hash(parameters_of(model))
    mark = _locate(request, store, weights)
    fresh = np.setdiff1d(numbers, list(already_served(store, request.method)))
    if not len(fresh):
        return _repeated(store, numbers, model, weights)
    plan = make_plan(store, fresh, groups, mark.serial)
    if request.method == "amnesiac":
        if mark.altered:
            plan.obstacle = "Something other than the optimiser changed these weights after their last step."
        plan.require_subtraction()

    context = _make_context(request, store, plan, mark, weights, trainer)
    data = fitting.find_data(model, request.data) if trainer else None
    receipt = None
    try:
        measured = (
            {"before": request.metrics.log_to(context.loggers, model, context.logger_step)} if request.metrics else {}
        )
        with isolate_rng(context.seed):
            outcome = _apply(request, context, trainer, data)
        if not all(parameter.isfinite().all() for parameter in parameters_of(model).values()):
            raise RequestError("The weights are no longer finite. Try a lower strength, or method='retrain'.")
        logger_step = context.logger_step + max(outcome.steps, 1)
        if request.metrics:
            measured["after"] = request.metrics.log_to(context.loggers, model, logger_step)
        for logger in context.loggers:
            logger.finalize("success")
        receipt = _make_receipt(store, context, outcome, weights_hash(parameters_of(model)), measured)
        if request.loaded_from and request.loaded_from not in (*receipt.remaining_checkpoints, str(store.checkpoint)):
            receipt.remaining_checkpoints.append(request.loaded_from)
        receipt.seconds = round(time.perf_counter() - start, 3)

        def finish() -> Receipt:
            if writer:
                ledger.commit(
                    writer,
                    outcome.transaction,
                    model,
                    receipt,
                    ledger.updates_to_erase(store, plan, context.method),
                    logger_step,
                )
            return receipt

        ranks = Ranks(together)
        ranks.gather(None)  # nothing is erased while another rank may still be reading
        return ranks.from_first(finish)
    except BaseException:
        if not (writer and receipt and ledger.is_committed(store.path, receipt)):
            with torch.no_grad():
                for name, tensor in _tensors(model).items():
                    if name in context.original:
                        tensor.copy_(context.original[name])
            with suppress(StoreError):  # what is left is unnamed, and the next writer removes it
                writer and writer.recover()
        raise


def _tensors(model: Any) -> dict[str, Tensor]:
    return parameters_of(model) | {internals.plain_name(name): buffer for name, buffer in model.named_buffers()}


def _locate(request: Request, store: DeltaStore, weights: str) -> KnownWeights:
    if request.method == "retrain":  # the old weights are only overwritten, so any will do
        logger_step = store.manifest.known_weights[-1].logger_step if store.manifest.known_weights else 0
        return KnownWeights(weights, store.manifest.head, len(store.manifest.requests), logger_step)
    return ledger.recognise(store, request.model, weights)


def _repeated(store: DeltaStore, numbers: np.ndarray, model: Any, weights: str) -> Receipt:
    ledger.recognise(store, model, weights)
    pairs = zip(store.manifest.requests, store.receipts(), strict=True)
    last = [receipt for entry, receipt in pairs if np.isin(numbers, entry.samples).any()][-1]
    return replace(last, repeated=True, checkpoint=store.checkpoint)


def _make_context(
    request: Request, store: DeltaStore, plan: Plan, mark: KnownWeights, weights: str, trainer: Any
) -> Context:
    transaction = Transaction(store.path, manifest.load(store.path))
    content = transaction.manifest
    content.head, transaction.altered = mark.serial, mark.altered
    if request.method == "retrain":
        content.head, content.snapshots, transaction.altered = -1, [], False
        content.training.pop("moved", None)
    optimizers = len({optimizer for optimizer, _ in content.slots})
    default = strength.default_repair(plan.training_steps // max(optimizers, 1), strength.hit_fraction(plan, content))
    steps = default if request.repair is None else fitting.repair_steps(request.repair, plan.training_steps, optimizers)
    changing = {name for _, name in content.slots}
    original = {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in _tensors(request.model).items()
        if name in changing or tensor.requires_grad or name not in content.parameters or request.method == "retrain"
    }
    untrained = store.index.unvisited(store.registry.size) if trainer and request.method != "retrain" else np.arange(0)
    step_size = int(store.index.steps()["samples"][plan.lineage].sum()) / max(len(plan.lineage), 1)
    return Context(
        method=request.method,
        plan=plan,
        transaction=transaction,
        ids=_sample_ids(request, store) if trainer else request.ids,
        excluded=content.forgotten() | set(plan.numbers.tolist()),
        untrained=untrained,
        weights=weights,
        original=original,
        steps=steps,
        passes=steps * step_size / max(store.registry.size - len(untrained), 1),
        default_steps=max(default, 1),
        strength=request.strength,
        fade=request.fade,
        logger_step=mark.logger_step,
        seed=int(weights[:7], 16) if request.seed is None else request.seed,
        commit=request.commit,
        progress=request.progress,
        metrics=request.metrics,
        copies=request.copies,
        predict=request.predict or (request.metrics.predict if request.metrics else None),
        loggers=fitting.loggers_for(request.model, request.metrics, trainer, request.trainer_kwargs, content.training),
    )


def _sample_ids(request: Request, store: DeltaStore) -> SampleIds:
    """How to name today's samples: as the user says, or else as the training run did where that is safe."""
    ids, recorded = request.ids, store.manifest.training.get("ids_from_batch")
    if ids.keyed:
        return ids
    trainer = internals.attached_trainer(request.model)
    for callback in trainer.callbacks if trainer else ():
        if isinstance(callback, AmnesiacCallback) and callback.path == store.path:
            same_data = request.data is None or request.data is internals.given_training_data(trainer)
            given = callback.ids.sample_ids if same_data else None
            return replace(ids, sample_ids=given, ids_from_batch=callback.ids.ids_from_batch)
    if isinstance(recorded, dict):
        raise RequestError("Training read its ids with a function. Pass the same one as ids_from_batch=...")
    return replace(ids, ids_from_batch=recorded)


def _apply(request: Request, context: Context, trainer: Any, data: Any) -> Outcome:
    if trainer is None:
        outcome, subtraction = Outcome(context.transaction), prepare(context, request.model)
        subtraction.all_at_once()
        subtraction.report(outcome)
        return outcome
    if request.method != "retrain":
        return fitting.fit(trainer, request.model, data, context)
    assert request.model_factory
    new = request.model_factory()
    given = {tensor.data_ptr() for name, tensor in parameters_of(request.model).items() if tensor.requires_grad}
    if given & {tensor.data_ptr() for tensor in parameters_of(new).values()}:
        raise RequestError("model_factory returned the trained model or parts of it. It must make a new one.")
    if context.transaction.manifest.find_weights(weights_hash(parameters_of(new))):
        raise RequestError("model_factory returned trained weights. It must make the model as it was before training.")
    last = internals.attached_trainer(request.model)
    validation = internals.given_validation_loaders(last) if last else None  # a scheduler may watch a validation metric
    outcome = fitting.fit(trainer, new, new if data is request.model else data, context, validation)
    targets, values = _tensors(request.model), _tensors(new)
    if {name: t.shape for name, t in targets.items()} != {name: t.shape for name, t in values.items()}:
        raise RequestError("model_factory made a model of another shape. It must make the one that was recorded.")
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(values[name])
    return outcome


def _make_receipt(
    store: DeltaStore, context: Context, outcome: Outcome, after: str, measured: dict[str, Any]
) -> Receipt:
    plan, subtracted = context.plan, context.method == "amnesiac"
    warnings = [*(plan.warnings if subtracted else ()), *outcome.warnings]
    if subtracted and plan.recommended != "amnesiac" and not any(w.startswith("Low coverage") for w in warnings):
        warnings.append(plan.advice)
    if context.method != "retrain" and (left := len(np.setdiff1d(store.lineage, plan.lineage))):
        warnings.append(f"These are not the newest weights: {left:,} later steps are not part of the result.")
    if context.method == "finetune":
        warnings.append("Fine-tuning alone removes little of a sample. method='amnesiac' or 'retrain' can follow.")
    kept = len(plan.held) if context.method == "finetune" or not context.commit else 0
    snapshots = (outcome.transaction.manifest if context.commit else store.manifest).snapshots
    return Receipt(
        number=None,
        time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        method=context.method,
        samples=plan.samples,
        groups=plan.groups,
        steps=plan.steps if subtracted else [],
        total_steps=plan.total_steps,
        coverage=plan.coverage,
        batch_mates=plan.batch_mates if subtracted else 0,
        strength=outcome.strength,
        strength_reason=outcome.reason,
        fade=outcome.fade,
        repair_steps=outcome.steps,
        seconds=0.0,
        weights_before=context.weights,
        weights_after=after,
        metrics=measured,
        remaining_rows=kept,
        remaining_snapshots=[snapshot.name for snapshot in snapshots],
        remaining_checkpoints=ledger.holders(store, plan),
        warnings=warnings,
    )
