"""An attribute's value as plain data, and back. What cannot be written so is marked as unknown."""

import inspect
import math
import pkgutil
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_amnesia.store.fits import Value

MOST_LEAVES = 4096  # a longer container is taken for data, and so is an array of more values than this squared
_SEQUENCES: dict[str, Callable[[list], object]] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Callable[[], dict]] = {"dict": dict, "OrderedDict": OrderedDict}
_DEFAULTS: dict[object, type] = {kind.__name__: kind for kind in (list, dict, int, float, set)}
_AVERAGES = "torch.optim.swa_utils"  # its functions are closures, which WeightAveraging keeps


@dataclass
class Encoder:
    tensor: Callable[[Tensor], Value]  # says how much of a tensor is kept
    text: Callable[[str], bool] = lambda _: True  # whether a string is
    most_scalars: float = math.inf
    most_leaves: float = MOST_LEAVES

    def __call__(self, value: object) -> Value:
        self._leaves = self._scalars = 0
        found = self._encode(value)
        return unknown(value) if self._leaves > self.most_leaves or self._scalars > self.most_scalars else found

    def _encode(self, value: object) -> Value:
        self._leaves += 1
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Enum):
            return {"name": f"{name_of(type(value))}.{value.name}"}
        if value is None or isinstance(value, (bool, int, float, str)):
            self._scalars += 1
            return unknown(value) if isinstance(value, str) and not self.text(value) else value
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.size <= MOST_LEAVES**2:
            return {"array": self.tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, (torch.dtype, torch.device)):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        if (state := _state_of(value)) is not None:
            return {
                "state": Encoder(self.tensor if isinstance(value, Optimizer) else _listed, most_leaves=math.inf)(state)
            }
        if isinstance(value, (type, FunctionType)):
            return self._function(value)
        if isinstance(value, (list, tuple, set, deque, dict)) and self._leaves + len(value) <= self.most_leaves:
            return self._container(value)
        return unknown(value)

    def _container(self, value: list | tuple | set | deque | dict) -> Value:
        kind = type(value).__name__
        if isinstance(value, dict):
            default = getattr(getattr(value, "default_factory", None), "__name__", None)
            items = [[self._encode(key), self._encode(item)] for key, item in value.items()]
            known = kind in _MAPPINGS or default in _DEFAULTS
            return {"items": items, "kind": kind, "default": default} | ({} if known else {"unknown": kind})
        parts = [self._encode(part) for part in (sorted(value, key=repr) if isinstance(value, set) else value)]
        if isinstance(value, deque):
            return {"deque": parts, "maxlen": value.maxlen}
        return {"parts": parts, "kind": kind} | ({} if kind in _SEQUENCES else {"unknown": kind})

    def _function(self, value: type | FunctionType) -> Value:
        found: object = sys.modules.get(value.__module__)
        for part in value.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is value:
            return {"name": name_of(value)}
        inner = inspect.unwrap(value)
        if inner.__module__ == _AVERAGES:
            arguments = self._encode(dict(inspect.getclosurevars(inner).nonlocals))
            return {"average": inner.__qualname__.partition(".")[0], "arguments": arguments}
        return {"unknown": value.__qualname__}


def name_of(thing: type | FunctionType) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def unknown(value: object) -> Value:
    size = f" of {len(value)}" if isinstance(value, (list, tuple, set, deque, dict)) else ""
    return {"unknown": type(value).__name__ + size}


def _listed(tensor: Tensor) -> Value:
    return {"bytes": tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes().hex(), "of": _dtype(tensor)}


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def filled(tensor: Tensor) -> Value:
    """For a tensor whose values are all the same."""
    value = tensor.reshape(-1)[0].item() if tensor.numel() else 0
    return {"fill": value, "shape": list(tensor.shape), "of": _dtype(tensor)}


def has_state(value: object) -> bool:
    return _state_of(value) is not None


def _state_of(value: object) -> object:
    """Of the objects that are restored in place."""
    if isinstance(value, (Optimizer, GradScaler)):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        kind, keys, *rest = value.get_state()
        return kind, np.array(keys, np.int64), *rest
    return value.getstate() if type(value) is random.Random else None


def _set_state(target: object, state: object) -> None:
    if isinstance(target, (Optimizer, GradScaler)):
        target.load_state_dict(cast(dict, state))
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = cast(dict, state)
    else:
        getattr(target, "setstate" if isinstance(target, random.Random) else "set_state")(state)


def nodes(value: object) -> Iterator[dict]:
    """Every mapping in an encoded value."""
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(part)


def is_known(value: Value) -> bool:
    return not any("unknown" in node or "carried" in node for node in nodes(value))


def decode(value: object, weights: Mapping[str, Tensor], now: object = None) -> object:
    """`weights` are the module's tensors, which a value may copy, and `now` is the attribute as it stands.

    Raises LookupError if something that it names is not there.
    """
    if not isinstance(value, dict):
        return value
    if "state" in value:
        if _state_of(now) is None:
            raise LookupError("the object is not there")
        _set_state(now, decode(value["state"], weights))
        return now
    if "items" in value:
        made = defaultdict(_DEFAULTS[value["default"]]) if value["default"] else _MAPPINGS[value["kind"]]()
        made.update((decode(key, weights), decode(item, weights)) for key, item in value["items"])
        return made
    if "parts" in value:
        return _SEQUENCES[value["kind"]]([decode(part, weights) for part in value["parts"]])
    if "deque" in value:
        return deque((decode(part, weights) for part in value["deque"]), value["maxlen"])
    if "array" in value:
        return _tensor(value["array"], weights).cpu().numpy()
    if "dtype" in value or "device" in value:
        return getattr(torch, value["dtype"]) if "dtype" in value else torch.device(value["device"])
    if "average" in value:
        return resolve(f"{_AVERAGES}:{value['average']}")(**cast(dict, decode(value["arguments"], weights)))
    return resolve(value["name"]) if "name" in value else _tensor(value, weights)


def resolve(name: str) -> Callable[..., object]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise LookupError(name) from error


def _tensor(value: dict, weights: Mapping[str, Tensor]) -> Tensor:
    if "fill" in value:
        return torch.full(value["shape"], value["fill"], dtype=getattr(torch, value["of"]))
    if "bytes" in value:
        return torch.frombuffer(bytearray.fromhex(value["bytes"]), dtype=getattr(torch, value["of"]))
    if "same_as" in value:
        return weights[value["same_as"]].detach().clone()
    return value["tensor"].clone().to(value["on"] if _is_there(value["on"]) else "cpu")


def _is_there(device: str) -> bool:
    """Another rank's tensors stay on the host, until the module moves them."""
    return device.startswith("cuda") and torch.cuda.is_initialized() and torch.cuda.current_device() == int(device[5:])
