"""The options that every step of a request obeys, and the results that the steps collect for its receipt."""

from dataclasses import dataclass, field

from lightning_amnesia.errors import Check, Notice
from lightning_amnesia.evaluation.expectation import Hardness
from lightning_amnesia.store.coverage import Coverage
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.receipt import Verification
from lightning_amnesia.store.transaction import Progress


@dataclass(frozen=True)
class RequestOptions:
    """The plain arguments of `Unlearner.unlearn`, with their defaults filled in."""

    commit: bool
    progress: bool
    accept: list[str]
    tolerance: float | None
    unrelated: list[str]  # with the callback's patterns
    seed: int


@dataclass
class Changes:
    """What a request has done and found so far."""

    progress: Progress  # the step and epoch at which the present weights stand
    steps: int = 0  # of training
    notices: list[Notice] = field(default_factory=list)
    doubts: list[Notice] = field(default_factory=list)  # why an exact method's weights may still depend on the samples
    verification: Verification | None = None  # what an exact method's controls showed, without those doubts
    validation: dict[str, float] = field(default_factory=dict)  # the loss "before" and "after"
    checks: dict[str, Check] = field(default_factory=dict)  # of the weights as they were when the checks last ran
    hardness: list[Hardness] = field(default_factory=list)  # for the check `forgetting`, which may follow a repair
    replayed: set[str] = field(default_factory=set)  # tensors that no optimiser wrote, and that a replay made anew
    other_state: dict[str, str] = field(default_factory=dict)  # what became of each tensor that no optimiser wrote
    coverage: Coverage | None = None  # of the updates that were summed
    in_validation: list[Id] | None = None  # the request's names that the validation data has, if we can tell
    scrubbed: bool | None = None  # whether the samples are out of the old models; None until that has been tried

    def replace_with(self, other: "Changes") -> None:
        """Take over all that another process has found."""
        vars(self).update(vars(other))
