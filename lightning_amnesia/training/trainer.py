"""Making a request's Trainer: the recorded run's options and the user's, and none of their side effects."""

import copy
import importlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.distributed import all_ranks_arrive
from lightning_amnesia.internals.frameworks import callback_types, namespace_of, quiet_lightning
from lightning_amnesia.internals.request_fit import is_single_device, spawns
from lightning_amnesia.internals.request_trainer import RequestTrainer, request_trainer
from lightning_amnesia.recording.callback import AmnesiacCallback
from lightning_amnesia.recording.callbacks import shapes_training
from lightning_amnesia.recording.description import describe_setup
from lightning_amnesia.recording.ranks import in_process_group
from lightning_amnesia.store.fits import FitSetup, Options
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training.stand_ins import checkpoint_stand_in, logger_stand_ins

TrainerKwargs = dict[str, Any]  # keyword arguments of Lightning's Trainer
_INHERITED = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
# `make_trainer` ignores the user's values of these. Each method decides how long it trains, and when it validates.
LENGTHS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "max_time",
    "limit_train_batches",
    "fast_dev_run",
    "val_check_interval",
    "check_val_every_n_epoch",
)
_MOST_CPU_PROCESSES = 8  # that a replay starts
_SECONDS_FOR_RANKS = 120  # to wait until every rank has called `unlearn`
_START_METHODS = {"auto": "popen", "ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
_UNWANTED_CALLBACKS = (
    AmnesiacCallback,
    ForgettingMetrics,
    *callback_types("Checkpoint", "EarlyStopping", "ModelSummary", "BatchSizeFinder", "LearningRateFinder"),
    # These act at set points of a whole run. An average would also start from the weights that know the samples.
    *callback_types("BaseFinetuning", "WeightAveraging", "GradientAccumulationScheduler", "Timer"),
)
_DESCRIPTIONS = {
    "precision": "precision",
    "precision_plugin": "precision plugin",
    "device": "device",
    "device_index": "device index",
    "processes": "number of processes",
    "ddp_options": "DDP options",
    "sync_batchnorm": "sync_batchnorm",
}


@dataclass
class TrainerMaker:
    """Makes the Trainers of one request. Each fit and each set of passes gets a new one."""

    given: TrainerKwargs  # the user's `trainer_kwargs`
    scratch: str  # a folder that is deleted after the request
    _unused: RequestTrainer | None = field(default=None, init=False)

    def first(self, model: LightningModule, run: TrainingRun) -> RequestTrainer:
        """Return a Trainer from which to tell how the request's processes start. `for_one_device` may reuse it."""
        trainer = self._unused = self.make(model, run)
        if self.given.get("logger"):  # with True, each Trainer would begin a log of its own
            self.given = self.given | {"logger": trainer.loggers}
        return trainer

    def make(self, model: LightningModule, run: TrainingRun, defaults: Options | None = None) -> RequestTrainer:
        """Return a Trainer with the run's options. The `defaults` override those, and the user's override both."""
        return make_trainer(model, dict(defaults or {}) | self.given, run, self.scratch)

    def for_replay(
        self, model: LightningModule, run: TrainingRun, setup: FitSetup, callbacks: list[Callback]
    ) -> RequestTrainer:
        """Return a Trainer like that of the recorded fit which `setup` describes."""
        return make_trainer(model, self.given | {"callbacks": callbacks}, run, self.scratch, setup)

    def for_one_device(self, model: LightningModule, run: TrainingRun) -> RequestTrainer:
        """Return a Trainer for one process, on the first of the user's or the run's devices."""
        unused = self._unused
        self._unused = None
        if unused and is_single_device(unused):
            return unused
        distributed = "strategy", "num_nodes", "sync_batchnorm"
        given = {name: value for name, value in self.given.items() if name not in distributed}
        return make_trainer(model, given | on_one_device(self.given, run), run, self.scratch)


def usable_callbacks(callbacks: Sequence[Callback] | Callback | None, replays: bool) -> list[Callback]:
    """Return the callbacks that a request runs. If it `replays` the run, those are all that shape training."""
    if replays:
        return [callback for callback in as_list(callbacks) if shapes_training(callback)]
    return [callback for callback in as_list(callbacks) if not isinstance(callback, _UNWANTED_CALLBACKS)]


def make_trainer(
    model: LightningModule, given: TrainerKwargs, run: TrainingRun, scratch: str, setup: FitSetup | None = None
) -> RequestTrainer:
    """Return a Trainer with the run's options, overridden by the `given` ones, that writes only to `scratch`.

    With a recorded fit's `setup`, it is like that fit's Trainer. It has no data and none of our callbacks yet.
    """
    options = {name: getattr(run, name) for name in _INHERITED} | {"enable_progress_bar": False}
    if run.kernels.get("deterministic") and "deterministic" not in given:  # Lightning also prepares cuBLAS for it
        options["deterministic"] = "warn" if run.kernels["warn_only"] else True
        options["benchmark"] = run.kernels["benchmark"]
    options |= setup.trainer if setup else {"max_epochs": run.max_epochs, "max_steps": run.max_steps}
    options |= _device_options(run, given, setup)
    options |= {name: value for name, value in given.items() if name not in LENGTHS}
    options |= _precision_options(model, run, options)
    if not isinstance(options.get("strategy", ""), str):  # a Trainer uses it up, and a request may need several
        options["strategy"] = copy.copy(options["strategy"])
    options |= _distributed_options(model, run, options)

    callbacks = usable_callbacks(given.get("callbacks"), replays=setup is not None)
    saver = checkpoint_stand_in(model, run, scratch)
    if saver:
        callbacks.append(saver)
    options |= {
        "callbacks": callbacks,
        "logger": given.get("logger") or logger_stand_ins(model, run, scratch),
        "enable_checkpointing": saver is not None,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "reload_dataloaders_every_n_epochs": setup.trainer.get("reload_dataloaders_every_n_epochs", 0) if setup else 0,
        "overfit_batches": 0,
    }
    with quiet_lightning():
        trainer = request_trainer(model, options)
    trainers.set_root_folder(trainer, scratch)
    if setup is None and run.loss_scale and getattr(trainer.precision_plugin, "scaler", None):
        trainer.precision_plugin.load_state_dict(run.loss_scale)  # a new one would skip steps until it has shrunk
    return trainer


def _precision_options(model: LightningModule, run: TrainingRun, options: TrainerKwargs) -> TrainerKwargs:
    """Return the options that replace `precision` by a plugin, if the user gave one or the run needs one."""
    lightning = namespace_of(model)
    plugins = as_list(options.get("plugins"))
    if any(isinstance(plugin, lightning.plugins.Precision) for plugin in plugins):
        # The user's precision plugin is copied, since training changes its loss scale.
        copies = [copy.deepcopy(each) if isinstance(each, lightning.plugins.Precision) else each for each in plugins]
        return {"precision": None, "plugins": copies}
    if options["precision"] == run.precision == "16-mixed" and options["accelerator"] == run.device == "cpu":
        # On a CPU, only a plugin gives float16.
        return {"precision": None, "plugins": [*plugins, lightning.plugins.MixedPrecision("16-mixed", "cpu")]}
    return {}


def _device_options(run: TrainingRun, given: TrainerKwargs, setup: FitSetup | None) -> TrainerKwargs:
    """Return the default accelerator, devices and strategy. That is one device, unless ranks are running or needed."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    accelerator = run.device if available.get(run.device) else "cpu"
    options: TrainerKwargs = {"accelerator": accelerator, "devices": 1}
    if in_process_group() and "devices" not in given:
        ranks_per_node = torch.distributed.get_world_size() // run.nodes
        options |= {"devices": ranks_per_node, "num_nodes": run.nodes, "strategy": "ddp"}
    elif setup and "devices" not in given and "strategy" not in given:
        options |= _recorded_processes(setup, accelerator, given)
    if accelerator == "cuda" and given.get("accelerator", "auto") in ("auto", "cuda", "gpu"):
        options["devices"] = _gpus_of(run, options["devices"])
    return options


def _gpus_of(run: TrainingRun, count: int) -> int | list[int]:
    """Return the indices of `count` of the run's GPUs. If this machine lacks them, return `count`: its first GPUs."""
    if len(run.devices) >= count:
        indices = run.devices[:count]
    else:
        first = run.device_index or 0
        indices = list(range(first, first + count))
    return indices if max(indices) < torch.cuda.device_count() else count


def on_one_device(given: TrainerKwargs, run: TrainingRun) -> TrainerKwargs:
    """Return the option `devices` for one device: the first of the user's, or else of the run's."""
    devices = given.get("devices")
    if isinstance(devices, str) and "," in devices:
        devices = [int(each) for each in devices.split(",") if each.strip()]
    if isinstance(devices, (list, tuple)):
        return {"devices": list(devices[:1])}
    devices = _device_options(run, given | {"devices": 1}, setup=None)["devices"]
    if in_process_group() and isinstance(devices, list):  # each rank stays on its own GPU
        return {"devices": [torch.cuda.current_device()]}
    return {"devices": devices}


def _recorded_processes(setup: FitSetup, accelerator: str, given: TrainerKwargs) -> TrainerKwargs:
    """Return the options that start as many processes as the recorded fit had, or {} if that cannot be done.

    Only then does a replay repeat the record. They are forked or spawned, since "ddp" would rerun the user's script.
    """
    count = setup.platform.get("processes")
    start_method = setup.platform.get("start_method")
    if not isinstance(count, int) or count < 2 or start_method is None:
        return {}
    if given.get("accelerator", accelerator) != accelerator or setup.platform["device"] != accelerator:
        return {}
    most = torch.cuda.device_count() if accelerator == "cuda" else _MOST_CPU_PROCESSES
    if count > most:
        return {}
    if trainers.is_interactive():  # a spawned process could not import a notebook's classes
        can_fork = sys.platform == "linux" and not (accelerator == "cuda" and torch.cuda.is_initialized())
        return {"devices": count, "strategy": "ddp_fork"} if can_fork else {}
    forks = accelerator == "cpu" and start_method != "spawn" and sys.platform == "linux"
    return {"devices": count, "strategy": "ddp_fork" if forks else "ddp_spawn"}


def _distributed_options(model: LightningModule, run: TrainingRun, options: TrainerKwargs) -> TrainerKwargs:
    """Return the run's `sync_batchnorm` for several processes, and its DDP options if `strategy` is only a name."""
    strategy = options.get("strategy", "auto")
    count = _device_count(options["devices"])
    if strategy == "auto" and (count is None or count <= 1):
        return {}
    added: TrainerKwargs = {"sync_batchnorm": options.get("sync_batchnorm", run.sync_batchnorm)}
    if not isinstance(strategy, str) or strategy not in _START_METHODS:
        return added

    lightning = namespace_of(model)
    start_method = _START_METHODS[strategy]
    if start_method in ("spawn", "fork"):  # we start the processes, so under SLURM the job's tasks are not our ranks
        plugins = as_list(options.get("plugins"))
        environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
        if not any(isinstance(plugin, environments.ClusterEnvironment) for plugin in plugins):
            added["plugins"] = [*plugins, environments.LightningEnvironment()]
    if recorded := {name: value for name, value in run.ddp_options.items() if value is not None}:
        added["strategy"] = lightning.strategies.DDPStrategy(start_method=start_method, **recorded)
    return added


def differences(trainer: RequestTrainer, run: TrainingRun, names: Iterable[str] = _DESCRIPTIONS) -> Iterator[Notice]:
    """Yield a notice of the run's settings, among those named, that this Trainer does not have."""
    setup = describe_setup(trainer, run)
    found = []
    for name in names:
        recorded = getattr(run, name)
        now = getattr(setup, name)
        if recorded not in (None, False, {}, now):
            found.append(f"{_DESCRIPTIONS[name]} {recorded!r} (now {now!r})")
    if found:
        yield Notice(
            "not-carried-over", f"These did not carry over from training: {'; '.join(found)}. See `trainer_kwargs`."
        )


def runs_on_every_rank(trainer: RequestTrainer | None, given: TrainerKwargs) -> bool:
    """Return whether each rank runs the user's script, and so calls `unlearn`. Raise if one does not."""
    if trainer:
        together = trainer.world_size > 1 and not spawns(trainer)
    else:
        together = in_process_group() and _device_count(given.get("devices")) != 1
    if together and in_process_group() and not all_ranks_arrive(_SECONDS_FOR_RANKS):
        raise RequestError(
            f"The other ranks did not call unlearn() within {_SECONDS_FOR_RANKS} seconds. Call it on every rank, or "
            "on one with trainer_kwargs={'devices': 1}."
        )
    return together


def _device_count(devices: object) -> int | None:
    """Return how many devices Lightning's option `devices` names, or None for a value such as "auto"."""
    if isinstance(devices, (list, tuple)):
        return len(devices)
    return devices if isinstance(devices, int) else None


def as_list(value: object) -> list[Any]:
    """Return a Trainer option that takes one object, several or None, such as `callbacks`, as a list."""
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value] if value else []
