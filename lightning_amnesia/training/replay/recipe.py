"""Fresh objects for an exact method: a module, callbacks and data that know nothing of the recorded training."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_amnesia.internals import copying, trainers
from lightning_amnesia.internals.frameworks import namespace_of, overrides
from lightning_amnesia.internals.tensors import is_batch_norm, is_plain, plain_name
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.attributes import DATA, attributes_of, digest, digests_of, holders_of, numbers_in
from lightning_amnesia.recording.callbacks import by_key, from_arguments
from lightning_amnesia.store.fits import FitSetup
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.fresh import copy_of_module, from_hyperparameters, shared_with_a_copy
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.trainer import as_list
from lightning_amnesia.weights import buffers_of, parameters_of, tensors_of

Factory = Callable[[], LightningModule]
_BLANKS: tuple[object, ...] = None, 0, 0.0, False, True, math.inf, -math.inf, [], {}  # what a constructor usually sets


@dataclass
class Objects:
    """What one run of the recorded fits trains with."""

    module: LightningModule
    data: Data | None
    throwaway: bool  # it must not touch the callbacks that the user has passed
    stale: list[str] = field(default_factory=list)  # the attributes and buffers that may still hold the old training
    callbacks: dict[str, Callback] = field(default_factory=dict)  # by key; a fit may carry one on to the next


class Recipe:
    """Makes those objects. `earlier` has the setups of the recorded fits, up to the first that is run again."""

    def __init__(
        self, launcher: Launcher, model: LightningModule, earlier: list[FitSetup], factory: Factory | None
    ) -> None:
        self.run = launcher.record.run
        self.data = launcher.data
        self.model = model
        self.earlier = earlier
        self.factory = factory
        self.given = by_key(as_list(launcher.trainers.given.get("callbacks")))
        last = trainers.attached_trainer(model)
        self._last = by_key(trainers.callbacks_of(last)) if last else {}
        prefixes = (path.split(".") for path in self.run.changing)  # an earlier release also named their parts
        self.changing = {".".join(parts[:end]) for parts in prefixes for end in range(2, len(parts) + 1)}

    def ways(self) -> Iterator[Factory]:
        """Yield the ways to make the module: the user's factory, its class and hyperparameters, and else a copy."""
        if self.factory:
            yield self.factory
        made = [from_hyperparameters(self.model)]  # used once more, since a large model is slow to make
        if made[0] and self._is_like_the_model(made[0]):
            yield lambda: (made.pop() if made else None) or self._from_class()
        yield self.copy

    def objects(self, make: Factory, state: State, throwaway: bool) -> Objects:
        """Return them as they stood before the first fit that is run again, with the tensors of `state`."""
        objects = Objects(make(), None, throwaway)
        if make == self.copy:
            for metric in (part for part in objects.module.modules() if isinstance(part, Metric)):
                metric.reset()
            objects.stale += self._renew(objects.module, "module", objects.module, self.earlier)
            objects.stale += _buffers_left(objects.module, state["state_dict"])
        fit_state.load_weights(objects.module, self.frozen() | state["state_dict"], state.get("extra_state", {}))
        return self.with_data(objects)

    def frozen(self) -> dict[str, Tensor]:
        """Return the user's parameters that training never changed. The store knows them by the hash of the weights."""
        changed = self.run.trained() | self.run.self_updated.keys()
        return {name: p for name, p in parameters_of(self.model).items() if name not in changed}

    def _from_class(self) -> LightningModule:
        module = from_hyperparameters(self.model)
        assert module, "`ways` has made one before"
        return module

    def _is_like_the_model(self, module: LightningModule) -> bool:
        """Code outside the constructor may have changed the user's: its layers, hooks, settings or memory format."""
        if _storages(module) & _storages(self.model):
            return False
        own, users = _structure(module), _structure(self.model)
        makes_layers = overrides(module, "setup") or overrides(module, "configure_model")
        if any(own.get(name) not in (kind, "lazy") for name, kind in users.items() if name in own or not makes_layers):
            return False
        settings, wanted = digests_of({"module": module}), digests_of({"module": self.model})
        differing = {path for path in wanted if settings.get(path) != wanted[path] and ".hparams._" not in path}
        return own.keys() <= users.keys() and differing <= self.changing

    def copy(self) -> LightningModule:
        return copy_of_module(self.model)

    def with_data(self, objects: Objects) -> Objects:
        """Add the data. A DataModule that training changes is copied, and keeps the datasets that it has."""
        data = objects.data = finding.training_data(self.model, self.data.training, self.data.ids)
        names = [name for name in getattr(data, "__dict__", ()) if f"data.{name}" in self.changing]
        if names and finding.is_datamodule(data):
            made, memo = copy.copy(data), shared_with_a_copy("data", data)
            vars(made).update({name: copy.deepcopy(vars(data)[name], memo) for name in names})
            objects.data = made
            objects.stale += self._renew(objects.module, "data", made, self.earlier)
        return objects

    def _renew(self, module: nn.Module, key: str, owner: object, setups: list[FitSetup]) -> list[str]:
        """Undo what training did to an object's attributes, and return those that are as none of these fits found them.

        We know only their digests. So one that the first of the fits lacked is deleted, and a blank one is guessed.
        """
        now, holders, stale = digests_of({"module": module, key: owner}), holders_of(key, owner), []
        for path, value in attributes_of(key, owner).items():
            recorded = [setup.digests.get(path) for setup in setups if setup.digests]
            if path not in self.changing or now[path] in recorded or isinstance(value, DATA):
                continue
            place, _, name = path.rpartition(".")
            blanks = [blank for blank in _BLANKS if digest(blank) in recorded[:1]]
            if blanks and place in holders:
                holders[place][name] = copy.copy(blanks[0])
            elif recorded[:1] == [None] and place in holders:
                del holders[place][name]
            elif now[path] not in map(digest, _BLANKS):
                stale.append(path)
        return stale

    def begin_fit(self, objects: Objects, setup: FitSetup) -> None:
        """Between two fits, blank the attributes that the user's objects had blank again, as new ones would."""
        for key, owner in ({"module": objects.module} | objects.callbacks).items():
            if key == "module" or (key in setup.callbacks and setup.callbacks[key] is None):
                self._renew(objects.module, key, owner, [setup])

    def other_settings(self, module: LightningModule, setups: list[FitSetup]) -> dict[str, bool]:
        """Return the module's numbers, such as a loss's weight, that some of these fits had at another value.

        Each comes with whether any fit had its present value. Otherwise it was set after the training.
        """
        found = {}
        for path, value in sorted(attributes_of("module", module).items()):
            if isinstance(value, (int, float)) and path not in self.changing:
                same = [setup.digests.get(path, digest(value)) == digest(value) for setup in setups]
                if not all(same):
                    found[path] = any(same)
        return found

    def callbacks(self, objects: Objects, setup: FitSetup) -> list[Callback]:
        """Return those of a fit that can be had, and any others that the user has passed."""
        for key, arguments in setup.callbacks.items():
            made = None
            if key not in self.given and arguments is not None:
                made = from_arguments(namespace_of(self.model), key, arguments)
            elif key not in objects.callbacks:
                made = self._users_callback(objects, key, setup)
            if made is not None:
                objects.callbacks[key] = made
        others = {key: callback for key, callback in self.given.items() if key not in setup.callbacks}
        if not objects.throwaway:
            objects.callbacks = others | objects.callbacks
        return [objects.callbacks[key] for key in (*setup.callbacks, *others) if key in objects.callbacks]

    def lacking(self, objects: Objects, setups: Iterable[FitSetup]) -> list[str]:
        """Return the recorded callbacks that cannot be had. Those that the module makes itself show only in a fit."""
        if overrides(objects.module, "configure_callbacks"):
            return []
        keys = []
        for setup in setups:
            self.callbacks(objects, setup)
            keys += [key for key in setup.callbacks if key not in objects.callbacks]
        return list(dict.fromkeys(key.partition("#")[0] for key in keys))

    def _users_callback(self, objects: Objects, key: str, setup: FitSetup) -> Callback | None:
        """Return the user's own if it was passed, or else a copy of the last Trainer's."""
        live = self.given.get(key) or self._last.get(key)
        if live is None:
            return None
        was_used = live is self._last.get(key)
        if objects.throwaway or key not in self.given:
            pairs = {id(old): new for old, new in _pairs(self.model, objects.module)}
            try:
                live = copying.copy_of(live, shared_with_a_copy(key, live) | pairs)
            except Exception:
                return None
        setups = [each for each in (*self.earlier, setup) if key in each.callbacks]
        stale, values = self._renew(objects.module, key, live, setups), attributes_of(key, live)
        objects.stale += [path for path in stale if was_used or _holds_tensors(values[path])]
        return live


def _holds_tensors(value: object) -> bool:
    return any(isinstance(each, (Tensor, np.ndarray)) for each in numbers_in(value, set()))


def _structure(module: nn.Module) -> dict[str, object]:
    """Return each submodule's class and hooks, and each tensor's layout."""
    found: dict[str, object] = {}
    for name, part in module.named_modules():
        found[name] = "lazy" if isinstance(part, LazyModuleMixin) else (type(part), len(copying.hooks_of(part)))
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        layout = None if not is_plain(tensor) else tensor.stride() if tensor.ndim > 1 else ()
        found[name] = "lazy" if is_lazy(tensor) else layout
    return found


def _storages(module: nn.Module) -> set[int]:
    return {tensor.data_ptr() for tensor in tensors_of(module).values() if is_plain(tensor)} - {0}


def _pairs(model: nn.Module, module: nn.Module) -> Iterator[tuple[object, object]]:
    """Yield the parts of the user's model, each with the one that stands for it."""
    own: dict[str, object] = dict(module.named_modules()) | tensors_of(module)  # type: ignore[assignment]
    yield from ((part, own[name]) for name, part in (*model.named_modules(), *tensors_of(model).items()) if name in own)


def _buffers_left(module: nn.Module, restored: Mapping[str, Tensor]) -> list[str]:
    """Return those of a copy that were made after the restore point."""
    left = buffers_of(module).keys() - restored.keys()
    for prefix, layer in module.named_modules():
        own = {plain_name(name) for name, _ in layer.named_buffers(prefix, recurse=False)}
        if is_batch_norm(layer) and own & left:  # it was lazy
            layer.reset_running_stats()  # type: ignore[operator]
            left -= own
    return [f"module.{name}" for name in sorted(left)]
