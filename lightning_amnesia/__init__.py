"""Make a PyTorch Lightning model forget training samples."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_amnesia.errors import (
    AmnesiaError,
    AmnesiaWarning,
    Check,
    CheckFailed,
    DamagedStoreError,
    RequestError,
    SetupError,
    StoreBusyError,
    StoreError,
)
from lightning_amnesia.version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_amnesia.audits.auditor import audit
    from lightning_amnesia.audits.intervals import Estimate
    from lightning_amnesia.audits.inversion import Inversion, invert
    from lightning_amnesia.audits.membership import Attack
    from lightning_amnesia.audits.report import AuditReport
    from lightning_amnesia.audits.shadows import ShadowModels
    from lightning_amnesia.audits.verdict import Verdict
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics
    from lightning_amnesia.methods.base import Method, MethodPlan, Result
    from lightning_amnesia.methods.session import Session
    from lightning_amnesia.recording.callback import AmnesiacCallback
    from lightning_amnesia.requests.plan import Plan
    from lightning_amnesia.samples.retaining import retained
    from lightning_amnesia.samples.tracked import track
    from lightning_amnesia.store.manifest import Effect
    from lightning_amnesia.store.reader import DeltaStore
    from lightning_amnesia.store.receipt import Receipt, Verification
    from lightning_amnesia.unlearner import Unlearner

# Imported on first use, so that the command line answers without loading Lightning.
_HOMES = {
    "AmnesiacCallback": "recording.callback",
    "Attack": "audits.membership",
    "AuditReport": "audits.report",
    "DeltaStore": "store.reader",
    "Effect": "store.manifest",
    "Estimate": "audits.intervals",
    "ForgettingMetrics": "evaluation.metrics",
    "Inversion": "audits.inversion",
    "Method": "methods.base",
    "MethodPlan": "methods.base",
    "Plan": "requests.plan",
    "Receipt": "store.receipt",
    "Result": "methods.base",
    "Session": "methods.session",
    "ShadowModels": "audits.shadows",
    "Unlearner": "unlearner",
    "Verdict": "audits.verdict",
    "Verification": "store.receipt",
    "audit": "audits.auditor",
    "invert": "audits.inversion",
    "retained": "samples.retaining",
    "track": "samples.tracked",
}

__all__ = [
    "AmnesiaError",
    "AmnesiaWarning",
    "AmnesiacCallback",
    "Attack",
    "AuditReport",
    "Check",
    "CheckFailed",
    "DamagedStoreError",
    "DeltaStore",
    "Effect",
    "Estimate",
    "ForgettingMetrics",
    "Inversion",
    "Method",
    "MethodPlan",
    "Plan",
    "Receipt",
    "RequestError",
    "Result",
    "Session",
    "SetupError",
    "ShadowModels",
    "StoreBusyError",
    "StoreError",
    "Unlearner",
    "Verdict",
    "Verification",
    "audit",
    "invert",
    "retained",
    "track",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
