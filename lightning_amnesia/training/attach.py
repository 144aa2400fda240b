"""Setting the user's module and its data up as a fit would, for passes that take no optimiser step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

from lightning.pytorch import Callback, LightningModule

from lightning_amnesia.errors import AmnesiaError, CannotMeasure, RequestError, StoreError
from lightning_amnesia.internals import fit_loop, request_fit, trainers
from lightning_amnesia.internals.attributes import keeping_attributes, muted
from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import isolate_rng, overrides, quiet_lightning
from lightning_amnesia.internals.tensors import SampleGradients, keeping_layers, typical_weight
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.loaders import WrongRows
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.training import data as finding
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.checker import checking
from lightning_amnesia.training.given import keep_modes
from lightning_amnesia.training.held_out import HeldOut
from lightning_amnesia.training.passes import Passes
from lightning_amnesia.training.trainer import TrainerMaker, as_list, differences, usable_callbacks
from lightning_amnesia.weights import borrowing, tensors_of

_START_HOOKS = "on_fit_start", "on_train_start", "on_train_epoch_start"


@contextmanager
def attached(passes: Passes, model: LightningModule, maker: TrainerMaker, needs_data: bool) -> Iterator[Passes]:
    """Make `passes` ready to score `model`. Afterwards the module is as it was found, apart from its tensors' values.

    Unless the request `needs_data`, data that cannot be opened or scored only becomes `Passes.failure`.
    """
    guard = FileGuard(maker.scratch, passes.record.folder)
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        stack.enter_context(guard.saved_weights())
        stack.enter_context(_keeping_placement(model))
        stack.enter_context(keeping_attributes(model))
        stack.enter_context(muted(model))
        stack.enter_context(keeping_layers(model))
        stack.enter_context(passes.patches)
        with isolate_rng(passes.options.seed):
            _open(passes, model, as_list(maker.given.get("callbacks")), needs_data)
        yield passes
    passes.changes.notices += guard.notices()
    if passes.sources:
        passes.changes.notices += passes.sources[0].notices


@contextmanager
def _keeping_placement(model: LightningModule) -> Iterator[None]:
    """Afterwards, give the module its own Trainer, device, dtype and modes again."""
    trainer = trainers.attached_trainer(model)
    weight = typical_weight(model)
    device, dtype = weight.device, weight.dtype
    put_back_modes = keep_modes(model)
    try:
        yield
    finally:
        model.trainer = trainer  # type: ignore[assignment]
        model.zero_grad()
        model.to(device)
        if typical_weight(model).dtype != dtype:
            model.to(dtype)
        put_back_modes()


def _open(passes: Passes, model: LightningModule, callbacks: list[Callback], needs_data: bool) -> None:
    """Connect the Trainer, open the training and the validation data, and find out how the module gives margins."""
    trainer, given, data = passes.trainer, passes.data, None

    @contextmanager
    def tolerating(kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            if needs_data or isinstance(error, (WrongRows, StoreError)):
                raise
            passes.failure = passes.failure or (CannotMeasure(str(error)) if isinstance(error, AmnesiaError) else error)

    with tolerating(AmnesiaError):
        finding.check_hooks(model, given.training, given.ids, passes.run)
        data = finding.training_data(model, given.training, given.ids)
    datamodule = data if finding.is_datamodule(data) else None
    if datamodule:
        passes.patches.callback(setattr, datamodule, "trainer", datamodule.trainer)
    trainers.attach(trainer, model, None if datamodule else data, datamodule)
    _set_up(passes)
    if not passes.failure:
        with tolerating(AmnesiaError):
            passes.open_data(trainers.training_source(trainer).dataloader())
            trainers.show_loaders(trainer, passes.combined)
    with checking(passes, "validation"):
        _open_validation(passes)
    passes.scorer = passes.new_scorer()
    if not passes.failure:
        with tolerating(Exception):
            _choose_source(passes, list(passes.draw(1, passes.options.seed)), callbacks)
    if passes.failure and passes.validation is not None:
        with tolerating(Exception):
            _choose_source(passes, list(islice(passes.validation, 1)), callbacks)


def _set_up(passes: Passes) -> None:
    """Run the `setup` hooks, and bring the module to the Trainer's device and precision."""
    trainer, module, run, start = passes.trainer, passes.module, passes.run, passes.record.start
    last_step = max(start.global_step - 1, 0)
    fit_loop.set_position(trainer, start.epoch, last_step)
    trainer.estimated_steps = run.estimated_steps or last_step + 1
    trainer.training = True
    trainers.set_default_metrics(trainer, run.metrics)

    datamodule = trainers.datamodule_of(trainer)
    if datamodule and not passes.data.is_set_up:
        datamodule.prepare_data()
        datamodule.setup("fit")
        passes.patches.callback(datamodule.teardown, "fit")
        passes.data.is_set_up = finding.stays_set_up(datamodule)
    if any(overrides(module, hook) for hook in ("prepare_data", "setup", "configure_model")):
        with _keeping_weights(passes), unsharded(module):
            module.prepare_data()
            module.setup("fit")
            module.configure_model()
    if overrides(module, "teardown"):
        passes.patches.callback(_tear_down, passes)

    trainer.precision_plugin.convert_module(module)
    trainer.strategy.model_to_device()
    passes.changes.notices += differences(trainer, run, ("precision", "precision_plugin", "device"))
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
    changeable = {name: tensor for name, tensor in tensors_of(passes.module).items() if name in passes.original}
    with borrowing(passes.module, changeable), keeping_layers(passes.module, keep_added=True):
        yield


def _choose_source(passes: Passes, batches: list[Batch], callbacks: list[Callback]) -> None:
    """Try `training_step`. If it fails, give it what else a fit would: optimisers, and the start hooks."""
    if not batches:
        raise RequestError("`data` gave no batch. Pass the training DataLoader or LightningDataModule.")
    if passes.module.automatic_optimization:
        try:
            passes.choose_source(batches[0])
        except Exception:  # a fault of another kind happens again below
            _start_training(passes, callbacks)
        else:
            return
    else:
        _start_training(passes, callbacks)
    passes.choose_source(batches[0])


def _start_training(passes: Passes, given_callbacks: list[Callback]) -> None:
    trainer, module, run = passes.trainer, passes.module, passes.run
    if not overrides(module, "configure_optimizers"):
        make = partial(optimizers.from_the_record, module, run)
        passes.patches.enter_context(request_fit.making_optimizers(module, make))
    trainer.strategy.setup_optimizers(trainer)
    passes.patches.enter_context(optimizers.keeping_options(trainer.optimizers))
    optimizers.match_the_run(trainer, run)
    callbacks = usable_callbacks([*given_callbacks, *as_list(module.configure_callbacks())], replays=False)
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
    data, record, changes = passes.data, passes.record, passes.changes
    owners = trainers.datamodule_of(passes.trainer), data.training
    loader = finding.validation_loader(data.validation, owners, data.last_validation, passes.module)
    if loader is not None and passes.sources:
        held_out = HeldOut(loader, passes.sources[0], record.transaction)
        changes.in_validation = held_out.among(data.excluded.subject)
        loader = held_out.without(data.excluded.numbers, data.excluded.names, record.seen, changes.notices)
        passes.validation_was_trained = held_out.was_trained
    passes.validation = loader
