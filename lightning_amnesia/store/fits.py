"""What a store knows of each recorded fit, so that an exact method can run it again."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from lightning_amnesia.errors import AmnesiaError

Options: TypeAlias = dict[str, bool | int | float | str | None]
Arguments: TypeAlias = dict[str, object]  # of a callback, as plain data


def check_start(start: object, error: type[AmnesiaError]) -> str:
    """Return the user's `start` argument, or raise `error` if it is not "unrelated"."""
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
    STREAM = "stream"  # an iterable chose them, and we cannot ask it for a given sample


class When(str, Enum):
    """When a tensor changed, other than by an optimiser."""

    START = "start"  # before the fit's first step
    STEP = "step"  # inside `training_step`
    BETWEEN = "between"  # in a hook or in validation, between two of the fit's steps
    AFTER = "after"  # after the fit's last step


@dataclass
class LoaderSettings:
    """The arguments of a training DataLoader."""

    order: Order
    sampler: str = ""  # its class, if the order is custom
    rows: int | None = None  # how many it draws from
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    persistent: bool = False  # its workers

    def __post_init__(self) -> None:
        self.order = Order(self.order)


@dataclass
class Stage:
    """The settings that can change from one epoch to the next. Epochs that are alike share one Stage."""

    accumulate: int  # accumulate_grad_batches
    batches: int | None  # how many the Trainer expected of one rank in an epoch
    loaders: list[LoaderSettings]

    def __post_init__(self) -> None:
        self.loaders = [LoaderSettings(**each) if isinstance(each, dict) else each for each in self.loaders]


@dataclass
class FitSetup:
    """The Trainer, callbacks and module as they were when a fit began. Fits that began alike share one FitSetup."""

    trainer: Options  # its arguments
    callbacks: dict[str, Arguments | None] = field(default_factory=dict)  # by key; only Lightning's own have arguments
    digests: dict[str, int] = field(default_factory=dict)  # of the plain attributes, by path
    eval_mode: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    platform: dict[str, bool | int | str | None] = field(default_factory=dict)  # what decides how numbers are rounded


@dataclass
class RecordedFit:
    """One call of `Trainer.fit`."""

    first: int  # the serials of its first and last step
    last: int
    setup: int  # an index into Manifest.setups
    resumes: bool = False  # it began with the optimiser state of the steps before it
    first_batch: int = 0  # that batch's index in its epoch
    validated: bool = False
    stages: list[int] = field(default_factory=list)  # indices into Manifest.stages
    steering: list[str] = field(default_factory=list)  # what reacted to the model's scores, such as EarlyStopping
    picks_best: bool = False  # it saved checkpoints by a monitored score
    stopped_by_hook: bool = False  # the user's code set `trainer.should_stop`
    ended: bool = True  # False while it runs, and for good if it died
    rates_from: str | None = None  # what chose its learning rates, if a replay cannot choose them again
    changed: dict[str, list[When]] = field(default_factory=dict)  # by tensor: when it changed outside an optimiser
    dates_changes: bool = False  # `changed` is complete; if not, it has only some of the changes
    last_shuffle: int = -1  # the serial of the step with which its loaders last shuffled by torch's global generator
    draws: bool = False  # something besides its loaders drew from that generator
    doubts: list[str] = field(default_factory=list)  # why it may depend on samples that its steps never held
    complete: bool = True  # False if its callbacks and attributes were not recorded

    def __post_init__(self) -> None:
        self.changed = {name: list(map(When, times)) for name, times in self.changed.items()}
