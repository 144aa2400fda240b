"""What a method may do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from lightning.pytorch import LightningModule

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.distributed import alone
from lightning_amnesia.internals.request_fit import is_single_device
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.store.manifest import RestorePoint
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.attach import attached
from lightning_amnesia.training.data import training_data
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.launch import run_fit
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.plain import CANNOT_TRAIN, PlainNetwork
from lightning_amnesia.training.repair import Repair
from lightning_amnesia.training.replay.run import ExactRun
from lightning_amnesia.training.trainer import make_trainer, one_process
from lightning_amnesia.weights import load_tensors, tensors_of

T = TypeVar("T")


class Session:
    """A method's access to the model and to training. All of that leaves the samples out, and is recorded.

    Its `model` is the user's LightningModule, which the method changes in place.
    """

    def __init__(
        self,
        model: LightningModule,
        job: Job,
        trainer: RequestTrainer | None,
        ranks: Ranks,
        undo: list[Callable[[], None]],
    ) -> None:
        self.model, self._job, self._ranks, self._undo = model, job, ranks, undo
        self._unused_trainer = trainer
        self._passes: Passes | None = None
        self._open = ExitStack()

    @property
    def run(self) -> TrainingRun:
        """The recorded run's settings."""
        return self._job.run

    def repair(self, share: float | None = None) -> None:
        """Train on for this share of the training steps; by default a tenth."""
        self.train(Repair(share))

    def train(self, hooks: Hooks[Report]) -> Report:
        """Run a fit that `hooks` shape, such as a subclass of `Repair`, and return what their `on_end` returns."""
        self._begin_training()
        job, trainer, self._unused_trainer = self._job, self._unused_trainer, None
        if trainer is None:
            trainer = make_trainer(self.model, job.settings.trainer_kwargs, job.run, job.scratch)
        data = training_data(self.model, job.settings.data, job.settings.ids)
        return run_fit(job, trainer, self.model, data, hooks)

    def on_first_rank(self, work: Callable[[Job], T]) -> T:
        """Do `work` in one process. Under DDP, every rank then gets its result and its model's tensors."""
        job, ranks = self._job, self._ranks
        if not ranks.together:
            return work(job)

        def work_alone() -> tuple[T, object]:
            with alone():
                return work(job), job.changes

        result, job.changes = ranks.from_first(work_alone)  # type: ignore[assignment]
        tensors = tensors_of(self.model)
        for name in job.original:
            values = ranks.from_first(lambda name=name: tensors[name].detach().cpu())  # type: ignore[misc]
            load_tensors(self.model, {name: values} if ranks.rank else {})
        return result

    def with_passes(self, work: Callable[[Passes], T], needs_data: bool = True) -> T:
        """Do `work` as `on_first_rank` does, with the model and the data set up for passes that train nothing.

        Unless it `needs_data`, data that cannot be opened or scored only becomes the passes' `failure`.
        """

        def attach_and_work(job: Job) -> T:
            if self._passes is None:
                trainer, self._unused_trainer = self._unused_trainer, None
                if trainer is None or not is_single_device(trainer):
                    options = one_process(job.settings.trainer_kwargs, job.run)
                    trainer = make_trainer(self.model, options, job.run, job.scratch)
                self._passes = self._open.enter_context(attached(job, trainer, self.model, needs_data))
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
        run = ExactRun(self._job, self.model, self._undo)
        if point is None:
            run.stay()
            return None, 0
        self._begin_training()
        return run.rewind(point, model_factory)

    def restart(self, start: RestorePoint | Callable[[], LightningModule]) -> int:
        """Run every recorded fit again, from a first restore point or a new model. Returns the count of absent rows."""
        self._begin_training()
        return ExactRun(self._job, self.model, self._undo).retrain(start)
