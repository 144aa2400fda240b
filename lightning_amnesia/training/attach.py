"""Setting a module and its data up as a fit would, for passes that take no optimiser step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import torch
from lightning.pytorch import Callback, LightningModule

from lightning_amnesia.errors import AmnesiaError, CannotMeasure, RequestError, StoreError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import isolate_rng, overrides, quiet_lightning
from lightning_amnesia.internals.request_trainer import RequestTrainer, Timeline
from lightning_amnesia.internals.tensors import SampleGradients, keeping_layers
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.loaders import WrongRows
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.checker import checking
from lightning_amnesia.training.held_out import HeldOut
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.launch import as_found
from lightning_amnesia.training.loop import kept_files
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.trainer import as_list, differences, usable_callbacks
from lightning_amnesia.training.validation import first_loader, validation_data
from lightning_amnesia.weights import borrowing, tensors_of

_START_HOOKS = "on_fit_start", "on_train_start", "on_train_epoch_start"


@contextmanager
def attached(job: Job, trainer: RequestTrainer, model: LightningModule, needs_data: bool) -> Iterator[Passes]:
    """Yield passes over the request's data. Afterwards the module is as it was found, apart from its tensors' values.

    Unless the request `needs_data`, data that cannot be opened or scored only becomes `Passes.failure`.
    """
    passes, guard = Passes(trainer, job), FileGuard(job.scratch, job.transaction.folder)
    with ExitStack() as stack:
        for context in (quiet_lightning(), guard.active(), as_found(model), keeping_attributes(model), muted(model)):
            stack.enter_context(context)
        stack.enter_context(keeping_layers(model))
        stack.enter_context(passes.patches)
        with isolate_rng(job.seed):
            _open(passes, model, needs_data)
        yield passes
    job.changes.notices += kept_files(guard)
    job.changes.notices += passes.sources[0].notices if passes.sources else ()


def _open(passes: Passes, model: LightningModule, needs_data: bool) -> None:
    job, trainer, data = passes.job, passes.trainer, None

    @contextmanager
    def as_far_as_needed(*tolerated: type[Exception]) -> Iterator[None]:
        try:
            yield
        except tolerated as error:
            if needs_data or isinstance(error, (WrongRows, StoreError)):
                raise
            passes.failure = passes.failure or (CannotMeasure(str(error)) if isinstance(error, AmnesiaError) else error)

    with as_far_as_needed(AmnesiaError):
        finding.check_hooks(model, job.settings.data, job.settings.ids, job.run)
        data = finding.training_data(model, job.settings.data, job.settings.ids)
    datamodule = data if finding.is_datamodule(data) else None
    if datamodule:
        passes.patches.callback(setattr, datamodule, "trainer", datamodule.trainer)
    trainers.attach(trainer, model, None if datamodule else data, datamodule)
    _set_up(passes)
    if not passes.failure:
        with as_far_as_needed(AmnesiaError):
            passes.open_data(trainers.training_source(trainer).dataloader())
            trainers.show_loaders(trainer, passes.combined)
    with checking(job, "validation"):
        _open_validation(passes)
    passes.scorer = passes.new_scorer()
    if not passes.failure:
        with as_far_as_needed(Exception):
            _choose_source(passes, list(passes.draw(1, job.seed)))
    if passes.failure and passes.validation is not None:
        with as_far_as_needed(Exception):
            _choose_source(passes, list(islice(passes.validation, 1)))


def _set_up(passes: Passes) -> None:
    """Run the `setup` hooks, and bring the module to the Trainer's device and precision."""
    job, trainer, module = passes.job, passes.trainer, passes.module
    run, start, datamodule = job.run, job.start, trainers.datamodule_of(trainer)
    step = max(start.global_step - 1, 0)  # the counters stand at the last step before the request
    trainer.timeline = Timeline(start.epoch, step, run.max_epochs, run.max_steps, run.estimated_steps or step + 1, step)
    trainer.training = True
    for name, value in run.metrics.items():
        trainers.finished_metrics(trainer).setdefault(name, torch.tensor(value))
    if datamodule and not job.data_is_set_up:
        datamodule.prepare_data()
        datamodule.setup("fit")
        passes.patches.callback(datamodule.teardown, "fit")
        job.data_is_set_up = finding.stays_set_up(datamodule)
    if any(overrides(module, hook) for hook in ("prepare_data", "setup", "configure_model")):
        with _keeping_weights(passes), unsharded(module):
            module.prepare_data()
            module.setup("fit")
            module.configure_model()
    if overrides(module, "teardown"):
        passes.patches.callback(_tear_down, passes)
    trainer.precision_plugin.convert_module(module)
    trainer.strategy.model_to_device()
    job.changes.notices += differences(trainer, run, ("precision", "precision_plugin", "device"))
    optimizers.unfreeze_trained(module, run)
    module.zero_grad()
    sample_gradients = SampleGradients(module)
    sample_gradients.collect(False)
    passes.patches.callback(sample_gradients.collect)


def _tear_down(passes: Passes) -> None:
    with _keeping_weights(passes):
        passes.module.teardown("fit")


@contextmanager
def _keeping_weights(passes: Passes) -> Iterator[None]:
    """Undo what hooks do to the module's layers and tensors. They may add new ones."""
    own = {name: tensor for name, tensor in tensors_of(passes.module).items() if name in passes.job.original}
    with borrowing(passes.module, own), keeping_layers(passes.module, keep_added=True):
        yield


def _choose_source(passes: Passes, batches: list[Batch]) -> None:
    """Try the step. If it fails, give it what else a fit would: optimisers, and the hooks that start training."""
    if not batches:
        raise RequestError("`data` gave no batch. Pass the training DataLoader or LightningDataModule.")
    if passes.module.automatic_optimization:
        try:
            passes.choose_source(batches[0])
        except Exception:
            _start_training(passes)
        else:
            return
    else:
        _start_training(passes)
    passes.choose_source(batches[0])


def _start_training(passes: Passes) -> None:
    trainer, module, run = passes.trainer, passes.module, passes.run
    if not overrides(module, "configure_optimizers"):
        make = partial(optimizers.from_the_record, module, run)
        passes.patches.enter_context(request_fit.making_optimizers(module, make))
    trainer.strategy.setup_optimizers(trainer)
    optimizers.match_the_run(trainer, run)
    callbacks: list[Callback] = as_list(passes.job.settings.trainer_kwargs.get("callbacks"))
    callbacks = usable_callbacks([*callbacks, *as_list(module.configure_callbacks())], replays=False)
    datasets = DataState(passes.datasets)
    with _keeping_weights(passes):
        for hook in _START_HOOKS:
            for callback in callbacks:
                getattr(callback, hook)(trainer, module)
            getattr(module, hook)()
    datasets.restore()
    optimizers.unfreeze_trained(module, run)


def _open_validation(passes: Passes) -> None:
    """Find the request's validation data, or else the DataModule's, the last Trainer's or the module's."""
    job, settings = passes.job, passes.job.settings
    owners = trainers.datamodule_of(passes.trainer), settings.data
    loader = first_loader(validation_data(settings.validation, owners, job.last_validation, passes.module))
    if loader is not None and passes.sources:
        held_out = HeldOut(loader, passes.sources[0], job.transaction)
        job.changes.in_validation = held_out.among(job.subject)
        loader = held_out.without(job.excluded, job.barred_names, job.seen, job.changes.notices)
        passes.validation_was_trained = held_out.was_trained
    passes.validation = loader
