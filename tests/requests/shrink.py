"""A method as a user would write it, outside the package."""

from dataclasses import dataclass, make_dataclass

from lightning_amnesia import Method, Result

Details = make_dataclass("Details", ["factor"])


@dataclass(frozen=True)
class Shrink(Method):
    name = "shrink"
    description = "The weights were shrunk, and the model was repaired without the data"
    factor: float = 0.8
    repairs: bool = True

    def run(self, plan, session):
        for parameter in session.model.parameters():
            parameter.data *= self.factor
        if self.repairs:
            session.repair()
        return Result(Details(self.factor))
