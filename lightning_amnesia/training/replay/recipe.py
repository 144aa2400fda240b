"""Fresh objects for an exact method: a module, callbacks and data that know nothing of the recorded training."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_amnesia.internals import copying, trainers
from lightning_amnesia.internals.frameworks import callback_types, isolate_rng
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name, storage_of
from lightning_amnesia.recording import fit_state, values
from lightning_amnesia.recording.attributes import CARRIED, Attributes, by_key, keys_for
from lightning_amnesia.recording.hook_watch import is_users
from lightning_amnesia.store.fits import FitSetup, Value
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.training.trainer import as_list
from lightning_amnesia.weights import buffers_of, parameters_of, tensors_of


@dataclass
class Objects:
    """What one run of the recorded fits trains with."""

    module: LightningModule
    data: Data | None
    throwaway: bool  # it must not touch the callbacks that the user has passed
    stale: list[str] = field(default_factory=list)  # what training changed in a copy, and we could not put back
    callbacks: dict[str, Callback] = field(default_factory=dict)  # by key; a fit may carry one on to the next


class Recipe:
    """`numbers` are the setups of the recorded fits, oldest first, up to the first that is run again."""

    def __init__(self, job: Job, model: LightningModule, numbers: Sequence[int]) -> None:
        self.job, self.model = job, model
        self.setups = [job.manifest.setups[number] for number, _ in groupby(numbers)]
        self.numbers = set(numbers)
        self.changing = set(job.run.changing)
        self.given = by_key(as_list(job.settings.trainer_kwargs.get("callbacks")))
        last = trainers.attached_trainer(model)
        self._last = by_key(trainers.callbacks_of(last)) if last else {}

    def ways(self) -> Iterator[Callable[[], LightningModule]]:
        """To make the module: from its class and hyperparameters if that gives the user's, and else as a copy."""
        made = []
        with suppress(Exception):  # many constructors need more than the hyperparameters
            made = list(filter(self._is_like_the_model, [self._from_class()]))
        if made:
            yield lambda: made.pop() if made else self._from_class()
        yield self._copy

    def objects(self, make: Callable[[], LightningModule], state: State, throwaway: bool) -> Objects:
        """As they stood before the first fit that is run again. None of the trained values is left in the module."""
        objects = Objects(make(), None, throwaway)
        module, extra_state = objects.module, state.get("extra_state", {})
        fit_state.load_weights(module, self.frozen() | state["state_dict"], {})
        self._put_back(objects, "module", module)
        objects.stale = objects.stale + _buffers_left(module, state["state_dict"]) if make == self._copy else []
        fit_state.load_weights(module, {}, extra_state)
        objects.stale += [
            f"the extra state of module.{name}" for name, value in extra_state.items() if not values.is_known(value)
        ]
        return self.with_data(objects)

    def frozen(self) -> dict[str, Tensor]:
        """The user's parameters that training never changed. The store knows them by the hash of the weights."""
        changed = self.job.run.trained() | self.job.run.self_updated.keys()
        return {name: p for name, p in parameters_of(self.model).items() if name not in changed}

    def _from_class(self) -> LightningModule:
        arguments = {name: value for name, value in self.model.hparams.items() if not name.startswith("_")}
        if any(isinstance(value, nn.Module) for value in arguments.values()):
            raise TypeError("it was given its network")
        with isolate_rng(0):
            module = type(self.model)(**copy.deepcopy(arguments))
        copying.compile_like(module, self.model)
        return module

    def _is_like_the_model(self, module: LightningModule) -> bool:
        """Code outside the constructor may have changed the user's: added layers or hooks, or another memory format."""
        if _storages(module) & _storages(self.model):
            return False
        own, users = _structure(module), _structure(self.model)
        made_in_hooks = any(
            path.startswith("weights.")
            for fit in self.job.manifest.fits
            for paths in fit.made.values()
            for path in paths
        )
        if any(own.get(name) not in (kind, "lazy") for name, kind in users.items() if name in own or not made_in_hooks):
            return False
        recorded = {path for setup in self.setups for path, value in setup.attributes.items() if values.is_known(value)}
        own_digests, view = Attributes({"module": module}).digests(), Attributes({"module": self.model})
        unknown = (
            path for path, value in view.settings().items() if not values.is_known(value) or path not in recorded
        )
        digests = view.digests()
        return own.keys() <= users.keys() and all(
            own_digests.get(path) == digests[path] for path in unknown if path not in self.changing
        )

    def _copy(self) -> LightningModule:
        return copying.copy_of(self.model, self._shared({"module": self.model}))

    def _shared(self, objects: dict[str, object]) -> copying.Memo:
        """Data, and what cannot be copied, such as a lock or an open file."""
        found = Attributes(objects).found
        shared = [value for path, value in found.items() if _is_data(value) or not _can_copy(value)]
        return {id(value): value for value in shared}

    def with_data(self, objects: Objects) -> Objects:
        """A DataModule that training changes is copied, and keeps the datasets that it has."""
        data = objects.data = finding.training_data(self.model, self.job.settings.data, self.job.settings.ids)
        names = {path.split(".")[1] for path in self.changing if path.startswith("data.")}
        if names and finding.is_datamodule(data):
            made, memo = copy.copy(data), self._shared({"data": data})
            vars(made).update({name: copy.deepcopy(vars(data)[name], memo) for name in names if name in vars(data)})
            objects.data = made
            self._put_back(objects, "data", made)
        return objects

    def _put_back(self, objects: Objects, key: str, thing: object, later: FitSetup | None = None) -> None:
        """Undo what training changed in it, and note what we cannot."""
        view, renewed = {"module": objects.module, key: thing}, set[str]()
        for setup in (setup for setup in (*self.setups, later) if setup and has(setup, key)):
            renewed |= apply(view, key, setup, self.changing, settings_too=key == "module")
        left = {path for path in self.changing - renewed if path.startswith(f"{key}.")}
        objects.stale += [path for path, digest in Attributes(view).digests().items() if digest.holds and path in left]

    def callbacks(self, objects: Objects, setup: FitSetup) -> list[Callback]:
        """Those of a fit that can be had, and any others that the user has passed."""
        keys = keys_for(setup.callbacks)
        for key, name in zip(keys, setup.callbacks, strict=True):
            if key not in objects.callbacks and (made := self._callback(objects, key, name, setup)) is not None:
                objects.callbacks[key] = made
        others = {key: callback for key, callback in self.given.items() if key not in keys}
        for key in others.keys() - objects.callbacks.keys() if not objects.throwaway else ():
            objects.callbacks[key] = others[key]
        return [objects.callbacks[key] for key in (*keys, *others) if key in objects.callbacks]

    def lacking(self, objects: Objects, setups: Iterable[FitSetup]) -> list[str]:
        """The recorded callbacks that cannot be had. Those that the module makes itself show only in a fit."""
        if is_users(objects.module, "configure_callbacks"):
            return []
        keys = {key: setup for setup in reversed(list(setups)) for key in keys_for(setup.callbacks)}
        for setup in keys.values():
            self.callbacks(objects, setup)
        return [key.partition("#")[0] for key in keys if key not in objects.callbacks]

    def _callback(self, objects: Objects, key: str, name: str, setup: FitSetup) -> Callback | None:
        """The user's own if it was passed, else one from the record, else a copy of the last Trainer's."""
        live = self.given.get(key) or self._last.get(key)
        kind = type(live) if live else _callback_class(name)
        if key not in self.given and kind and (made := self._from_record(objects, key, kind, setup)):
            return made
        if live is None:
            return None
        if objects.throwaway or key not in self.given:
            try:
                memo = self._shared({key: live}) | {id(old): new for old, new in _pairs(self.model, objects.module)}
                live = copying.copy_of(live, memo)
            except Exception:
                return None
        self._put_back(objects, key, live, setup)
        return live

    def _from_record(self, objects: Objects, key: str, kind: type[Callback], setup: FitSetup) -> Callback | None:
        recorded: dict[str, Value] = {}
        for each in (*self.setups, setup):
            recorded |= {path: value for path, value in _attributes_of(each, key).items() if value != CARRIED}
        made, weights = kind.__new__(kind), tensors_of(objects.module)
        for path, value in recorded.items():
            if "." not in (name := path.removeprefix(f"{key}.")):
                try:
                    if not values.is_known(value):
                        raise LookupError(path)
                    vars(made)[name] = values.decode(value, weights)
                except LookupError:
                    if not isinstance(made, callback_types("WeightAveraging")) or name != "_average_model":
                        return None
                    vars(made)[name] = None  # its `setup` had run before ours, and will run again
        return made


def has(setup: FitSetup, key: str) -> bool:
    """Whether the record has this object's attributes."""
    return key in keys_for(setup.callbacks) if "#" in key else bool(setup.attributes)


def _attributes_of(setup: FitSetup, key: str) -> dict[str, Value]:
    return {path: value for path, value in setup.attributes.items() if path.startswith(f"{key}.")}


def apply(objects: Mapping[str, object], key: str, setup: FitSetup, changing: set[str], settings_too: bool) -> set[str]:
    """Make one of the objects as a fit was given it, apart from what that fit carried on. Returns what was renewed."""
    recorded = {path: value for path, value in _attributes_of(setup, key).items() if settings_too or path in changing}
    absent = {path for path in changing - recorded.keys() if path.startswith(f"{key}.")}
    failed = Attributes(objects).restore(recorded, absent)
    return absent | {path for path, value in recorded.items() if value != CARRIED and path not in failed}


def _callback_class(name: str) -> type[Callback] | None:
    """A script's own classes have another module when it is imported, and a function's cannot be imported."""
    with suppress(LookupError):
        if isinstance(kind := values.resolve(name), type) and issubclass(kind, callback_types("Callback")):
            return cast(type[Callback], kind)
    kinds = list(callback_types("Callback"))
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = {kind for kind in kinds if kind.__qualname__ == name.partition(":")[2]}
    return found.pop() if len(found) == 1 else None


def _structure(module: nn.Module) -> dict[str, object]:
    """Each submodule's class and hooks, and each tensor's layout."""
    found: dict[str, object] = {}
    for name, part in module.named_modules():
        found[name] = "lazy" if isinstance(part, LazyModuleMixin) else (type(part), len(copying.hooks_of(part)))
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        layout = None if is_lazy(tensor) or tensor.is_sparse else tensor.stride() if tensor.ndim > 1 else ()
        found[name] = "lazy" if is_lazy(tensor) else layout
    return found


def _storages(module: nn.Module) -> set[int]:
    return set(map(storage_of, tensors_of(module).values())) - {0}


def _pairs(model: nn.Module, module: nn.Module) -> Iterator[tuple[object, object]]:
    """The parts of the user's model, each with the one that stands for it."""
    own: dict[str, object] = dict(module.named_modules()) | tensors_of(module)  # type: ignore[assignment]
    yield from ((part, own[name]) for name, part in (*model.named_modules(), *tensors_of(model).items()) if name in own)


def _is_data(value: object) -> bool:
    return isinstance(value, (Dataset, DataLoader, Trainer)) or finding.is_datamodule(value)


def _can_copy(value: object) -> bool:
    if isinstance(value, (nn.Module, Tensor, list, tuple, dict)) or callable(value):
        return True
    try:
        return bool(value.__reduce_ex__(4))
    except Exception:
        return False


def _buffers_left(module: nn.Module, restored: Mapping[str, Tensor]) -> list[str]:
    """Those of a copy that were made after the restore point."""
    left = buffers_of(module).keys() - restored.keys()
    for prefix, layer in module.named_modules():
        own = {plain_name(name) for name, _ in layer.named_buffers(prefix, recurse=False)}
        if is_batch_norm(layer) and own & left:  # it was lazy
            layer.reset_running_stats()  # type: ignore[operator]
            left -= own
    return [f"module.{name}" for name in sorted(left)]
