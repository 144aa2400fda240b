"""Fresh objects for an exact method: a module, callbacks and data that know nothing of the recorded training."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_amnesia.internals import copying, trainers
from lightning_amnesia.internals.frameworks import namespace_of, overrides
from lightning_amnesia.internals.tensors import is_batch_norm, plain_name
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.attributes import DATA, attributes_of, digest, digests_of, holders_of, numbers_in
from lightning_amnesia.recording.callbacks import by_key, from_arguments
from lightning_amnesia.store.fits import FitSetup
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.fresh import copy_of_module, from_hyperparameters, rebuilt, shared_with_a_copy
from lightning_amnesia.training.request_data import RequestData
from lightning_amnesia.training.trainer import as_list
from lightning_amnesia.weights import buffers_of, parameters_of, tensors_of

Factory = Callable[[], LightningModule]
_BLANKS: tuple[object, ...] = None, 0, 0.0, False, True, math.inf, -math.inf, [], {}  # what a constructor usually sets


@dataclass
class FreshObjects:
    """The module, data and callbacks with which the recorded fits are run again once."""

    module: LightningModule
    throwaway: bool  # they are for a control, which must not touch the callbacks that the user has passed
    data: Data | None = None
    stale: list[str] = field(default_factory=list)  # the attributes and buffers that may still hold the old training
    callbacks: dict[str, Callback] = field(default_factory=dict)  # by key; a fit may carry one on to the next


class Recipe:
    """Makes `FreshObjects` from the user's trained ones."""

    def __init__(
        self,
        model: LightningModule,
        run: TrainingRun,
        data: RequestData,
        passed_callbacks: list[Callback] | Callback | None,
        earlier_setups: list[FitSetup],
    ) -> None:
        """`earlier_setups` are those of the recorded fits, up to and including the first that is run again."""
        self.model = model
        self._run = run
        self._data = data
        self._earlier_setups = earlier_setups
        self._passed_callbacks = by_key(as_list(passed_callbacks))
        last_trainer = trainers.attached_trainer(model)
        self._used_callbacks = by_key(trainers.callbacks_of(last_trainer)) if last_trainer else {}
        self._changed_in_training = set(run.changed_attributes)

    def module_makers(self, factory: Factory | None) -> Iterator[Factory]:
        """Yield the ways to make the module: the user's factory, its class and hyperparameters, and a copy."""
        if factory:
            yield factory
        unused = [rebuilt(self.model, self._changed_in_training)]  # for the first call: a large model is slow to make

        def from_class() -> LightningModule:
            module = unused.pop() if unused else from_hyperparameters(self.model)
            assert module, "one has been made before"
            return module

        if unused[0]:
            yield from_class
        yield self.copy_model

    def copy_model(self) -> LightningModule:
        return copy_of_module(self.model)

    def make_objects(self, make_module: Factory, state: State, throwaway: bool) -> FreshObjects:
        """Return objects as they stood before the first fit that is run again, with the tensors of `state`."""
        module = make_module()
        objects = FreshObjects(module, throwaway)
        if make_module == self.copy_model:
            for layer in module.modules():
                if isinstance(layer, Metric):
                    layer.reset()
            objects.stale += self._reset_attributes(module, "module", module, self._earlier_setups)
            objects.stale += _reset_late_buffers(module, state["state_dict"])
        fit_state.load_weights(module, self.frozen_parameters() | state["state_dict"], state.get("extra_state", {}))
        self.add_data(objects)
        return objects

    def frozen_parameters(self) -> dict[str, Tensor]:
        """Return the user's parameters that training never changed. The store knows them by the hash of the weights."""
        changed = self._run.trained() | self._run.self_updated.keys()
        return {name: p for name, p in parameters_of(self.model).items() if name not in changed}

    def add_data(self, objects: FreshObjects) -> None:
        """Set `objects.data`. A DataModule that training changes is copied, and the copy shares its datasets."""
        data = finding.training_data(self.model, self._data.training, self._data.ids)
        objects.data = data
        changed = [name for name in getattr(data, "__dict__", ()) if f"data.{name}" in self._changed_in_training]
        if changed and finding.is_datamodule(data):
            objects.data = copy.copy(data)
            shared = shared_with_a_copy("data", data)
            for name in changed:
                vars(objects.data)[name] = copy.deepcopy(vars(data)[name], shared)
            objects.stale += self._reset_attributes(objects.module, "data", objects.data, self._earlier_setups)

    def _reset_attributes(self, module: nn.Module, key: str, owner: object, setups: list[FitSetup]) -> list[str]:
        """Undo what training did to the attributes of `owner`. Return the paths of those that could not be reset.

        The record has only digests of their values before each fit. So an attribute can be reset only if the first of
        the fits found it absent or blank. One that is as any of the fits found it stays.
        """
        digests = digests_of({"module": module, key: owner})
        holders = holders_of(key, owner)
        stale = []
        for path, value in attributes_of(key, owner).items():
            recorded = [setup.digests.get(path) for setup in setups if setup.digests]
            if path not in self._changed_in_training or digests[path] in recorded or isinstance(value, DATA):
                continue
            holder, _, name = path.rpartition(".")
            first_values = [blank for blank in _BLANKS if recorded and digest(blank) == recorded[0]]
            if holder in holders and first_values:
                holders[holder][name] = copy.copy(first_values[0])
            elif holder in holders and recorded and recorded[0] is None:
                del holders[holder][name]
            elif digests[path] not in map(digest, _BLANKS):
                stale.append(path)
        return stale

    def reset_between_fits(self, objects: FreshObjects, setup: FitSetup) -> None:
        """Blank the attributes that were blank again when the next recorded fit began, as those of new objects are."""
        self._reset_attributes(objects.module, "module", objects.module, [setup])
        for key, callback in objects.callbacks.items():
            if key in setup.callbacks and setup.callbacks[key] is None:  # the others are made anew for each fit
                self._reset_attributes(objects.module, key, callback, [setup])

    def differing_settings(self, module: LightningModule, setups: list[FitSetup]) -> dict[str, bool]:
        """Return the module's numbers, such as a loss's weight, that had another value in any of these fits.

        Each path maps to whether any fit had its present value. If none had, it was set after the training.
        """
        found = {}
        for path, value in sorted(attributes_of("module", module).items()):
            if isinstance(value, (int, float)) and path not in self._changed_in_training:
                same = [setup.digests.get(path, digest(value)) == digest(value) for setup in setups]
                if not all(same):
                    found[path] = any(same)
        return found

    def callbacks(self, objects: FreshObjects, setup: FitSetup) -> list[Callback]:
        """Return those of a recorded fit's callbacks that are available, and any others that the user has passed."""
        for key, arguments in setup.callbacks.items():
            made = None
            if key not in self._passed_callbacks and arguments is not None:
                made = from_arguments(namespace_of(self.model), key, arguments)
            elif key not in objects.callbacks:
                made = self._users_callback(objects, key, setup)
            if made is not None:
                objects.callbacks[key] = made
        others = {key: callback for key, callback in self._passed_callbacks.items() if key not in setup.callbacks}
        if not objects.throwaway:
            objects.callbacks = others | objects.callbacks
        return [objects.callbacks[key] for key in (*setup.callbacks, *others) if key in objects.callbacks]

    def missing_callbacks(self, objects: FreshObjects, setups: Iterable[FitSetup]) -> list[str]:
        """Return the class names of the recorded callbacks that are not available.

        A module with `configure_callbacks` may make any of them, which shows only in a fit.
        """
        if overrides(objects.module, "configure_callbacks"):
            return []
        keys = []
        for setup in setups:
            self.callbacks(objects, setup)
            keys += [key for key in setup.callbacks if key not in objects.callbacks]
        return list(dict.fromkeys(key.partition("#")[0] for key in keys))

    def _users_callback(self, objects: FreshObjects, key: str, setup: FitSetup) -> Callback | None:
        """Return the callback that the user has passed, or else a copy of the last Trainer's, with its state reset."""
        callback = self._passed_callbacks.get(key) or self._used_callbacks.get(key)
        if callback is None:
            return None
        was_used = callback is self._used_callbacks.get(key)
        if objects.throwaway or key not in self._passed_callbacks:
            counterparts = _counterparts(self.model, objects.module)
            try:
                callback = copying.copy_of(callback, shared_with_a_copy(key, callback) | counterparts)
            except Exception:  # any object in it may refuse to be copied; the callback is then reported as missing
                return None
        setups = [each for each in (*self._earlier_setups, setup) if key in each.callbacks]
        stale = self._reset_attributes(objects.module, key, callback, setups)
        values = attributes_of(key, callback)
        objects.stale += [path for path in stale if was_used or _holds_tensors(values[path])]
        return callback


def _holds_tensors(value: object) -> bool:
    return any(isinstance(each, (Tensor, np.ndarray)) for each in numbers_in(value, set()))


def _counterparts(model: nn.Module, module: nn.Module) -> copying.Memo:
    """Return a deepcopy memo that replaces each layer and tensor of `model` with its namesake in `module`."""
    old: dict[str, object] = {**dict(model.named_modules()), **tensors_of(model)}
    new: dict[str, object] = {**dict(module.named_modules()), **tensors_of(module)}
    return {id(part): new[name] for name, part in old.items() if name in new}


def _reset_late_buffers(module: nn.Module, restored: Mapping[str, Tensor]) -> list[str]:
    """Reset a lazy BatchNorm's statistics, and return the paths of other buffers that the restore point lacks."""
    late = buffers_of(module).keys() - restored.keys()
    for prefix, layer in module.named_modules():
        own = {plain_name(name) for name, _ in layer.named_buffers(prefix, recurse=False)}
        if is_batch_norm(layer) and own & late:
            layer.reset_running_stats()  # type: ignore[operator]
            late -= own
    return [f"module.{name}" for name in sorted(late)]
