"""What a fit's objects hold besides the module's parameters and buffers: settings, counters, averages, optimisers.

Each attribute has a path, such as "module.net.2.p" or "Ema#0.decay".
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from types import MethodType, ModuleType
from typing import NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from lightning_amnesia.internals import copying, trainers
from lightning_amnesia.internals.frameworks import callback_types
from lightning_amnesia.internals.tensors import LIGHTNINGS_OWN, local_part, own_attributes, plain_name, tensor_slots
from lightning_amnesia.recording import values
from lightning_amnesia.recording.values import Encoder
from lightning_amnesia.store.disk import checksum
from lightning_amnesia.store.fits import Value
from lightning_amnesia.weights import tensors_of

CARRIED: Value = {"carried": True}  # it stands as an earlier fit left it
_DEPTH = 3  # of helper objects within helper objects
_WHOLE = 1 << 16  # values; a larger tensor is compared at so many places
_MOST_SETTINGS = 32  # numbers or words in one attribute; more are taken for data
_WORD = re.compile(r"[\w./ -]{0,40}")
_SECRET = re.compile(r"(^|_)(api_?key|key|token|secret|password|auth|url)$", re.IGNORECASE)
_NOT_OPENED = {*sys.stdlib_module_names, "numpy", "pandas", "datasets", "lightning", "pytorch_lightning", "wandb"}
_NOT_OPENED = (_NOT_OPENED | {"lightning_fabric", "lightning_amnesia", "tqdm"}) - {"types", "argparse"}
_OBSERVERS = callback_types(
    *("Checkpoint", "ModelSummary", "ProgressBar", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
    *("BatchSizeFinder", "LearningRateFinder", "Timer"),
)


def shapes_training(callback: Callback) -> bool:
    """Whether a replay runs it. What the finders and the Timer chose is in the record."""
    kinds = type(callback).__mro__
    ours = any(kind.__module__.startswith("lightning_amnesia.") for kind in kinds)
    return not (ours or isinstance(callback, _OBSERVERS) or "SaveConfigCallback" in (kind.__name__ for kind in kinds))


def keys_for(classes: Iterable[str]) -> list[str]:
    """The first part of each callback's paths: its class's name, and its number among those of that name."""
    counts, keys = Counter[str](), []
    for name in (re.split(r"[:.]", each)[-1] for each in classes):
        keys.append(f"{name}#{counts[name]}")
        counts[name] += 1
    return keys


def by_key(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    found = list(filter(shapes_training, callbacks))
    return dict(zip(keys_for(type(callback).__name__ for callback in found), found, strict=True))


def objects_of(trainer: Trainer) -> dict[str, object]:
    found: dict[str, object] = {"module": trainer.lightning_module, "data": trainers.datamodule_of(trainer)}
    found |= by_key(trainers.callbacks_of(trainer)) | {"precision": trainer.precision_plugin}
    return {key: thing for key, thing in found.items() if thing is not None}


class Digest(NamedTuple):
    value: int
    holds: str  # "tensor", "array" (of floats), "float" or ""


class Attributes:
    """A view of some objects as they stand. `found` has each attribute by its path."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.found: dict[str, object] = {}
        self._holders: dict[str, MutableMapping[str, object]] = {}  # by the path of an owner or of a helper's tensor
        self._roots = set(objects)
        self._seen = set(map(id, objects.values()))
        module = objects.get("module")
        self.weights = tensors_of(module) if isinstance(module, nn.Module) else {}
        parts = list(module.named_modules(prefix="module")) if isinstance(module, nn.Module) else []
        self._seen |= {id(part) for _, part in parts}
        for path, part in parts:
            if type(part).__name__ != "OptimizedModule":
                self._add(plain_name(f"{path}.")[:-1], part, _DEPTH)
        for key, thing in objects.items():
            if key != "module":
                self._add(key, thing, _DEPTH)

    def _add(self, path: str, owner: object, depth: int) -> None:
        holder = _holder_of(owner)
        self._holders[path], own = holder, dict(holder)
        if isinstance(owner, nn.Module):
            own = own_attributes(owner)
            if type(owner).__module__.startswith("torch."):  # their sizes cannot change, but a dropout's rate can
                own = {name: v for name, v in own.items() if not isinstance(v, (int, str, tuple, type(None)))}
            if copying.is_compiled(owner):
                own = {name: value for name, value in own.items() if name not in copying.COMPILED}
        if hparams := getattr(owner, "hparams", None) if isinstance(owner, nn.Module) else None:
            self._add(f"{path}.hparams", hparams, 1)
        skipped = ("log", "log_dict") if isinstance(owner, callback_types("Callback")) else LIGHTNINGS_OWN
        for name, value in own.items():
            if isinstance(name, str) and "." not in name and name not in skipped:
                self.found[f"{path}.{name}"] = value
                self._open(f"{path}.{name}", value, depth - 1)

    def _open(self, path: str, value: object, depth: int) -> None:
        if depth < 0 or id(value) in self._seen or not _is_helper(value):
            return
        if not isinstance(value, nn.Module):
            self._seen.add(id(value))
            self._add(path, value, depth)
            return
        for prefix, part in value.named_modules(prefix=path):  # it is no part of the module, as an average's copy
            if id(part) not in self._seen:
                self._seen.add(id(part))
                self._add(prefix, part, 0)
                for slots in tensor_slots(part):
                    self.found |= {f"{prefix}.{name}": tensor for name, tensor in slots.items()}
                    self._holders |= {f"{prefix}.{name}": slots for name in slots}

    def digests(self) -> dict[str, Digest]:
        """They change when the attributes do."""
        encode, found = (
            Encoder(lambda tensor: {"digest": tensor_digest(tensor), "real": tensor.is_floating_point()}),
            {},
        )
        for path, value in self.found.items():
            encoded = encode(value)
            parts = list(values.nodes(encoded))
            holds = "float" if isinstance(encoded, float) else "tensor" * any("digest" in node for node in parts)
            floats = any(node.get("array", {}).get("real") for node in parts)
            found[path] = Digest(checksum(repr(encoded).encode()), "array" if floats else holds)
        return found

    def settings(self) -> dict[str, Value]:
        """All that can go into the manifest: no data and no secret. A tensor is kept only if it says nothing new."""
        names = {tensor_digest(tensor): name for name, tensor in self.weights.items()}
        own = set(map(id, self.weights.values()))

        def tensor(value: Tensor) -> Value:
            if id(value) in own or not _is_plain(value):
                return values.unknown(value)
            if is_constant(value):
                return values.filled(value)
            name = names.get(tensor_digest(value))
            return (
                {"same_as": name}
                if name and torch.equal(value.cpu(), self.weights[name].cpu())
                else values.unknown(value)
            )

        encode = Encoder(tensor, lambda text: bool(_WORD.fullmatch(text)), _MOST_SETTINGS)
        return {
            path: values.unknown(value)
            if isinstance(value, str) and _SECRET.search(path.rpartition(".")[2])
            else encode(value)
            for path, value in self.found.items()
        }

    def state(self, paths: Collection[str], rows: int | None = None) -> dict[str, Value]:
        """These attributes in full, as far as they can be. A tensor of `rows` or more rows is taken for data."""
        own = set(map(id, self.weights.values()))

        def tensor(value: Tensor) -> Value:
            shapes = (weight.shape for weight in self.weights.values())
            is_data = rows and value.ndim and len(value) >= rows and value.shape not in shapes
            if id(value) in own or is_data or not _is_plain(value):
                return values.unknown(value)
            return {"tensor": value.detach().to("cpu", copy=True), "on": str(value.device)}

        encode = Encoder(tensor)
        found = {path: encode(self.found[path]) for path in paths if path in self.found}
        return {path: value for path, value in found.items() if values.is_known(value)}

    def restore(self, recorded: Mapping[str, Value], remove: Collection[str] = ()) -> list[str]:
        """Set these, and delete those in `remove` that are not among them. Returns those that could not be set."""
        failed = []
        for path in [path for path in remove if path not in recorded and path in self.found]:
            if (holder := self._holder(path)) is not None and path.rpartition(".")[0] in self._holders:
                holder.pop(path.rpartition(".")[2], None)
        for path, value in recorded.items():
            if path.partition(".")[0] in self._roots and value != CARRIED and not self._set(path, value):
                failed.append(path)
        return failed

    def take(self, source: "Attributes", paths: Collection[str]) -> None:
        """Give these attributes the values that they have in another view."""
        plain = source.state(paths)
        self.restore(plain, [path for path in paths if path not in source.found])
        for path, digest in source.digests().items():
            if path in paths and path not in plain and digest.holds and (holder := self._holder(path)) is not None:
                holder[path.rpartition(".")[2]] = source.found[path]

    def keep(self, paths: Collection[str]) -> Callable[[], None]:
        """Returns what puts these attributes back as they are now."""
        holders = {id(holder): holder for path in paths if (holder := self._holder(path)) is not None}
        contents = [(holder, dict(holder)) for holder in holders.values()]
        in_place = self.state([path for path in paths if values.has_state(self.found.get(path))])

        def put_back() -> None:
            for holder, content in contents:
                for name in holder.keys() - content.keys():
                    del holder[name]
                holder.update(content)
            self.restore(in_place)

        return put_back

    def _holder(self, path: str) -> MutableMapping[str, object] | None:
        is_slot = isinstance(self.found.get(path), Tensor) and path in self._holders
        return self._holders.get(path if is_slot else path.rpartition(".")[0])

    def _set(self, path: str, value: Value) -> bool:
        holder, name, now = self._holder(path), path.rpartition(".")[2], self.found.get(path)
        if holder is None or not values.is_known(value):
            return False
        if path not in self.found and (path in self._holders or path.removeprefix("module.") in self.weights):
            return True  # it was None, and a layer or a tensor has been registered since
        with suppress(LookupError, ValueError):
            new = values.decode(value, self.weights, now)
            if isinstance(now, nn.Parameter) and isinstance(new, Tensor):
                new = nn.Parameter(new.to(now.device), now.requires_grad)
            elif isinstance(now, Tensor) and isinstance(new, Tensor):
                new = new.to(now.device)
            holder[name] = new
            return True
        return False


def _holder_of(owner: object) -> MutableMapping[str, object]:
    function = owner.__func__ if isinstance(owner, MethodType) else owner
    if isinstance(function, partial):
        return function.keywords
    return owner if isinstance(owner, MutableMapping) else vars(owner)


def _is_helper(value: object) -> bool:
    """Whether its own attributes count."""
    if isinstance(value, nn.Module) or isinstance(value.__func__ if isinstance(value, MethodType) else value, partial):
        return True
    if isinstance(value, (Tensor, Dataset, DataLoader, torch.optim.Optimizer, RemovableHandle, type, ModuleType)):
        return False
    package = type(value).__module__.partition(".")[0]
    sized = hasattr(type(value), "__len__") or isinstance(value, torch.amp.GradScaler)
    return hasattr(value, "__dict__") and package not in _NOT_OPENED and not sized


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def is_constant(tensor: Tensor) -> bool:
    return not tensor.numel() or (not tensor.is_complex() and bool(tensor.min() == tensor.max()))


def tensor_digest(tensor: Tensor) -> int:
    if is_lazy(tensor):
        return 0
    tensor = local_part(tensor)
    if not _is_plain(tensor) or tensor.is_quantized:
        return checksum(repr(tensor.shape).encode())
    some = tensor.reshape(-1)[:: tensor.numel() // _WHOLE | 1].to("cpu", copy=True).contiguous()
    return checksum(some.view(torch.uint8).numpy()) ^ checksum(repr(tensor.shape).encode())
