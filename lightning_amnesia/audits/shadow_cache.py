"""The folder that keeps shadow models, and the description of the recipe that they were trained with.

The description covers texts and source code, and is shown to the user when it differs. The digests of
`recording/attributes.py` cannot serve here, since they cover only numbers.
"""

import inspect
import json
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from lightning_amnesia.errors import AmnesiaError

_PLAIN = (bool, int, float, str, type(None))


class ShadowCache:
    """A folder of tensor files, each written atomically. It refuses any recipe but the one that it was made for."""

    def __init__(self, path: Path, recipe: Mapping[str, object]) -> None:
        self.path = path
        wanted = json.loads(json.dumps(recipe))
        manifest = path / "shadows.json"
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not manifest.exists():
                if any(path.glob("*.pt")):
                    raise AmnesiaError(f"{path} holds .pt files but no shadows.json. Pass an empty folder as `cache`.")
                temporary = path / f"shadows.{os.getpid()}.tmp"
                temporary.write_text(json.dumps(wanted, indent=1), encoding="utf-8")
                temporary.replace(manifest)
            cached = dict(json.loads(manifest.read_text(encoding="utf-8")))
        except (OSError, TypeError, ValueError) as error:
            raise AmnesiaError(f"Cannot use {path} as a shadow cache: {error}. Pass another folder.") from error
        changes = [
            f"{key}: cached {cached.get(key)}, now {value}" for key, value in wanted.items() if cached.get(key) != value
        ]
        if changes:
            raise AmnesiaError(
                f"The shadow models in {path} come from other data or another recipe ({'; '.join(changes)}). "
                "Pass another folder as `cache`, or delete this one."
            )

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.pt").exists()

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        temporary = self.path / f"{name}.{os.getpid()}.tmp"
        try:
            with temporary.open("wb") as file:
                torch.save(dict(tensors), file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path / f"{name}.pt")
        except (OSError, RuntimeError) as error:
            raise AmnesiaError(f"Cannot write to {self.path}: {error}. Free some space and run again.") from error
        finally:
            temporary.unlink(missing_ok=True)

    def load(self, name: str) -> dict[str, Tensor]:
        file = self.path / f"{name}.pt"
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
            raise AmnesiaError(f"{file} is damaged or holds more than tensors. Delete it to rebuild it.") from error


def digest(data: object) -> str:
    """Return a short hash of bytes, or of a value that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(data if isinstance(data, bytes) else json.dumps(data).encode())


def describe_model(model: nn.Module) -> dict[str, object]:
    """Describe what shapes a new model's training: its initial weights, its settings and its main hooks' code."""
    weights = [
        [name, list(tensor.shape), digest(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())]
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    ]
    hooks = [getattr(type(model), hook, None) for hook in ("forward", "training_step", "configure_optimizers")]
    return {
        "initial weights": digest(weights),
        "model settings": digest([[type(module).__name__, _settings(module)] for module in model.modules()]),
        "trainable parameters": digest([parameter.requires_grad for parameter in model.parameters()]),
        "hyperparameters": describe(getattr(model, "hparams", {})),
        "model code": digest([_source(hook) for hook in hooks if hook is not None]),
    }


def describe(thing: object) -> object:
    """Return a description in JSON types that is the same in every process."""
    if isinstance(thing, _PLAIN):
        return "nan" if isinstance(thing, float) and math.isnan(thing) else thing
    if isinstance(thing, Mapping):
        return {str(key): describe(thing[key]) for key in sorted(thing, key=str)}
    if isinstance(thing, (list, tuple)):
        return [describe(item) for item in thing]
    if isinstance(thing, partial):
        return describe([thing.func, thing.args, thing.keywords])
    if inspect.isfunction(thing):
        captured = [value for value in inspect.getclosurevars(thing).nonlocals.values() if isinstance(value, _PLAIN)]
        return describe([digest(_source(thing)), thing.__defaults__, thing.__kwdefaults__, captured])
    if inspect.isclass(thing) or inspect.isroutine(thing):
        return thing.__qualname__
    return [type(thing).__name__, _settings(thing)]


def _settings(thing: object) -> object:
    """Describe an object's public attributes that are numbers, texts or tuples."""
    fields = getattr(thing, "__dict__", {}).items()
    plain = {key: value for key, value in fields if isinstance(value, (*_PLAIN, tuple)) and not key.startswith("_")}
    return describe(plain)


def _source(function: Callable[..., object]) -> str:
    with suppress(OSError, TypeError):
        return re.sub(r"\s+", " ", inspect.getsource(function))
    return getattr(function, "__qualname__", "")
