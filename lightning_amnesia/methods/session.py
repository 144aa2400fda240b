"""`Session`: the operations that a method can use on the model and the data."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from lightning.pytorch import LightningModule

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.distributed import alone
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.training.attach import attached
from lightning_amnesia.training.changes import Changes
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.plain import CANNOT_TRAIN, PlainNetwork
from lightning_amnesia.training.repair import Repair, run_repair
from lightning_amnesia.training.replay.run import ExactRun
from lightning_amnesia.weights import load_tensors, tensors_of

T = TypeVar("T")


class Session:
    """Lets a method train or evaluate the model on the run's data. `Method.run` receives one.

    `session.model` is the user's LightningModule, which the method changes in place. Training through the session
    leaves out the forgotten samples, and is recorded in the store so that later requests can follow.
    """

    def __init__(self, given: GivenModel, launcher: Launcher, ranks: Ranks) -> None:
        self.model = given.module
        self.record = launcher.record
        self.options = launcher.options
        self.changes = launcher.changes
        self._given = given
        self._launcher = launcher
        self._ranks = ranks
        self._passes: Passes | None = None
        self._passes_cleanup = ExitStack()

    @property
    def run(self) -> TrainingRun:
        """The settings of the recorded training, such as its precision and optimisers."""
        return self.record.run

    def repair(self, share: float | None = None) -> None:
        """Continue training on the retained data, for this fraction of the run's steps. The default is a tenth."""
        self.train(Repair(share))

    def train(self, hooks: Repair) -> Any:
        """Train as `repair` does, with the hooks of a `Repair` subclass, and return what its `on_end` returns.

        The fit trains a copy of the model. `session.model` receives the weights when the fit has ended.
        """
        self._begin_training()
        return run_repair(self._launcher, self._given, hooks)

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Call `work()` on rank 0 only, and return its result. Other ranks receive that and rank 0's weights."""
        ranks = self._ranks
        if not ranks.together:
            return work()

        def work_alone() -> tuple[T, Changes, Transaction]:
            with alone():
                return work(), self.changes, self.record.transaction

        result, changes, self.record.transaction = ranks.from_first(work_alone)
        self.changes.replace_with(changes)
        tensors = tensors_of(self.model)
        for name in self._given.original:
            values = ranks.from_first(tensors[name].detach().cpu)
            if ranks.rank:
                load_tensors(self.model, {name: values})
        return result

    def with_passes(self, work: Callable[[Passes], T], needs_data: bool = True) -> T:
        """Call `work(passes)` on rank 0 as `on_first_rank` does, to evaluate the model without training it.

        The `Passes` object scores the model on batches of retained, forgotten and validation samples. Data that cannot
        be opened or scored raises an error. With `needs_data=False`, the error is put in `passes.failure` instead.
        """
        return self.on_first_rank(lambda: work(self._open_passes(needs_data)))

    def replay(
        self, point: RestorePoint | None, model_factory: Callable[[], LightningModule] | None = None
    ) -> tuple[RestorePoint | None, int]:
        """Restore `point` in a new module, and repeat the later recorded steps without the forgotten samples.

        With None for `point`, keep the present weights. Return the restore point that was actually used, and the
        number of retained samples that the data lacked.
        """
        self.close()
        run = ExactRun(self._launcher, self._given)
        if point is None:
            run.stay()
            return None, 0
        self._begin_training()
        return run.rewind(point, model_factory)

    def restart(self, start: RestorePoint | Callable[[], LightningModule]) -> int:
        """Run every recorded fit again, without the forgotten samples.

        `start` is the run's first restore point, or a function that makes an untrained model. Return the number of
        retained samples that the data lacked.
        """
        self._begin_training()
        return ExactRun(self._launcher, self._given).retrain(start)

    def close(self) -> None:
        """Detach the model from the Trainer of `with_passes`. This happens before any fit, and when a request ends."""
        self._passes = None
        self._passes_cleanup.close()

    def _open_passes(self, needs_data: bool) -> Passes:
        """Return the session's `Passes`, and attach the model and the data to them on first use."""
        if self._passes is None:
            launcher = self._launcher
            passes = Passes(
                trainer=launcher.trainers.for_one_device(self.model, self.run),
                record=self.record,
                data=launcher.data,
                options=self.options,
                changes=self.changes,
                curves=launcher.curves,
                original=self._given.original,
            )
            attaching = attached(passes, self.model, launcher.trainers, needs_data)
            self._passes = self._passes_cleanup.enter_context(attaching)
        return self._passes

    def _begin_training(self) -> None:
        if isinstance(self.model, PlainNetwork):
            raise RequestError(CANNOT_TRAIN)
        self.close()
