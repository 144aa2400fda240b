"""Noting when each of the module's tensors changes, by whatever cause, if no optimiser wrote it.

A hook that sets a buffer to the dataset's mean learns from every sample, though no batch held it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals import fit_loop
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.internals.tensors import is_plain, tensor_places
from lightning_amnesia.recording.attributes import attributes_of
from lightning_amnesia.recording.averages import AverageFinder
from lightning_amnesia.recording.guard import Guard, can_probe
from lightning_amnesia.store.fits import When
from lightning_amnesia.weights import other_buffers, parameters_of, tensor_digest

_FIRST_STEPS = 2  # around which every value is compared, as it is between epochs
_HALF_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


class ChangeWatch:
    """Make it in a callback's `setup`. Around each `training_step` it compares some values of each tensor.

    It passes over a normalisation's statistics and integer counters. The recorder tells it of trained parameters.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.found: dict[str, set[When]] = {}
        self.digests: dict[str, int] = {}  # of the tensors that no optimiser holds, as the last step left them
        self.given: dict[str, int] = {}  # and of all, as the fit was given them
        self.averages = AverageFinder()
        self._guard, self._steps = Guard(), 0
        self._probed: list[tuple[str, dict, str]] = []  # each one's name, and the dict and key that hold it
        self._now: dict[str, int] = {}  # the digests at the last `look_at_end`
        self._held_at_read: set[str] = set()
        self.is_current = False  # no step has run since `digests` were taken
        self._take_start()
        self.patch = fit_loop.around_steps(trainer, self._step)

    def note(self, names: Iterable[str], when: When) -> None:
        for name in names:
            self.found.setdefault(name, set()).add(when)

    def _take_start(self) -> None:
        """The Trainer may yet cast the module, which is no change."""
        half = _HALF_PRECISIONS.get(str(self.trainer.precision))
        self.given = {name: tensor_digest(tensor, half) for name, tensor in self._all_tensors().items()}

    def _all_tensors(self) -> dict[str, Tensor]:
        """Those in plain attributes count before the first step, where they may become a mean or class weights."""
        held = {path.removeprefix("module."): value for path, value in attributes_of("module", self.module).items()}
        arrays = {name: each for name, each in held.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"}
        found = {name: each for name, each in held.items() if is_plain(each) and each.is_floating_point()}
        found |= {name: torch.tensor(array.copy()) for name, array in arrays.items()}
        found |= parameters_of(self.module) | other_buffers(self.module)
        return {name: tensor for name, tensor in found.items() if is_plain(tensor)}

    def after_setup(self) -> None:
        """Call this as the fit starts: layers that `configure_model` made, and a checkpoint's values, are its start."""
        before, tensors = self.given, self._all_tensors()
        self._take_start()
        if not self.trainer.ckpt_path:
            made = overrides(self.module, "configure_model")
            trainable = {name for name, tensor in tensors.items() if tensor.requires_grad}
            self.given = {name: self.given[name] for name in tensors if made or name in trainable} | before

    def look_at_start(self) -> None:
        """Note what has changed before the first step. A new tensor of zeros or ones holds nothing."""
        half = _HALF_PRECISIONS.get(str(self.trainer.precision))
        for name, tensor in self._all_tensors().items():
            if self.given.get(name) != tensor_digest(tensor, half) and not _is_blank(tensor):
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
        found = (parameters_of(self.module) | other_buffers(self.module)).items()
        others = {name: tensor for name, tensor in found if name not in held and is_plain(tensor)}
        self.digests, self.is_current = {name: tensor_digest(tensor) for name, tensor in others.items()}, True
        self._probed = [place for place in tensor_places(self.module) if place[0] in others]
        self._guard.remember({name: tensor for name, slots, key in self._probed if can_probe(tensor := slots[key])})


def _is_blank(tensor: Tensor) -> bool:
    values = tensor.detach().float()
    return bool(((values == 0) | (values == 1) | values.isinf()).all())
