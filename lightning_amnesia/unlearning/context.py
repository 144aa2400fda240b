"""What a request asks of the Trainer that it runs, and what comes back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.recording.samples import SampleIds
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.unlearning.plan import Plan


@dataclass
class Context:
    """Picklable, for strategies that spawn processes."""

    method: str
    plan: Plan
    transaction: Transaction
    ids: SampleIds
    excluded: set[int]  # this request's samples and those of all earlier ones
    untrained: np.ndarray  # samples that no step has held, and so a repair leaves out
    weights: str  # the hash of the model as it was given
    original: dict[str, Tensor]  # its trained parameters and its buffers, by plain name
    steps: int  # of repair
    passes: float  # over the data, in those steps
    default_steps: int
    strength: float | None
    fade: float | None
    logger_step: int
    seed: int
    commit: bool
    progress: bool
    metrics: ForgettingMetrics | None = None
    copies: int | None = None
    predict: Predict | None = None
    loggers: list[Any] = field(default_factory=list)


@dataclass
class Outcome:
    transaction: Transaction
    steps: int = 0
    strength: float | None = None
    reason: str = ""
    fade: float = 0.0
    warnings: list[str] = field(default_factory=list)
