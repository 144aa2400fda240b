"""method="auto": which methods to try, and in which order."""

from dataclasses import replace
from typing import Any

from lightning_amnesia.methods import Amnesiac, Method, Retrain, Rewind
from lightning_amnesia.requests.choices import is_cheap
from lightning_amnesia.requests.plan import Plan
from lightning_amnesia.requests.request import Request

AUTO = "auto"
OPTIONS = (*Amnesiac.options, *Retrain.options)


def candidates(plan: Plan, request: Request) -> list[tuple[Method, Request]]:
    """Each with the request as it reads it. If nothing can serve the samples, subtraction is left to say why."""
    choices = {choice.method: choice for choice in plan.choices}
    exact: list[Method] = [Rewind()] * (Rewind.name in choices)
    exact += [Retrain()] * (plan.can_restart or request.model_factory is not None)
    if request.model_factory and "fitted-start" in plan.warning_codes:  # only a new model escapes that
        exact.reverse()
    approximate: list[Method] = [Amnesiac()] * (Amnesiac.name in choices or not exact)
    if exact and is_cheap(choices[exact[0].name], choices.get(Amnesiac.name)):
        order = [exact[0], *approximate, *exact[1:]]
    else:
        order = [*approximate, *exact]
    return [(method, _read_by(method, request)) for method in order]


def _read_by(method: Method, request: Request) -> Request:
    unused: dict[str, Any] = dict.fromkeys(set(OPTIONS) - set(method.options))
    return replace(request, **unused)
