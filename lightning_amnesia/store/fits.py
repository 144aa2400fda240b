"""What a store knows of each recorded fit, so that an exact method can run it again."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from lightning_amnesia.errors import AmnesiaError

# An attribute's value as plain data. recording/values.py makes and reads these.
Value: TypeAlias = bool | int | float | str | dict[str, object] | None
Options: TypeAlias = dict[str, bool | int | float | str | None]
START_HOOKS = "setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start"


def check_start(start: object, error: type[AmnesiaError]) -> str:
    if start != "unrelated":
        raise error(
            f"`start` is {start!r}. Pass 'unrelated' if the first weights never met this data, or leave it out."
        )
    return "unrelated"


class Order(str, Enum):
    """How a loader chose its samples."""

    SEQUENTIAL = "sequential"
    RANDOM = "random"
    WEIGHTED = "weighted"
    CUSTOM = "custom"  # by a rule that we do not know
    STREAM = "stream"  # by itself; we cannot ask it for a given sample


@dataclass
class LoaderSettings:
    order: Order
    sampler: str = ""  # its class, if the order is custom
    rows: int | None = None  # that it draws from
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    persistent: bool = False

    def __post_init__(self) -> None:
        self.order = Order(self.order)


@dataclass
class Stage:
    """What can change from one epoch to the next."""

    accumulate: int
    batches: int | None  # that the Trainer expected of one rank
    loaders: list[LoaderSettings]

    def __post_init__(self) -> None:
        self.loaders = [LoaderSettings(**each) if isinstance(each, dict) else each for each in self.loaders]


@dataclass
class FitSetup:
    """The objects as a fit was given them. Fits that began alike share one."""

    trainer: Options  # its arguments
    callbacks: list[str] = field(default_factory=list)  # "module:Class"
    attributes: dict[str, Value] = field(default_factory=dict)  # by path; not those carried over from earlier fits
    eval_mode: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    platform: dict[str, bool | int | str | None] = field(default_factory=dict)  # what decides how numbers are rounded


@dataclass
class RecordedFit:
    first: int  # serials
    last: int
    setup: int
    resumes: bool = False  # with the optimiser state of the steps before it
    first_batch: int = 0  # its index in the epoch
    validated: bool = False
    stages: list[int] = field(default_factory=list)
    steering: list[str] = field(default_factory=list)  # what went by the model's scores, such as EarlyStopping
    picks_best: bool = False  # it saved checkpoints by a score
    stopped_by_hook: bool = False
    rates_from: str | None = None  # what chose its rates, if a replay cannot choose them again
    edits: dict[str, list[str]] = field(default_factory=dict)  # by hook outside the steps: the paths that it changed
    made: dict[str, list[str]] = field(default_factory=dict)  # and those that it added
    occasional: dict[str, list[str]] = field(default_factory=dict)  # by epoch hook: those it changed in some epochs
    doubts: list[str] = field(default_factory=list)  # why it may depend on samples that its steps never held
    complete: bool = True  # False if its callbacks and attributes were not recorded
