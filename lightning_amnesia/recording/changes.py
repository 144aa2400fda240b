"""Noting when each of the module's tensors changes, by whatever cause, if no optimiser wrote it.

A hook that sets a buffer to the dataset's mean learns from every sample, though no batch held it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import SequenceMatcher

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amnesia.internals import fit_loop
from lightning_amnesia.internals.tensors import is_plain, plain_name, tensor_places
from lightning_amnesia.recording.attributes import attributes_of, is_numeric, some_values
from lightning_amnesia.recording.guard import Guard, Probe, can_probe
from lightning_amnesia.store.fits import When
from lightning_amnesia.weights import (
    is_blank,
    other_buffers,
    parameters_of,
    saved_buffers,
    statistics_of,
    tensor_digest,
    trained_names,
)

_FIRST_STEPS = 2  # around which every value is compared, as it is between epochs
_HALF_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
_PARALLEL = 0.99  # the cosine above which a change points at another parameter, allowing for rounding
_FEWEST_VALUES = 8  # in a matrix, for its direction not to be parallel to another by chance
_SAME_RATE = 0.1  # the relative difference up to which two averages have the same rate, allowing for rounding
_MOST_LOOKS = 100  # steps for which a tensor is tested for being a moving average


class ChangeWatch:
    """Finds out when the tensors that no optimiser trains are changed. Make it in a callback's `setup`.

    Around each `training_step` it compares some values of each such tensor, apart from integer counters. A
    normalisation's statistics, and tensors in plain attributes, are compared only around the first steps and between
    epochs. `EditTracker` reports edits of the trained parameters to it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self.found: dict[str, set[When]] = {}  # by tensor, when it changed
        self.averages = AverageFinder()
        self.start_digests = self._digests_after_cast()  # of all tensors, as the fit was given them
        self.digests: dict[str, int] = {}  # of the tensors that no optimiser trains, as the last step left them
        self.is_current = False  # whether no step has run since `digests` were taken
        self.persistent: set[str] = set()  # the `saved_buffers` at that time
        self._trained_at_read: set[str] = set()  # the trained parameters at that time
        self._unprobed_digests: dict[str, int] = {}  # of statistics and attributes, at that time
        self._end_digests: dict[str, int] = {}  # at the last `look_at_end`
        self._after_setup_hooks: set[str] | None = None  # the tensors that were there before `configure_model`
        self._first_layers = {plain_name(f"{path}.") for path, _ in self._module.named_modules()}
        self._guard = Guard()
        self._probed: list[tuple[str, dict, str]] = []  # each tensor's name, and the dict and key that hold it
        self._steps = 0
        self._patches = ExitStack()
        self._patches.enter_context(fit_loop.around_steps(trainer, self._step))
        self._patches.enter_context(fit_loop.before_configure_model(trainer, self._before_configure_model))

    def close(self) -> None:
        self._patches.close()

    def note(self, names: Iterable[str], when: When) -> None:
        for name in names:
            self.found.setdefault(name, set()).add(when)

    def _digests_after_cast(self) -> dict[str, int]:
        """Return the digests of all tensors in the Trainer's precision, so that its cast does not count as a change."""
        half = _HALF_PRECISIONS.get(str(self._trainer.precision))
        return {name: tensor_digest(tensor, half) for name, tensor in self._all_tensors().items()}

    def _attribute_tensors(self) -> dict[str, Tensor]:
        """Return the tensors and arrays in plain attributes, which may become a mean, class weights or centroids."""
        found = {}
        for path, value in attributes_of("module", self._module).items():
            if is_plain(value):
                found[path.removeprefix("module.")] = value
            elif type(value) is np.ndarray and is_numeric(value):
                found[path.removeprefix("module.")] = torch.from_numpy(some_values(value).astype(np.float32))
        return found

    def _unprobed_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that are not compared around every step."""
        return self._attribute_tensors() | statistics_of(self._module)

    def _all_tensors(self) -> dict[str, Tensor]:
        module = self._module
        found = self._unprobed_tensors() | parameters_of(module) | other_buffers(module) | saved_buffers(module)
        return {name: tensor for name, tensor in found.items() if is_plain(tensor)}

    def _before_configure_model(self) -> None:
        self._after_setup_hooks = set(self._all_tensors())

    def after_setup(self) -> None:
        """Accept a checkpoint's values, new layers' weights and what `configure_model` made as part of the start.

        Call this in `on_fit_start`.
        """
        now = self._digests_after_cast()
        if self._trainer.ckpt_path:
            self.start_digests = now
            return
        for name, tensor in self._all_tensors().items():
            is_configured = self._after_setup_hooks is not None and name not in self._after_setup_hooks
            is_in_new_layer = f"{name.rpartition('.')[0]}." not in self._first_layers
            if is_configured or (is_in_new_layer and tensor.requires_grad):
                self.start_digests.setdefault(name, now[name])

    def _look_at_start(self) -> None:
        """Note the tensors that have changed before the first step, unless they are blank."""
        half = _HALF_PRECISIONS.get(str(self._trainer.precision))
        for name, tensor in self._all_tensors().items():
            if self.start_digests.get(name) != tensor_digest(tensor, half) and not is_blank(tensor):
                self.note([name], When.START)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Ignore the changes made in this context, where we load a restore point or Lightning its average."""
        if self._steps:
            self._look(When.AFTER, fully=True)
        else:
            self._look_at_start()
        yield
        if self._steps:
            self._read()
            self.digests |= self._void_digests()
        else:
            self.start_digests = self._digests_after_cast()

    def _step(self, training_step: Callable[..., object], *args: object) -> object:
        """Run `training_step`, and look for changes before and after it."""
        if self._steps:
            if self.is_current:
                self._compare_unprobed(self._unprobed_tensors())
            self._look(When.AFTER, fully=self.is_current)
        else:
            self._look_at_start()
            self._read()
        for times in self.found.values():  # what seemed to be after the last step is followed by this one
            if When.AFTER in times:
                times.remove(When.AFTER)
                times.add(When.BETWEEN)
        if self.averages.is_busy:
            tensors = {name: tensor for name, tensor in self._all_tensors().items() if can_probe(tensor)}
            self.averages.look(tensors, self._trained() & tensors.keys())
        output = training_step(*args)
        self._steps += 1
        self._look(When.STEP, fully=self._steps <= _FIRST_STEPS or self._trainer.is_last_batch)
        return output

    def _compare_unprobed(self, tensors: dict[str, Tensor]) -> None:
        """Note the tensors that a hook has changed since the last step. A scalar, such as a best score, is ignored."""
        for name, tensor in tensors.items():
            has_changed = tensor_digest(tensor) != self._unprobed_digests.get(name)
            if has_changed and tensor.numel() > 1 and not is_blank(tensor):
                self.note([name], When.BETWEEN)

    def end_training(self) -> None:
        """Look for changes in `on_train_end`.

        A tensor that also changed between earlier steps is taken to be the work of an epoch's hook, not an end hook's.
        """
        self.look_at_end()
        for name, times in self.found.items():
            if When.BETWEEN in times and name in self._end_digests:
                times.discard(When.AFTER)
                self.digests[name] = self._end_digests[name]

    def look_at_end(self) -> None:
        """Note what has changed since the last step. `digests` still describes the tensors as that step left them."""
        if not self._steps:
            return
        after_last_step = self.digests if self.is_current else None
        if self.is_current:
            self._compare_unprobed(self._attribute_tensors())
        self._look(When.AFTER, fully=True)
        self._end_digests = self.digests
        self.digests = self.digests | self._void_digests() if after_last_step is None else after_last_step

    def _void_digests(self) -> dict[str, int]:
        """Return a digest that matches nothing for each tensor that has changed since the last step."""
        return {name: 0 for name, times in self.found.items() if When.AFTER in times and name in self.digests}

    def _look(self, when: When, fully: bool) -> None:
        """Note what has changed since the last look as having changed `when`. Only `fully` compares every value."""
        tensors = {name: slots[key] for name, slots, key in self._probed if can_probe(slots.get(key))}
        if tensors:
            for change in self._guard.changes(tensors, inside_step=when is When.STEP, wait=fully):
                self._note_untrained(change.names, When.STEP if change.inside_step else When.AFTER)
        if fully:
            before = self.digests
            was_current = self.is_current
            were_trained = self._trained_at_read
            self._read()
            differing = (name for name, digest in self.digests.items() if digest != before.get(name))
            changed = [name for name in differing if name not in were_trained]
            if was_current:
                self._note_untrained(changed, when)
            else:  # at some time in the epoch, and the probed values did not show when
                self._note_untrained([name for name in changed if name not in self.found], When.BETWEEN)
        self.is_current = fully

    def _note_untrained(self, names: list[str], when: When) -> None:
        if names:
            untrained = set(names) - self._trained()  # a parameter may have been unfrozen since the last read
            self.note(untrained, when)
            self.averages.follow(untrained)

    def _trained(self) -> set[str]:
        """Return the parameters that an optimiser trains. FSDP swaps its parameters around a step, so all count."""
        parameters = parameters_of(self._module)
        if hasattr(self._trainer.strategy, "device_mesh"):
            return set(parameters)
        return trained_names(parameters, self._trainer.optimizers)

    def _read(self) -> None:
        """Take new digests of the tensors that no optimiser trains, and choose anew which ones to probe."""
        trained = self._trained_at_read = self._trained()
        saved = saved_buffers(self._module)
        tensors = parameters_of(self._module) | other_buffers(self._module) | saved
        untrained = {name: tensor for name, tensor in tensors.items() if name not in trained and is_plain(tensor)}
        self.persistent = set(saved)
        self.digests = {name: tensor_digest(tensor) for name, tensor in untrained.items()}
        self._unprobed_digests = {name: tensor_digest(tensor) for name, tensor in self._unprobed_tensors().items()}
        self.is_current = True
        self._probed = [(name, slots, key) for name, slots, key in tensor_places(self._module) if name in untrained]
        self._guard.remember({name: slots[key] for name, slots, key in self._probed if can_probe(slots[key])})


class AverageFinder:
    """Finds the tensors that a module keeps as moving averages of its trained parameters, as a teacher's are.

    It follows each tensor that it is given for some steps, to see whether that moves towards a trained parameter.
    A scalar or a vector often does so by chance, as a falling temperature moves towards a bias. So those count only if
    they move at the same rate as a matrix that is an average.
    """

    def __init__(self) -> None:
        self.leaders: dict[str, str] = {}  # by average, the parameter that it follows
        self._looks_left: dict[str, int] = {}
        self._probe = Probe()
        self._last: dict[str, Tensor] = {}  # the probed values at the last look

    @property
    def is_busy(self) -> bool:
        return any(self._looks_left.values())

    def follow(self, names: Iterable[str]) -> None:
        for name in names:
            self._looks_left.setdefault(name, _MOST_LOOKS)

    def look(self, tensors: Mapping[str, Tensor], trained: Collection[str]) -> None:
        """Compare how the followed tensors have moved with the `trained` ones. Call this once a step."""
        values = self._probe(tensors)
        assert values is not None
        now = self._probe.split(values.cpu())
        followed = [name for name, left in self._looks_left.items() if left]
        matrices = {name for name, tensor in tensors.items() if tensor.ndim > 1 and tensor.numel() >= _FEWEST_VALUES}
        for name in sorted(followed, key=lambda name: name not in matrices):
            alike = [other for other in trained if name in tensors and tensors[other].shape == tensors[name].shape]
            leaders = [other for other in alike if self._rates(name, other, now)]
            if leaders and name not in matrices:
                known = self._known_rates(matrices, now)
                leaders = [other for other in leaders if _share_a_rate(self._rates(name, other, now), known)]
            is_settled = leaders or not alike
            self._looks_left[name] = 0 if is_settled else self._looks_left[name] - 1
            if leaders:  # tensors of one value are all parallel, so the name decides: "teacher.bias" follows "net.bias"
                self.leaders[name] = max(leaders, key=lambda other: SequenceMatcher(None, other, name).ratio())
        self._last = now

    def _known_rates(self, matrices: Collection[str], now: Mapping[str, Tensor]) -> list[float]:
        """Return the rates at which the first matrix that is an average, and has moved, did so."""
        rates = (self._rates(name, leader, now) for name, leader in self.leaders.items() if name in matrices)
        return next(filter(None, rates), [])

    def _rates(self, name: str, leader: str, now: Mapping[str, Tensor]) -> list[float]:
        """Return the share of the way that a tensor has moved straight towards `leader`, or [] if it has not.

        An average is updated before the optimiser's step or after it, so there may be two shares.
        """
        if any(each not in self._last or each not in now for each in (name, leader)):
            return []
        if self._last[name].shape != now[leader].shape:
            return []
        move = now[name] - self._last[name]
        rates = []
        for target in (self._last[leader], now[leader]):
            gap = target - self._last[name]
            if move @ gap > _PARALLEL * move.norm() * gap.norm() > 0 and move.norm() <= gap.norm() / _PARALLEL:
                rates.append(float(move.norm() / gap.norm()))
        return rates


def _share_a_rate(rates: list[float], others: list[float]) -> bool:
    return any(math.isclose(rate, other, rel_tol=_SAME_RATE) for rate in rates for other in others)
