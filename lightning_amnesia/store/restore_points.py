"""What a restore point holds: a fit's state between two steps, under the keys of a Lightning checkpoint."""

from pathlib import Path
from typing import TypedDict, cast

from torch import Tensor

from lightning_amnesia.store import migrate
from lightning_amnesia.store.disk import File

Generators = dict[str, Tensor]  # the global generators' states, by library or device


class State(TypedDict, total=False):
    state_dict: dict[str, Tensor]  # parameters that may change, and all buffers
    extra_state: dict[str, object]  # by submodule
    optimizer_states: list[dict]
    moments: list[dict[str, dict]]  # if there are no `optimizer_states`: each optimiser's state by parameter name
    lr_schedulers: list[dict]
    callback_metrics: dict[str, Tensor]
    total_batches: int
    callbacks: dict[str, dict]  # each one's `state_dict`, by key
    average: dict[str, Tensor]  # WeightAveraging's
    precision: dict  # the gradient scaler's
    eval_mode: list[str]
    frozen: list[str]
    generators: list[Generators]  # by rank


def read(folder: Path, file: File) -> State:
    return cast(State, migrate.read_restore_point(folder, file))
