"""What a method may do."""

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
    """A method's access to the model and to training. All of that leaves the samples out, and is recorded.

    Its `model` is the user's LightningModule, which the method changes in place.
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
        self._open = ExitStack()

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self.record.run

    def repair(self, share: float | None = None) -> None:
        """Train on for this share of the training steps; by default a tenth."""
        self.train(Repair(share))

    def train(self, hooks: Repair) -> Any:
        """Run a repair that a subclass of `Repair` shapes, and return what its `on_end` returns.

        It trains a copy of the model, and the model then receives the result.
        """
        self._begin_training()
        return run_repair(self._launcher, self._given, hooks)

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Do `work` in one process. Under DDP, every rank then gets its result and its model's tensors."""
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
        """Do `work` as `on_first_rank` does, with the model and the data set up for passes that train nothing.

        Unless it `needs_data`, data that cannot be opened or scored only becomes the passes' `failure`.
        """

        def attach_and_work() -> T:
            if self._passes is None:
                launcher = self._launcher
                trainer = launcher.trainers.for_one_device(self.model, self.run)
                passes = Passes(
                    trainer,
                    self.record,
                    launcher.data,
                    self.options,
                    self.changes,
                    launcher.curves,
                    self._given.original,
                )
                self._passes = self._open.enter_context(attached(passes, self.model, launcher.trainers, needs_data))
            return work(self._passes)

        return self.on_first_rank(attach_and_work)

    def close(self) -> None:
        """End the set-up of `with_passes`. A request does that before any fit, and at its end."""
        self._passes = None
        self._open.close()

    def _begin_training(self) -> None:
        if isinstance(self.model, PlainNetwork):
            raise RequestError(CANNOT_TRAIN)
        self.close()

    def replay(
        self, point: RestorePoint | None, model_factory: Callable[[], LightningModule] | None = None
    ) -> tuple[RestorePoint | None, int]:
        """Go back to `point`, or with None stay, and repeat the later steps with fresh objects.

        Returns the point that it could start from, and how many samples the data lacked.
        """
        self.close()
        run = ExactRun(self._launcher, self._given)
        if point is None:
            run.stay()
            return None, 0
        self._begin_training()
        return run.rewind(point, model_factory)

    def restart(self, start: RestorePoint | Callable[[], LightningModule]) -> int:
        """Run every recorded fit again, from a first restore point or a new model. Returns the count of absent rows."""
        self._begin_training()
        return ExactRun(self._launcher, self._given).retrain(start)
