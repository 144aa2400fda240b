"""What a store knows of the Trainer that it recorded, so that a request in another process can continue the run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ParameterGroup:
    parameters: list[str]
    options: dict[str, Any]  # momentum, betas, weight decay and so on; not the rate


@dataclass
class OptimizerSettings:
    kind: str | None  # module.Class; None if it was not recorded, and then `configure_optimizers` decides
    groups: list[ParameterGroup]


@dataclass
class TrainingRun:
    """The settings and state of the last fit, and a few totals over all fits. docs/format.md describes each field."""

    precision: str = "32-true"
    device: str = "cpu"
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    nodes: int = 1
    eval_mode: list[str] = field(default_factory=list)
    tensorboard: str | None = None
    epochs: int = 0
    ids_from_batch: str | int | dict[str, bool] | None = None
    id_column: str | None = None
    group_column: str | None = None
    model_name: str | None = None
    controller: str | None = None
    project: dict[str, str] = field(default_factory=dict)
    data_hooks: list[str] = field(default_factory=list)
    rates: dict[str, dict[str, float]] = field(default_factory=dict)
    first_loss: float | None = None
    precision_plugin: str | None = None
    device_index: int | None = None
    devices: list[int] = field(default_factory=list)
    kernels: dict[str, bool | str] = field(default_factory=dict)
    processes: int | None = None
    ddp_options: dict[str, Any] = field(default_factory=dict)
    sync_batchnorm: bool = False
    max_epochs: int = 1
    max_steps: int = -1
    estimated_steps: int = 0
    optimizers: list[OptimizerSettings] = field(default_factory=list)
    schedulers: int = 0
    frozen: list[str] = field(default_factory=list)
    self_updated: dict[str, str | None] = field(default_factory=dict)
    loggers: list[str] = field(default_factory=list)
    checkpointing: dict[str, Any] | None = field(default_factory=dict)
    validated: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    changed_attributes: list[str] = field(default_factory=list)
    buffers: dict[str, int] = field(default_factory=dict)
    buffers_at: int = -1
    without_gradient: list[str] = field(default_factory=list)  # parameters in an optimiser that never had a gradient
    unrelated: list[str] = field(default_factory=list)
    loss_scale: dict[str, float] = field(default_factory=dict)
    restore_points: int = 0
    trained_start: str | None = None
    start_loss_tested: bool = False
    start: str | None = None
    seconds_per_step: float | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrainingRun":
        run = cls(**stored)
        run.optimizers = [
            OptimizerSettings(entry["kind"], [ParameterGroup(**group) for group in entry["groups"]])
            for entry in stored["optimizers"]
        ]
        return run

    def note_ids(self, from_batch: object, sample_ids: object, groups: object) -> None:
        """Record how the samples were named, as far as a request in another process can do the same."""
        if from_batch is None or isinstance(from_batch, (str, int)):
            self.ids_from_batch = from_batch
        else:
            self.ids_from_batch = {"function": True}
        self.id_column = sample_ids if isinstance(sample_ids, str) else None
        self.group_column = groups if isinstance(groups, str) else None

    def trained(self) -> set[str]:
        """Return the parameters that an optimiser has held while they were unfrozen."""
        return {name for rates in self.rates.values() for name in rates}
