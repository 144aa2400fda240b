"""Unlearner: the front door for deletion requests."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import AmnesiaError, AmnesiaWarning, RequestError, as_request_error
from lightning_amnesia.store import manifest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.registry import as_ids
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning.methods import METHODS, Method
from lightning_amnesia.unlearning.plan import Plan, make_plan, resolve
from lightning_amnesia.unlearning.request import Request

if TYPE_CHECKING:
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics

_LOUD = ("low-coverage", "not-recovered", "partly-subtracted")  # these also become Python warnings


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
        start = None
        if model is not None:
            from lightning_amnesia.recording.weights import parameters_of, weights_hash
            from lightning_amnesia.unlearning.ledger import recognise

            start = recognise(store, model, weights_hash(parameters_of(model)))
        plan = make_plan(store, *resolve(store, samples, groups), start)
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
        validation: Any = None,
        tolerance: float | None = None,
        confirm: Callable[[Receipt], bool] | None = None,
    ) -> Receipt:
        """Change `model` in place. If this fails or is interrupted before its commit, model and store are as they were.

        Args:
            model: the LightningModule, with weights that the recorded run or the last request left.
            samples: the ids to forget.
            groups: group labels to forget.
            data: the training DataLoader or LightningDataModule; we leave the forgotten samples out.
            method: "amnesiac", "relabel", "finetune" or "retrain".
            repair: the fraction of the training steps to train on for; 0 only subtracts; None is ours to choose.
            strength: the fraction of the recorded sum to subtract; None is ours to choose.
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
            fade: how far to pull the weights towards the anchor, an early model; 0 is not at all; None is ours to
                choose, and 0 if `strength` is given.
            validation: unseen data; by default the DataModule's, the last Trainer's or the model's.
            tolerance: refuse, changing nothing, if the validation loss ends higher by more than this fraction.
            confirm: gets the receipt just before the commit, and returns whether to go ahead.
        """
        from lightning_amnesia.recording.samples import SampleIds
        from lightning_amnesia.unlearning.training.validation import check_validation

        if not isinstance(method, str) or method not in METHODS:
            raise RequestError(f"method={method!r} is unknown. Choose from {', '.join(map(repr, METHODS))}.")
        given_ids = None if sample_ids is None else as_ids(sample_ids, "sample_ids")
        request = Request(
            model=_checked(model),
            samples=as_ids(() if samples is None else samples),
            groups=as_ids(() if groups is None else groups, "groups"),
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
        )
        check_validation(validation)
        METHODS[method].check(request)
        try:
            receipt = self._serve(request, METHODS[method])
        except (AmnesiaError, Warning):  # a warning, if the caller has made those errors
            raise
        except Exception as error:
            raise as_request_error(error) from error
        for code, text in zip(receipt.warning_codes, receipt.warnings, strict=False):
            if code in _LOUD and not receipt.repeated:
                warnings.warn(AmnesiaWarning(text, code), stacklevel=2)
        return receipt

    def _serve(self, request: Request, method: Method) -> Receipt:
        try:
            return self._attempt(request, method, within_run=False)
        except IndexError as error:  # a module may keep a table with an entry for each of the run's steps
            if method.from_scratch:
                raise
            with suppress(Exception):
                return self._attempt(request, method, within_run=True)
            raise error

    def _attempt(self, request: Request, method: Method, within_run: bool) -> Receipt:
        from lightning_amnesia.recording.ranks import Ranks
        from lightning_amnesia.unlearning.training.trainer import make_trainer, runs_on_every_rank
        from lightning_amnesia.unlearning.transaction import Attempt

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
            return Attempt(
                request, method, DeltaStore(self.path), writer, trainer, together, scratch, within_run
            ).serve()


def _checked(model: Any) -> Any:
    from torch import nn

    from lightning_amnesia.internals.tensors import uncompiled
    from lightning_amnesia.recording.weights import is_sharded

    if not isinstance(model, nn.Module):
        raise RequestError(f"`model` is a {type(model).__name__}. Pass the LightningModule; load a checkpoint first.")
    if any(map(is_sharded, model.parameters())):
        raise RequestError(
            "The model is sharded. Load its checkpoint into a whole model in one process, and pass that."
        )
    return uncompiled(model)
