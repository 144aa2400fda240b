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
    "Checkpoint", "ModelSummary", "ProgressBar", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"
)
_RECORDED = callback_types("BatchSizeFinder", "LearningRateFinder", "Timer")  # what these chose is in the record
_AVERAGES = {"avg_fn": swa_utils.get_ema_avg_fn, "multi_avg_fn": swa_utils.get_ema_multi_avg_fn}  # each from its decay


def shapes_training(callback: Callback) -> bool:
    """Return whether a callback may affect the weights, so that a replay must run it."""
    classes = type(callback).__mro__
    is_ours = any(kind.__module__.startswith("lightning_amnesia.") for kind in classes)
    saves_config = any(kind.__name__ == "SaveConfigCallback" for kind in classes)
    return not (is_ours or saves_config or isinstance(callback, (*_OBSERVERS, *_RECORDED)))


def by_key(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Return the callbacks that shape training, by their class's name and number within that class, as in "Ema#0"."""
    counts: Counter[str] = Counter()
    found = {}
    for callback in filter(shapes_training, callbacks):
        name = type(callback).__name__
        found[f"{name}#{counts[name]}"] = callback
        counts[name] += 1
    return found


def arguments_of(callback: Callback) -> Arguments | None:
    """Return the arguments that rebuild one of Lightning's own callbacks, or None if it cannot be rebuilt."""
    if type(callback) not in callback_types(type(callback).__name__):
        return None
    held = {name.lstrip("_"): value for name, value in vars(callback).items()}
    extra = dict(held.get("kwargs", {}))
    parameters = inspect.signature(type(callback)).parameters
    found = {name: held[name] for name, each in parameters.items() if held.get(name, each.default) is not each.default}
    found.pop("kwargs", None)
    for name in _AVERAGES.keys() & extra.keys():  # torch's EMA functions are stored as their decay
        if getattr(extra[name], "__module__", None) == swa_utils.__name__:
            decay = inspect.getclosurevars(inspect.unwrap(extra[name])).nonlocals.get("decay")
            if decay is not None:
                found["decay" if "decay" in parameters else name] = decay
                del extra[name]
    if "min_delta" in found:  # EarlyStopping has given it a sign
        found["min_delta"] = abs(found["min_delta"])
    if "scheduling" in found:  # as pairs, since JSON has no int keys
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
