"""What a method is. Importing one loads neither torch nor Lightning: `amnesia plan` needs them all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar, cast

from lightning_amnesia.errors import Notice
from lightning_amnesia.store.footprint import Footprint
from lightning_amnesia.store.manifest import Effect, ServedRequest
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.training.cost import repair_steps

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from lightning_amnesia.methods.session import Session


@dataclass(frozen=True, kw_only=True)
class MethodPlan:
    """What a method would take. A subclass carries whatever else its `run` needs."""

    steps: float  # of training
    overhead: float = 0  # all other work, in steps
    obstacle: str | None = None  # why it cannot serve these samples
    doubts: Sequence[Notice] = ()  # why an exact method's result may still depend on them

    @property
    def work(self) -> float:
        """In steps."""
        return self.steps + self.overhead


@dataclass(frozen=True)
class Result:
    """What a method reports, once it has changed the session's model."""

    details: "DataclassInstance | None" = None  # a dataclass of plain values, which become `Receipt.details`
    notices: Sequence[Notice] = ()  # for the receipt
    failures: Sequence[Notice] = ()  # signs that much of the samples may remain; "auto" then tries another method


P = TypeVar("P", bound=MethodPlan)


@dataclass(frozen=True)
class Method(ABC, Generic[P]):
    """A way to serve a request. Subclass it as a frozen dataclass, whose fields are its options.

    ARCHITECTURE.md has an example.
    """

    name: ClassVar[str]
    description: ClassVar[str]  # for a certificate's reader
    effect: ClassVar[Effect] = Effect.CHANGED
    from_scratch: ClassVar[bool] = False  # it runs the whole recipe once more

    @property
    def trains(self) -> bool:
        """Whether it needs a Trainer and the data, to train or to read the model."""
        return True

    @property
    def needs_weights(self) -> bool:
        """Whether the model must come with weights that the store knows."""
        return True

    @property
    def obeys_checks(self) -> bool:
        """Whether a failed check undoes the request. If not, it is only reported."""
        return True

    def adds_to(self, earlier: ServedRequest) -> bool:
        """Whether it does anything for the samples of an earlier request. If not, a request for them is a repeat."""
        return earlier.method != self.name and earlier.effect != Effect.EXACT

    def plan(self, store: DeltaStore, samples: Footprint) -> P:
        """From the index alone. By default, that of a plain repair."""
        return cast(P, MethodPlan(steps=repair_steps(samples.training_steps, None)))

    @abstractmethod
    def run(self, plan: P, session: "Session") -> Result:
        """Change `session.model`. On any failure it is rolled back."""
