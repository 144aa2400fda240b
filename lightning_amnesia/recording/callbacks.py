"""Which callbacks shape training, and recording Lightning's own by their arguments."""

import inspect
from collections import Counter
from collections.abc import Iterable
from types import ModuleType

from lightning.pytorch import Callback
from torch.optim import swa_utils

from lightning_amnesia.internals.frameworks import callback_types
from lightning_amnesia.store.fits import Arguments

_OBSERVERS = callback_types(
    *("Checkpoint", "ModelSummary", "ProgressBar", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
    *("BatchSizeFinder", "LearningRateFinder", "Timer"),
)
_AVERAGES = {"avg_fn": swa_utils.get_ema_avg_fn, "multi_avg_fn": swa_utils.get_ema_multi_avg_fn}  # each from its decay


def shapes_training(callback: Callback) -> bool:
    """Return whether a replay runs it. What the finders and the Timer chose is in the record."""
    kinds = type(callback).__mro__
    ours = any(kind.__module__.startswith("lightning_amnesia.") for kind in kinds)
    return not (ours or isinstance(callback, _OBSERVERS) or "SaveConfigCallback" in (kind.__name__ for kind in kinds))


def by_key(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Return those that shape training, each under its class's name and its number among those, as in "Ema#0"."""
    counts, found = Counter[str](), {}
    for callback in filter(shapes_training, callbacks):
        name = type(callback).__name__
        found[f"{name}#{counts[name]}"] = callback
        counts[name] += 1
    return found


def arguments_of(callback: Callback) -> Arguments | None:
    """Return the arguments that make one of Lightning's own callbacks again. None for any other, or if we cannot."""
    if type(callback) not in callback_types(type(callback).__name__):
        return None
    held = {name.lstrip("_"): value for name, value in vars(callback).items()}
    extra, parameters = dict(held.get("kwargs", {})), inspect.signature(type(callback)).parameters
    found = {name: held[name] for name, each in parameters.items() if held.get(name, each.default) is not each.default}
    found.pop("kwargs", None)
    for name in _AVERAGES.keys() & extra.keys():
        if getattr(extra[name], "__module__", None) == swa_utils.__name__:
            decay = inspect.getclosurevars(inspect.unwrap(extra[name])).nonlocals.get("decay")
            if decay is not None:
                found["decay" if "decay" in parameters else name] = decay
                del extra[name]
    if "min_delta" in found:  # EarlyStopping has given it a sign
        found["min_delta"] = abs(found["min_delta"])
    if "scheduling" in found:
        found["scheduling"] = sorted(map(list, found["scheduling"].items()))
    is_plain = all(isinstance(value, (int, float, str, list, type(None))) for value in found.values())
    return found if is_plain and not extra else None


def from_arguments(lightning: ModuleType, key: str, arguments: Arguments) -> Callback | None:
    """Make the callback of Lightning's that `arguments_of` described, or return None if this version lacks it."""
    kind = getattr(lightning.callbacks, key.partition("#")[0], None)
    if not isinstance(kind, type) or not issubclass(kind, lightning.Callback):
        return None
    given: dict = dict(arguments)
    if "scheduling" in given:
        given["scheduling"] = dict(given["scheduling"])
    given |= {name: make(given[name]) for name, make in _AVERAGES.items() if name in given}
    return kind(**given)
