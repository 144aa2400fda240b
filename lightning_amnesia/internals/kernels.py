"""torch's global switches that choose kernels. A Trainer sets some of them for the rest of the process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch


def kernel_settings() -> dict[str, bool | str]:
    """Return the switches as they stand."""
    found: dict[str, bool | str] = {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
    }
    with suppress(RuntimeError):  # it has been set for each backend by itself
        found["matmul"] = torch.get_float32_matmul_precision()
    return found


def _apply(settings: Mapping[str, bool | str]) -> None:
    now = kernel_settings()
    if (wanted := now | dict(settings)) == now:
        return
    torch.use_deterministic_algorithms(bool(wanted["deterministic"]), warn_only=bool(wanted["warn_only"]))
    torch.backends.cudnn.benchmark = bool(wanted["benchmark"])
    torch.backends.cudnn.deterministic = bool(wanted["cudnn_deterministic"])
    if "matmul" in now and wanted["matmul"] != now["matmul"]:
        torch.set_float32_matmul_precision(str(wanted["matmul"]))


@contextmanager
def using_kernels(settings: Mapping[str, bool | str]) -> Iterator[None]:
    """Set these switches for a while. Afterwards all are as before, whoever has changed them."""
    before = kernel_settings()
    try:
        _apply(settings)
        yield
    finally:
        _apply(before)
