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
LENGTHS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "fast_dev_run"),
    *("val_check_interval", "check_val_every_n_epoch"),
)
_MOST_PROCESSES = 8  # that we start on a CPU
_PATIENCE = 120  # seconds
_NEVER = (
    AmnesiacCallback,
    ForgettingMetrics,
    *callback_types("Checkpoint", "EarlyStopping", "ModelSummary", "BatchSizeFinder", "LearningRateFinder"),
)
# These act at set points of a whole run. An average would also start from the weights that know the samples.
_WHOLE_RUN = callback_types("BaseFinetuning", "WeightAveraging", "GradientAccumulationScheduler", "Timer")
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
        """Return the Trainer that shows how the request's processes start. `for_one_device` may use it later."""
        trainer = self._unused = self.make(model, run)
        if self.given.get("logger"):  # with True, each Trainer would begin a log of its own
            self.given = self.given | {"logger": trainer.loggers}
        return trainer

    def make(self, model: LightningModule, run: TrainingRun, defaults: Options | None = None) -> RequestTrainer:
        """Return a Trainer with the run's options, the `defaults`, and over those the user's."""
        return make_trainer(model, dict(defaults or {}) | self.given, run, self.scratch)

    def for_replay(
        self, model: LightningModule, run: TrainingRun, setup: FitSetup, callbacks: list[Callback]
    ) -> RequestTrainer:
        return make_trainer(model, self.given | {"callbacks": callbacks}, run, self.scratch, setup)

    def for_one_device(self, model: LightningModule, run: TrainingRun) -> RequestTrainer:
        """Return a Trainer for one process, on the first of the user's or the run's devices."""
        unused, self._unused = self._unused, None
        if unused and is_single_device(unused):
            return unused
        distributed = "strategy", "num_nodes", "sync_batchnorm"
        given = {name: value for name, value in self.given.items() if name not in distributed}
        return make_trainer(model, given | on_one_device(self.given, run), run, self.scratch)


def usable_callbacks(callbacks: Sequence[Callback] | Callback | None, replays: bool) -> list[Callback]:
    if replays:
        return list(filter(shapes_training, as_list(callbacks)))
    return [callback for callback in as_list(callbacks) if not isinstance(callback, _NEVER + _WHOLE_RUN)]


def make_trainer(
    model: LightningModule, given: TrainerKwargs, run: TrainingRun, scratch: str, setup: FitSetup | None = None
) -> RequestTrainer:
    """It has no data and none of our callbacks yet. With a recorded fit's `setup`, it is that fit's Trainer."""
    options = {name: getattr(run, name) for name in _INHERITED} | {"enable_progress_bar": False}
    if run.kernels.get("deterministic") and "deterministic" not in given:  # Lightning also prepares cuBLAS for it
        options["deterministic"] = "warn" if run.kernels["warn_only"] else True
        options["benchmark"] = run.kernels["benchmark"]
    options |= setup.trainer if setup else {"max_epochs": run.max_epochs, "max_steps": run.max_steps}
    options |= _placement(run, given, setup) | {name: value for name, value in given.items() if name not in LENGTHS}
    options |= _precision(model, options, run)
    if not isinstance(options.get("strategy", ""), str):  # a Trainer uses it up, and a request may need several
        options["strategy"] = copy.copy(options["strategy"])
    options |= _distribution(model, run, options)
    saver = checkpoint_stand_in(model, run, scratch)
    options |= {
        "callbacks": usable_callbacks(given.get("callbacks"), setup is not None) + saver,
        "logger": given["logger"] if given.get("logger") else logger_stand_ins(model, run, scratch),
        "enable_checkpointing": bool(saver),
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


def _precision(model: LightningModule, options: TrainerKwargs, run: TrainingRun) -> TrainerKwargs:
    """A plugin is copied, as its loss scale changes. On a CPU, only a plugin gives float16."""
    lightning, plugins = namespace_of(model), as_list(options.get("plugins"))
    if any(isinstance(plugin, lightning.plugins.Precision) for plugin in plugins):
        own = [copy.deepcopy(each) if isinstance(each, lightning.plugins.Precision) else each for each in plugins]
        return {"precision": None, "plugins": own}
    if options["precision"] == run.precision == "16-mixed" and options["accelerator"] == run.device == "cpu":
        return {"precision": None, "plugins": [*plugins, lightning.plugins.MixedPrecision("16-mixed", "cpu")]}
    return {}


def _placement(run: TrainingRun, given: TrainerKwargs, setup: FitSetup | None) -> TrainerKwargs:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    accelerator = run.device if available.get(run.device) else "cpu"
    on_cuda = accelerator == "cuda" and given.get("accelerator", "auto") in ("auto", "cuda", "gpu")

    def devices(count: int) -> int | list[int]:
        """The run's own GPUs, if this machine has them. A mere number would mean the first ones."""
        first = run.device_index or 0
        own = (run.devices if len(run.devices) >= count else list(range(first, first + count)))[:count]
        return own if on_cuda and max(own) < torch.cuda.device_count() else count

    options: TrainerKwargs = {"accelerator": accelerator, "devices": devices(1)}
    if in_process_group() and "devices" not in given:
        each = torch.distributed.get_world_size() // run.nodes
        return options | {"devices": devices(each), "num_nodes": run.nodes, "strategy": "ddp"}
    several = setup and not {"devices", "strategy"} & given.keys() and _as_many_processes(setup, accelerator, given)
    return options | several | {"devices": devices(several["devices"])} if several else options


def on_one_device(given: TrainerKwargs, run: TrainingRun) -> TrainerKwargs:
    """The first of the user's `devices`, or of the run's."""
    devices = given.get("devices")
    if isinstance(devices, str) and "," in devices:
        devices = [int(each) for each in devices.split(",") if each.strip()]
    if isinstance(devices, (list, tuple)):
        return {"devices": list(devices[:1])}
    own = _placement(run, given | {"devices": 1}, None)["devices"]
    return {"devices": [torch.cuda.current_device()] if in_process_group() and isinstance(own, list) else own}


def _as_many_processes(setup: FitSetup, accelerator: str, given: TrainerKwargs) -> TrainerKwargs:
    """A replay repeats the record only on as many as trained. Starting them as "ddp" does would rerun the script."""
    count, method = setup.platform.get("processes"), setup.platform.get("start_method")
    if (
        not isinstance(count, int)
        or count < 2
        or method is None
        or given.get("accelerator", accelerator) != accelerator
    ):
        return {}
    if accelerator != setup.platform["device"] or count > (
        torch.cuda.device_count() if accelerator == "cuda" else _MOST_PROCESSES
    ):
        return {}
    if trainers.is_interactive():  # a spawned process could not import a notebook's classes
        can_fork = sys.platform == "linux" and not (accelerator == "cuda" and torch.cuda.is_initialized())
        return {"devices": count, "strategy": "ddp_fork"} if can_fork else {}
    forks = accelerator == "cpu" and method != "spawn" and sys.platform == "linux"
    return {"devices": count, "strategy": "ddp_fork" if forks else "ddp_spawn"}


def _distribution(model: LightningModule, run: TrainingRun, options: TrainerKwargs) -> TrainerKwargs:
    """A strategy that is named only by how it starts its processes gets the run's options."""
    devices, strategy = options["devices"], options.get("strategy", "auto")
    several = len(devices) > 1 if isinstance(devices, (list, tuple)) else isinstance(devices, int) and devices > 1
    if strategy == "auto" and not several:
        return {}
    added: TrainerKwargs = {"sync_batchnorm": options.get("sync_batchnorm", run.sync_batchnorm)}
    starts = {"auto": "popen", "ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
    if isinstance(strategy, str) and starts.get(strategy) in ("spawn", "fork"):
        # We start the processes, so under SLURM the job's tasks are not our ranks.
        plugins = as_list(options.get("plugins"))
        environments = importlib.import_module(f"{namespace_of(model).__name__}.plugins.environments")
        if not any(isinstance(each, environments.ClusterEnvironment) for each in plugins):
            added["plugins"] = [*plugins, environments.LightningEnvironment()]
    recorded = {name: value for name, value in run.ddp_options.items() if value is not None}
    if recorded and isinstance(strategy, str) and strategy in starts:
        added["strategy"] = namespace_of(model).strategies.DDPStrategy(start_method=starts[strategy], **recorded)
    return added


def differences(trainer: RequestTrainer, run: TrainingRun, names: Iterable[str] = _DESCRIPTIONS) -> Iterator[Notice]:
    """Yield a notice of the run's settings, among those named, that this Trainer does not have."""
    now = describe_setup(trainer, run)
    found = [
        f"{_DESCRIPTIONS[name]} {getattr(run, name)!r} (now {getattr(now, name)!r})"
        for name in names
        if getattr(run, name) not in (None, False, {}, getattr(now, name))
    ]
    if found:
        yield Notice(
            "not-carried-over", f"These did not carry over from training: {'; '.join(found)}. See `trainer_kwargs`."
        )


def runs_on_every_rank(trainer: RequestTrainer | None, given: TrainerKwargs) -> bool:
    """Whether each rank runs the user's script, and so its own call of `unlearn`."""
    if trainer:
        together = trainer.world_size > 1 and not spawns(trainer)
    else:
        together = in_process_group() and _count(given.get("devices")) != 1
    if together and in_process_group() and not all_ranks_arrive(_PATIENCE):
        raise RequestError(
            f"The other ranks did not call unlearn() within {_PATIENCE} seconds. Call it on every rank, or on one "
            "with trainer_kwargs={'devices': 1}."
        )
    return together


def _count(devices: object) -> object:
    return len(devices) if isinstance(devices, (list, tuple)) else devices


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value] if value else []
