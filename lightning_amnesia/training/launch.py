"""Running one of a request's fits: `Trainer.fit` on a module of the request's own, without the forgotten samples."""

import copy
import gc
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from lightning.pytorch import Callback, LightningModule
from torch import multiprocessing
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.frameworks import callback_types, overrides, quiet_lightning
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.changes import Changes, RequestOptions
from lightning_amnesia.training.curves import Curves
from lightning_amnesia.training.fit import Fit, Hooks, Report
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.record import Record
from lightning_amnesia.training.request_data import RequestData
from lightning_amnesia.training.stand_ins import SaveBestStandIn
from lightning_amnesia.training.trainer import TrainerMaker, differences, usable_callbacks


@dataclass
class Launcher:
    """Runs fits, and adds what they do to the request's record and changes. Repairs and exact methods share it."""

    trainers: TrainerMaker
    record: Record
    data: RequestData
    options: RequestOptions
    changes: Changes
    curves: Curves
    changeable: set[str]  # the tensors that make up a fit's result
    set_after_training: set[str]  # those of them that a hook set after the run's last step

    def without_trace(self) -> "Launcher":
        """Return a launcher whose fits record and log nothing, and add nothing to the request's changes."""
        given = {name: value for name, value in self.trainers.given.items() if name != "logger"}
        return replace(
            self,
            trainers=replace(self.trainers, given=given),
            record=copy.copy(self.record),
            options=replace(self.options, commit=False),
            changes=replace(self.changes, notices=[], doubts=[]),
            curves=Curves(),
        )

    def fit(self, trainer: RequestTrainer, module: LightningModule, data: Data | None, hooks: Hooks[Report]) -> Report:
        """Train `module` on the retained part of `data`, and return what the hooks' `on_end` returns."""
        run, scratch, replays = self.record.run, self.trainers.scratch, hooks.kind == TRAINING
        fit = Fit(trainer, self.record, self.data, self.options, self.changes, self.curves)
        handover = Path(scratch, f"outcome-{uuid4().hex}") if request_fit.spawns(trainer) else None
        loop = RequestLoop(fit, hooks, self.changeable, self.set_after_training, scratch, handover)
        if hooks.gives_result:
            self.changes.notices += differences(trainer, run)
        if trainer.strategy.root_device.type != "cpu":
            gc.collect()  # an earlier Trainer, such as a control's, may still hold the device's memory
        hooks.configure(fit)
        trainers.callbacks_of(trainer).insert(0, loop)
        trainer.around_run = loop.running
        trainers.continue_curves_from(trainer, self.changes.progress.logger_step)

        with ExitStack() as stack:
            stack.enter_context(quiet_lightning())
            stack.enter_context(_raising_interrupts(loop))
            if handover:  # by default, each tensor that goes to another process keeps a file handle open
                stack.callback(multiprocessing.set_sharing_strategy, multiprocessing.get_sharing_strategy())
                multiprocessing.set_sharing_strategy("file_system")
            stack.enter_context(finding.borrowing_datamodule(data, self.data.is_set_up))
            stack.enter_context(request_fit.changing_own_callbacks(module, partial(_own_callbacks, replays)))
            if not overrides(module, "configure_optimizers"):
                make = partial(optimizers.from_the_record, module, run)
                stack.enter_context(request_fit.making_optimizers(module, make))
            trainer.fit(module, data, None if finding.is_datamodule(data) else self._validation(replays))

        outcome = pickle.loads(handover.read_bytes()) if handover and handover.exists() else loop.outcome
        if outcome is None:
            raise RequestError("The request's Trainer ended without training. Check `data` and `trainer_kwargs`.")
        self.record.transaction = outcome.transaction
        self.changes.replace_with(outcome.changes)
        if not replays and not handover:
            self.data.is_set_up |= finding.stays_set_up(data)
        return outcome.report

    def _validation(self, replays: bool) -> Data | None:
        """Return the fit's validation loaders. A replay prefers the training's own, which may have steered it."""
        given, last = self.data.validation, self.data.last_validation
        if isinstance(given, DataLoader) and (last is None or not replays):
            return given
        return last


def _own_callbacks(replays: bool, configured: Sequence[Callback] | Callback) -> list[Callback]:
    """Return those of the module's `configure_callbacks` that a request runs, and one of ours that must come last."""
    usable = usable_callbacks(configured, replays)
    return [*(each for each in usable if not isinstance(each, callback_types("ProgressBar"))), SaveBestStandIn()]


@contextmanager
def _raising_interrupts(loop: RequestLoop[Report]) -> Iterator[None]:
    """Raise Ctrl-C as a KeyboardInterrupt. Lightning turns it into an exit, and ignores the signal from then on."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        if not isinstance(loop.exception, KeyboardInterrupt):
            raise
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)
    if isinstance(loop.exception, KeyboardInterrupt):
        raise loop.exception
