"""The base class of methods. It imports neither torch nor Lightning, so that `amnesia plan` starts quickly."""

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
    """A method's estimate of its cost, and anything that prevents it. `Method.plan` returns one.

    Subclass it to pass more from `plan` to `run`.
    """

    steps: float  # the optimiser steps that the method would train for
    overhead: float = 0  # the cost of all its other work, counted in training steps
    obstacle: str | None = None  # why the method cannot serve these samples; the request raises with this message
    doubts: Sequence[Notice] = ()  # for an exact method, reasons why its result may still depend on the samples

    @property
    def work(self) -> float:
        """The total cost, counted in training steps."""
        return self.steps + self.overhead


@dataclass(frozen=True)
class Result:
    """What `Method.run` reports for the receipt, once it has changed the model."""

    details: "DataclassInstance | None" = None  # a dataclass of JSON values, which becomes the dict `Receipt.details`
    notices: Sequence[Notice] = ()  # warnings to put on the receipt
    failures: Sequence[Notice] = ()  # warnings that much of the samples may remain; "auto" then tries another method


P = TypeVar("P", bound=MethodPlan)


@dataclass(frozen=True)
class Method(ABC, Generic[P]):
    """The base class of unlearning methods. Subclass it as a frozen dataclass, whose fields are the method's options.

    A subclass implements `run`, and sets two class attributes: a unique `name`, and a `description`, which is one
    sentence for the reader of a certificate. It may also set `effect`, which decides what the store erases afterwards,
    and `from_scratch`, if it repeats the whole training. Pass the class to `Unlearner.unlearn` as `method`, and its
    options as keyword arguments. ARCHITECTURE.md has an example.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    effect: ClassVar[Effect] = Effect.CHANGED
    from_scratch: ClassVar[bool] = False

    @property
    def trains(self) -> bool:
        """Whether the method needs a Trainer and the data, to train or to evaluate the model. True by default."""
        return True

    @property
    def needs_weights(self) -> bool:
        """Whether the given model must have weights that the store has recorded. True by default."""
        return True

    @property
    def obeys_checks(self) -> bool:
        """Whether a failed check undoes the request, as by default. Otherwise the failure is only reported."""
        return True

    def adds_to(self, earlier: ServedRequest) -> bool:
        """Return whether to run again for samples that the `earlier` request has served.

        If not, a request for them returns the earlier receipt. By default a method runs again, unless the earlier
        method was the same one or was exact.
        """
        return earlier.method != self.name and earlier.effect != Effect.EXACT

    def plan(self, store: DeltaStore, samples: Footprint) -> P:
        """Return the method's cost and any obstacle, without the model or the data.

        `samples` holds the request's samples and the steps that trained on them. The default plan is that of
        `Session.repair()`.
        """
        return cast(P, MethodPlan(steps=repair_steps(samples.training_steps, None)))

    @abstractmethod
    def run(self, plan: P, session: "Session") -> Result:
        """Change `session.model` in place. If this raises, or the request fails later, the model is restored."""
