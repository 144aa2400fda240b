"""Running a module without side effects on its logs, callbacks or attributes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_amnesia.internals.generators import SavedGenerator, is_generator
from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.tensors import PLAIN_TYPES, TORCHS_OWN, buffer_slots, is_plain, own_attributes


@contextmanager
def muted(module: LightningModule) -> Iterator[None]:
    """Turn `log` and `log_dict` off."""
    with MethodPatch(module, "log", do_nothing), MethodPatch(module, "log_dict", do_nothing):
        yield


@contextmanager
def without_own_callbacks(module: LightningModule) -> Iterator[None]:
    """Turn `configure_callbacks` off."""
    with MethodPatch(module, "configure_callbacks", do_nothing):
        yield


def replace_inference_tensors(module: nn.Module) -> None:
    """Replace the inference tensors among the module's metric states, caches and buffers with ordinary copies.

    `test`, `validate` and `predict` leave such tensors. They can neither change in place nor enter a backward pass.
    """
    for part in module.modules():
        vars(part).update({name: _ordinary(value) for name, value in own_attributes(part).items()})
        _ordinary(buffer_slots(part))


def _ordinary(value: object, depth: int = 2) -> object:
    """Return the value without inference tensors. A list or a dict is changed in place."""
    if is_plain(value) and not isinstance(value, nn.Parameter) and value.is_inference():
        with torch.inference_mode(False):
            return value.clone()
    if depth and isinstance(value, dict):
        for key, item in list(value.items()):
            if (new := _ordinary(item, depth - 1)) is not item:
                value[key] = new
    elif depth and type(value) is list:
        value[:] = [_ordinary(item, depth - 1) for item in value]
    elif depth and type(value) is tuple:
        return tuple(_ordinary(item, depth - 1) for item in value)
    return value


@contextmanager
def with_hooks_of(module: nn.Module, owner: object, names: Iterable[str]) -> Iterator[None]:
    """Make the module's hooks of these names call those of `owner`."""
    with ExitStack() as stack:
        for name in names:
            hook = getattr(owner, name)
            stack.enter_context(MethodPatch(module, name, lambda _, *args, hook=hook: hook(*args)))
        yield


@contextmanager
def keeping_values(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards, undo any in-place change of these tensors."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]
    try:
        yield
    finally:
        for tensor, values in saved:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Afterwards, restore the module's buffers, whether they were changed in place or replaced."""
    saved = [(slots, dict(slots)) for slots in map(buffer_slots, module.modules())]
    try:
        with keeping_values(module.buffers()):
            yield
    finally:
        for slots, before in saved:
            slots.update(before)


class SavedAttributes:
    """An object's attributes at the time when this object was made, without those named in `skipped`.

    The values are not copied. Only where `is_mutable` picks a value (a list, dict, set, tensor or generator) is its
    content saved as well, so that a change in place can be undone.
    """

    def __init__(self, owner: object, is_mutable: Callable[[object], bool], skipped: Set[str] = frozenset()) -> None:
        self.owner = owner
        self.values = {name: value for name, value in vars(owner).items() if name not in skipped}
        self._skipped = skipped
        self._restorers = [_save_content(value) for value in self.values.values() if is_mutable(value)]

    def restore(self) -> None:
        attributes = vars(self.owner)
        for added in attributes.keys() - self.values.keys() - self._skipped:
            del attributes[added]
        attributes.update(self.values)
        for restore_content in self._restorers:
            restore_content()


def _save_content(value: object) -> Callable[[], object]:
    """Return a function that gives a list, dict, set, tensor or generator the content that it has now."""
    if isinstance(value, list):
        return partial(value.__setitem__, slice(None), value.copy())
    if isinstance(value, (dict, set)):
        return partial(_refill, value, value.copy())
    if isinstance(value, Tensor):
        return partial(value.copy_, value.clone())
    assert is_generator(value)
    return SavedGenerator(value).restore


def _refill(container: dict | set, content: dict | set) -> None:
    """Give a container its earlier content. An unchanged one is not touched, since another thread may be reading it."""
    is_same = len(container) == len(content) and all(map(operator.is_, container, content))
    if is_same and isinstance(container, dict) and isinstance(content, dict):
        is_same = all(map(operator.is_, container.values(), content.values()))
    if not is_same:
        container.clear()
        container.update(content)


def _is_container(value: object) -> bool:
    return type(value) in (list, dict, set)


def _is_metric_state(value: object) -> bool:
    return _is_container(value) or type(value) in PLAIN_TYPES


def keep_attributes(module: LightningModule) -> Callable[[], None]:
    """Return a function that restores the Python attributes of the module and its layers.

    Steps change these when they keep a hidden state, a list of outputs or a metric's counts.
    """
    saved = []
    for part in module.modules():
        if isinstance(part, Metric):
            replace_inference_tensors(part)
            saved.append(SavedAttributes(part, _is_metric_state, TORCHS_OWN))
        else:
            saved.append(SavedAttributes(part, _is_container, TORCHS_OWN))

    def restore() -> None:
        for attributes in saved:
            attributes.restore()

    return restore


@contextmanager
def keeping_attributes(module: LightningModule) -> Iterator[None]:
    """Afterwards, restore the Python attributes of the module and its layers."""
    restore = keep_attributes(module)
    try:
        yield
    finally:
        restore()
