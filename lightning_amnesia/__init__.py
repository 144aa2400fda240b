"""Make a PyTorch Lightning model forget training samples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import (
    AmnesiaError,
    AmnesiaWarning,
    DamagedStoreError,
    RequestError,
    SetupError,
    StoreBusyError,
    StoreError,
)

if TYPE_CHECKING:
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics
    from lightning_amnesia.recording.callback import AmnesiacCallback
    from lightning_amnesia.store.reader import DeltaStore
    from lightning_amnesia.store.receipt import Receipt
    from lightning_amnesia.unlearning.plan import Plan
    from lightning_amnesia.unlearning.unlearner import Unlearner

# Imported on first use, so that the command line answers without loading Lightning.
_HOMES = {
    "AmnesiacCallback": "recording.callback",
    "DeltaStore": "store.reader",
    "ForgettingMetrics": "evaluation.metrics",
    "Plan": "unlearning.plan",
    "Receipt": "store.receipt",
    "Unlearner": "unlearning.unlearner",
}

__all__ = [
    "AmnesiaError",
    "AmnesiaWarning",
    "AmnesiacCallback",
    "DamagedStoreError",
    "DeltaStore",
    "ForgettingMetrics",
    "Plan",
    "Receipt",
    "RequestError",
    "SetupError",
    "StoreBusyError",
    "StoreError",
    "Unlearner",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
