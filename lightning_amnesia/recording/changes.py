"""Noting when each of the module's tensors changes, by whatever cause, if no optimiser wrote it.

A hook that sets a buffer to the dataset's mean learns from every sample, though no batch held it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals import fit_loop
from lightning_amnesia.internals.tensors import is_plain, plain_name, tensor_places
from lightning_amnesia.recording.attributes import attributes_of, some_values
from lightning_amnesia.recording.averages import AverageFinder
from lightning_amnesia.recording.guard import Guard, can_probe
from lightning_amnesia.store.fits import When
from lightning_amnesia.weights import (
    is_blank,
    other_buffers,
    parameters_of,
    saved_buffers,
    statistics_of,
    tensor_digest,
)

_FIRST_STEPS = 2  # around which every value is compared, as it is between epochs
_HALF_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


class ChangeWatch:
    """Make it in a callback's `setup`. Around each `training_step` it compares some values of each tensor.

    It passes over integer counters. The recorder tells it of the parameters that an optimiser holds. A normalisation's
    statistics, and tensors in plain attributes, are compared only around the first steps and between epochs.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.found: dict[str, set[When]] = {}
        self.digests: dict[str, int] = {}  # of the tensors that no optimiser holds, as the last step left them
        self.given: dict[str, int] = {}  # and of all, as the fit was given them
        self.saved: set[str] = set()  # those of the `digests` that a `state_dict` holds, besides parameters
        self._unwatched: dict[str, int] = {}  # the digests of statistics and attributes, at the last full look
        self._from_setup: set[str] | None = None  # the tensors that were there before `configure_model`
        self._layers = {plain_name(f"{path}.") for path, _ in self.module.named_modules()}
        self.averages = AverageFinder()
        self._guard, self._steps = Guard(), 0
        self._probed: list[tuple[str, dict, str]] = []  # each one's name, and the dict and key that hold it
        self._now: dict[str, int] = {}  # the digests at the last `look_at_end`
        self._held_at_read: set[str] = set()
        self.is_current = False  # no step has run since `digests` were taken
        self._take_start()
        self.patches = ExitStack()
        self.patches.enter_context(fit_loop.around_steps(trainer, self._step))
        self.patches.enter_context(fit_loop.before_configure_model(trainer, self._after_setup_hooks))

    def note(self, names: Iterable[str], when: When) -> None:
        for name in names:
            self.found.setdefault(name, set()).add(when)

    def _take_start(self) -> None:
        """The Trainer may yet cast the module, which is no change."""
        half = _HALF_PRECISIONS.get(str(self.trainer.precision))
        self.given = {name: tensor_digest(tensor, half) for name, tensor in self._all_tensors().items()}

    def _attributes(self) -> dict[str, Tensor]:
        """Return the tensors and arrays in plain attributes, which may become a mean, class weights or centroids."""
        held = {path.removeprefix("module."): value for path, value in attributes_of("module", self.module).items()}
        arrays = {name: each for name, each in held.items() if type(each) is np.ndarray and each.dtype.kind in "biuf"}
        found = {name: each for name, each in held.items() if is_plain(each)}
        return found | {name: torch.from_numpy(some_values(each).astype(np.float32)) for name, each in arrays.items()}

    def _all_tensors(self) -> dict[str, Tensor]:
        module = self.module
        found = self._attributes() | statistics_of(module) | parameters_of(module) | other_buffers(module)
        return {name: tensor for name, tensor in (found | saved_buffers(module)).items() if is_plain(tensor)}

    def _after_setup_hooks(self) -> None:
        self._from_setup = set(self._all_tensors())

    def after_setup(self) -> None:
        """Call this as the fit starts. A checkpoint's values, new layers' weights and a new base are no changes."""
        before, tensors = self.given, self._all_tensors()
        self._take_start()
        if not self.trainer.ckpt_path:
            made = tensors.keys() - self._from_setup if self._from_setup is not None else set()
            new = {name for name in tensors if f"{name.rpartition('.')[0]}." not in self._layers}
            made |= {name for name in new if tensors[name].requires_grad}
            self.given = {name: self.given[name] for name in made} | before

    def look_at_start(self) -> None:
        """Note what has changed before the first step. A blank tensor holds nothing."""
        half = _HALF_PRECISIONS.get(str(self.trainer.precision))
        for name, tensor in self._all_tensors().items():
            if self.given.get(name) != tensor_digest(tensor, half) and not is_blank(tensor):
                self.note([name], When.START)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """What changes in here is no hook's doing: we load a restore point, or Lightning its average."""
        if self._steps:
            self._look(When.AFTER, fully=True)
        else:
            self.look_at_start()
        yield
        if self._steps:
            self._read()
            self.digests |= self._late()
        else:
            self._take_start()

    def _step(self, training_step: Callable[..., object], *args: object) -> object:
        if self._steps:
            if self.is_current:
                self._compare_unwatched(self._attributes() | statistics_of(self.module))
            self._look(When.AFTER, fully=self.is_current)
        else:
            self.look_at_start()
            self._read()
        for times in self.found.values():  # a step follows them after all
            if When.AFTER in times:
                times.remove(When.AFTER)
                times.add(When.BETWEEN)
        if self.averages.is_busy:
            tensors = {name: tensor for name, tensor in self._all_tensors().items() if can_probe(tensor)}
            self.averages.look(tensors, self._held() & tensors.keys())
        output = training_step(*args)
        self._steps += 1
        self._look(When.STEP, fully=self._steps <= _FIRST_STEPS or self.trainer.is_last_batch)
        return output

    def _compare_unwatched(self, tensors: dict[str, Tensor]) -> None:
        """Note those that a hook has changed since the last step. One value, such as a best score, does not count."""
        changed = (name for name, each in tensors.items() if tensor_digest(each) != self._unwatched.get(name))
        self.note([name for name in changed if tensors[name].numel() > 1 and not is_blank(tensors[name])], When.BETWEEN)

    def end_training(self) -> None:
        """Call this in `on_train_end`. What changed between earlier epochs too is the work of an epoch's hook."""
        self.look_at_end()
        for name, times in self.found.items():
            if When.BETWEEN in times and name in self._now:
                times.discard(When.AFTER)
                self.digests[name] = self._now[name]

    def look_at_end(self) -> None:
        """Note what has changed since the last step, and keep the digests from before that."""
        if self._steps:
            digests, was_current = self.digests, self.is_current
            if was_current:
                self._compare_unwatched(self._attributes())
            self._look(When.AFTER, fully=True)
            self._now, self.digests = self.digests, digests if was_current else self.digests | self._late()

    def _late(self) -> dict[str, int]:
        """Return digests that match no tensor, for those that have changed since the last step left them."""
        return {name: 0 for name, times in self.found.items() if When.AFTER in times and name in self.digests}

    def _look(self, when: When, fully: bool) -> None:
        """Note what has changed since the last look, at this time."""
        tensors = {name: slots[key] for name, slots, key in self._probed if can_probe(slots.get(key))}
        for change in self._guard.changes(tensors, inside_step=when is When.STEP, wait=fully) if tensors else ():
            self._note_others(change.names, When.STEP if change.inside_step else When.AFTER)
        if fully:
            before, was_current, held_before = self.digests, self.is_current, self._held_at_read
            self._read()
            known = before | {name: self.digests[name] for name in held_before & self.digests.keys()}
            changed = [name for name, digest in self.digests.items() if digest != known.get(name)]
            if was_current:
                self._note_others(changed, when)
            else:  # at some time in the epoch, and the probed values did not show when
                self._note_others([name for name in changed if name not in self.found], When.BETWEEN)
        self.is_current = fully

    def _note_others(self, names: list[str], when: When) -> None:
        if names:
            others = set(names) - self._held()  # it may have been unfrozen
            self.note(others, when)
            self.averages.follow(others)

    def _held(self) -> set[str]:
        """Return the parameters that an optimiser trains. FSDP swaps its parameters around a step, so all count."""
        if hasattr(self.trainer.strategy, "device_mesh"):
            return set(parameters_of(self.module))
        held = {id(p) for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]}
        return {name for name, p in parameters_of(self.module).items() if id(p) in held and p.requires_grad}

    def _read(self) -> None:
        """Take every value of the tensors that no optimiser holds."""
        held = self._held_at_read = self._held()
        saved, unwatched = saved_buffers(self.module), self._attributes() | statistics_of(self.module)
        self.saved, self._unwatched = set(saved), {name: tensor_digest(each) for name, each in unwatched.items()}
        found = (parameters_of(self.module) | other_buffers(self.module) | saved).items()
        others = {name: tensor for name, tensor in found if name not in held and is_plain(tensor)}
        self.digests, self.is_current = {name: tensor_digest(tensor) for name, tensor in others.items()}, True
        self._probed = [place for place in tensor_places(self.module) if place[0] in others]
        self._guard.remember({name: tensor for name, slots, key in self._probed if can_probe(tensor := slots[key])})
