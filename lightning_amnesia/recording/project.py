"""Where a run's code and config are, so that the command can build its model again."""

import os
import sys
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_amnesia.internals import trainers


def _import_path(thing: object) -> str | None:
    """A script's classes can be imported by its file's name."""
    kind, main = type(thing), sys.modules["__main__"]
    module: str | None = kind.__module__
    if module in ("__main__", "__mp_main__"):
        spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
        parts = Path(os.path.relpath(file)).with_suffix("").parts if file else ("",)
        module = spec.name if spec else ".".join(parts) if all(map(str.isidentifier, parts)) else None
    return f"{module}:{kind.__qualname__}" if module and "<" not in kind.__qualname__ else None


def describe_project(trainer: Trainer) -> dict[str, str]:
    """Empty unless LightningCLI made the Trainer and saved its config. Every rank must call this."""
    savers = [each for each in trainers.callbacks_of(trainer) if hasattr(each, "config_filename")]
    if not savers or not getattr(savers[0], "save_to_log_dir", True) or "://" in (folder := str(trainer.log_dir)):
        return {}
    datamodule = trainers.datamodule_of(trainer)
    found = {
        "config": os.path.abspath(os.path.join(folder, vars(savers[0])["config_filename"])),
        "model": _import_path(trainer.lightning_module),
        "data": None if datamodule is None else _import_path(datamodule),
    }
    return {key: value for key, value in found.items() if value}
