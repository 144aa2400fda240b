"""Unlearner: the front door for deletion requests."""

import math
import os
import warnings
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import AmnesiaWarning, RequestError
from lightning_amnesia.store import manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.registry import as_ids
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning.plan import METHODS, Plan, make_plan, resolve

if TYPE_CHECKING:
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics


class Unlearner:
    """Takes samples out of a model that was trained with `AmnesiacCallback(path)`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        manifest.load(self.path)

    def plan(self, samples: Any = (), *, groups: Any = (), model: Any = None) -> Plan:
        """What a request would subtract from the newest weights, or from `model`'s. Changes nothing.

        If subtraction cannot serve the samples this raises, as `unlearn` would, and names the methods that can.
        """
        store = DeltaStore(self.path)
        last = store.manifest.head
        if model is not None:
            from lightning_amnesia.recording.weights import parameters_of, weights_hash
            from lightning_amnesia.unlearning.ledger import recognise

            last = recognise(store, model, weights_hash(parameters_of(model))).serial
        plan = make_plan(store, *resolve(store, samples, groups), last)
        plan.require_subtraction()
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
    ) -> Receipt:
        """Change `model` in place. If this fails or is interrupted before its commit, model and store are as they were.

        Args:
            model: the LightningModule, with weights that the recorded run or the last request left.
            samples: the ids to forget.
            groups: group labels to forget.
            data: the training DataLoader or LightningDataModule; we leave the forgotten samples out.
            method: "amnesiac", "relabel", "finetune" or "retrain".
            repair: the share of the training steps to train on for; 0 only subtracts; None is ours to choose.
            strength: the share of the recorded sum to subtract; None is ours to choose.
            sample_ids: the ids of `data`'s rows as they are today.
            metrics: a ForgettingMetrics, run before, during and after.
            trainer_kwargs: options for the request's Trainer: devices, logger, ...
            commit: False changes the model and leaves the store as it is.
            ids_from_batch: as for AmnesiacCallback; needed only if that was a function.
            model_factory: for "retrain": makes the model as it was before training.
            copies: for "relabel": how often each sample is shown with a wrong label.
            predict: for "relabel": `predict(model, batch)` gives (logits, labels) if the model's forward does not.
            seed: for the repair's shuffling; by default it follows from the weights.
            progress: False hides the progress bars.
            check_data: False skips comparing rows of `data` with those that were trained on.
            loaded_from: the checkpoint that `model` came from, for the receipt's list of files to delete.
            fade: how far the repair shrinks the layers before it grows them back; 0 is not at all; None is ours to
                choose, and 0 if `strength` is given.
        """
        from lightning_amnesia.recording import internals
        from lightning_amnesia.recording.ranks import Ranks
        from lightning_amnesia.recording.samples import SampleIds
        from lightning_amnesia.unlearning import fitting
        from lightning_amnesia.unlearning.request import Request, serve

        _check_options(method, repair, strength, model_factory, copies)
        _check_fade(fade, method, repair)
        model = internals.uncompiled(model)
        fitting.check_model(model)
        ids = SampleIds(
            None if sample_ids is None else as_ids(sample_ids, "sample_ids"), ids_from_batch, check_data=check_data
        )
        request = Request(
            model=model,
            samples=samples,
            groups=groups,
            data=data,
            method=method,
            repair=repair,
            strength=strength,
            fade=fade,
            ids=ids,
            metrics=metrics,
            trainer_kwargs=dict(trainer_kwargs or {}),
            commit=commit,
            model_factory=model_factory,
            copies=copies,
            predict=predict,
            seed=seed,
            progress=progress,
            loaded_from=None if loaded_from is None else os.path.abspath(loaded_from),
        )
        store, given = DeltaStore(self.path), request.trainer_kwargs
        trainer = fitting.make_trainer(model, store, method, given) if request.trains(store.manifest.keep) else None
        together = fitting.runs_on_every_rank(trainer, given)
        first = not together or (trainer.is_global_zero if trainer else Ranks(True).rank == 0)
        writer = StoreWriter(self.path) if commit and first else None
        try:
            if writer:
                writer.recover()
            receipt = serve(request, DeltaStore(self.path), writer, trainer, together)
        finally:
            if writer:
                writer.close()
        for message in receipt.warnings:
            if message.startswith("Low coverage") and not receipt.repeated:
                warnings.warn(message, AmnesiaWarning, stacklevel=2)
        return receipt


def _check_options(method: str, repair: Any, strength: Any, model_factory: Any, copies: int | None) -> None:
    if method not in METHODS:
        raise RequestError(f"method={method!r} is unknown. Choose from {', '.join(map(repr, METHODS))}.")
    for name, value in (("repair", repair), ("strength", strength)):
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf
        ):
            raise RequestError(f"{name}={value!r} is not a share. Pass a number such as 0.1, or None for our choice.")
    if repair is not None and repair > 10:
        raise RequestError(
            f"repair={repair} is a share of the training steps, not a count; 0.1 is a tenth. The limit is 10."
        )
    if strength == 0:
        raise RequestError("strength=0 would erase the samples' rows and subtract nothing. Use method='finetune'.")
    if strength is not None and method != "amnesiac":
        raise RequestError(f"method={method!r} subtracts nothing, so it has no strength. Leave strength out.")
    if repair == 0 and method in ("relabel", "finetune"):
        raise RequestError(f"method={method!r} works by training, so repair=0 would do nothing. Leave repair out.")
    if method == "retrain" and not callable(model_factory):
        raise RequestError("method='retrain' needs model_factory=..., a function that makes the untrained model.")
    if copies is not None and copies < 1:
        raise RequestError(f"copies={copies} would relabel nothing. Pass 1 or more.")


def _check_fade(fade: Any, method: str, repair: float | None) -> None:
    if fade is not None and (isinstance(fade, bool) or not isinstance(fade, Real) or not 0 <= float(fade) < 1):
        raise RequestError(f"fade={fade!r} is not a share below 1. Pass a number such as 0.3, or None for our choice.")
    if fade and (method != "amnesiac" or repair == 0):
        raise RequestError("Only the repair after a subtraction fades the layers. Leave fade out.")
