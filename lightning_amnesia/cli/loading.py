"""The user's model and data, from import paths or a LightningCLI config."""

import inspect
import os
import pickle
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import NAMESPACES

_MODULES = tuple(space.LightningModule for space in NAMESPACES)


def imported(path: str) -> Any:
    """`package.module:name` or `package.module.name`, looked for in the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(f"Could not import {path!r}: {error}. Give MODULE:NAME, from the code's folder.") from error


def made(path: str) -> Any:
    """The imported object, or what it returns if it is a function or a class."""
    found = imported(path)
    if not callable(found):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise RequestError(
            f"{path} needs arguments ({error}). Name a function that takes none, or use --config."
        ) from None
    return found()


class Recipe:
    """How to build the model and its data."""

    def __init__(self, model: str | None, config: Path | None) -> None:
        self.model, self.config, self.sections = model, config, {}
        if config:
            try:
                self.sections = yaml.safe_load(config.read_bytes())
            except (OSError, yaml.YAMLError) as error:
                raise RequestError(f"Could not read the config {config}: {error}") from error
            if not isinstance(self.sections, dict):
                raise RequestError(f"{config} is not a LightningCLI config. Pass the config.yaml of the training run.")
            self.sections = self.sections.get("fit", self.sections)
            if type(self.sections.get("seed_everything")) is int:  # the data's split may depend on it
                NAMESPACES[0].seed_everything(self.sections["seed_everything"])

    def untrained(self, checkpoint: Path) -> Any:
        kind = imported(self.model) if self.model else None
        if self.config and not inspect.isfunction(kind):
            model = self._from_config("model", self.model)
        elif inspect.isclass(kind):
            saved = _read(checkpoint).get("hyper_parameters", {})
            try:
                model = kind(**{name: value for name, value in saved.items() if not name.startswith("_")})
            except TypeError as error:
                raise RequestError(
                    f"{checkpoint} does not hold the arguments of {self.model} ({error}). Pass --config, or a "
                    "function that makes the model."
                ) from error
        else:
            model = made(self.model or "")
        if not isinstance(model, _MODULES):
            raise RequestError(f"{self.model} gave a {type(model).__name__}. Name a LightningModule.")
        if self.sections.get("optimizer"):
            model.configure_optimizers = _Optimizers(model, self.sections)
        return model

    def trained(self, checkpoint: Path) -> Any:
        model, saved = self.untrained(checkpoint), _read(checkpoint)
        model.configure_model()
        if "state_dict" in saved:
            model.on_load_checkpoint(saved)
        try:
            model.load_state_dict(saved.get("state_dict", saved), strict=getattr(model, "strict_loading", True))
        except RuntimeError as error:
            raise RequestError(f"{checkpoint} does not fit this model. {error}") from error
        return model

    def data(self, path: str | None) -> Any:
        section = self.sections.get("data")
        if section and (path is None or inspect.isclass(imported(path))):
            return self._from_config("data", path)
        return made(path) if path else None

    def _from_config(self, key: str, path: str | None) -> Any:
        try:
            from jsonargparse import ArgumentError, ArgumentParser
        except ImportError as error:
            raise RequestError("--config needs jsonargparse. Install the package with its 'config' extra.") from error
        section = self.sections.get(key) or {}
        path, arguments = (
            (section["class_path"], section.get("init_args", {})) if "class_path" in section else (path, section)
        )
        if not path:
            raise RequestError(f"{self.config} has no {key}.class_path. Name the class with --{key}.")
        parser = ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(imported(path), key, fail_untyped=False)
        try:
            return parser.instantiate_classes(parser.parse_object({key: arguments}))[key]
        except ArgumentError as error:
            raise RequestError(f"The {key} section of {self.config} does not fit {path}: {error}") from error


class _Optimizers:
    """Stands in for the `configure_optimizers` that LightningCLI makes from a config's top-level sections."""

    def __init__(self, model: Any, sections: dict[str, Any]) -> None:
        self.model, self.sections = model, sections
        self.__code__ = _Optimizers.__call__.__code__  # how Lightning tells that a hook is overridden

    def __call__(self) -> Any:
        from lightning.pytorch.cli import LightningCLI, instantiate_class

        optimizer = instantiate_class(self.model.parameters(), self.sections["optimizer"])
        scheduler = self.sections.get("lr_scheduler") and instantiate_class(optimizer, self.sections["lr_scheduler"])
        return LightningCLI.configure_optimizers(self.model, optimizer, scheduler or None)


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        return torch.load(checkpoint, map_location="cpu", weights_only=True)
    except OSError as error:
        raise RequestError(f"Could not read the checkpoint {checkpoint}: {error.strerror}. Check the path.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise RequestError(
            f"{checkpoint} is not a checkpoint of plain tensors and values. If it holds objects of your own, allow "
            "their classes with torch.serialization.add_safe_globals in the model's module."
        ) from error
