"""Running a module without side effects on its logs, callbacks or attributes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.tensors import PLAIN_TYPES, buffer_slots, is_plain, own_attributes


@contextmanager
def muted(module: LightningModule) -> Iterator[None]:
    """Turn `log` and `log_dict` off."""
    with MethodPatch(module, "log", do_nothing), MethodPatch(module, "log_dict", do_nothing):
        yield


@contextmanager
def without_own_callbacks(module: LightningModule) -> Iterator[None]:
    with MethodPatch(module, "configure_callbacks", do_nothing):
        yield


def replace_inference_tensors(module: nn.Module) -> None:
    """`test`, `validate` and `predict` leave tensors that cannot be changed in place or take part in a backward pass.

    Such metric states, caches and buffers become ordinary tensors of the same values.
    """
    for part in module.modules():
        vars(part).update({name: _ordinary(value) for name, value in own_attributes(part).items()})
        _ordinary(buffer_slots(part))


def _ordinary(value: object, depth: int = 2) -> object:
    """The value without inference tensors. A list or a dict is changed in place."""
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
def keeping_values(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.layout == torch.strided]
    try:
        yield
    finally:
        for tensor, values in saved:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


def keep_buffer_slots(module: nn.Module) -> Callable[[], None]:
    """Return a function that puts back any buffer that has been replaced by then."""
    slots = [(buffer_slots(part), dict(buffer_slots(part))) for part in module.modules()]

    def put_back() -> None:
        for buffers, before in slots:
            buffers.update(before)

    return put_back


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Put them back, whether a step changes or replaces them."""
    put_back = keep_buffer_slots(module)
    try:
        with keeping_values(module.buffers()):
            yield
    finally:
        put_back()


@contextmanager
def with_hooks_of(module: nn.Module, owner: object, names: Iterable[str]) -> Iterator[None]:
    """The module answers these hooks with the owner's."""
    with ExitStack() as stack:
        for name in names:
            hook = getattr(owner, name)
            stack.enter_context(MethodPatch(module, name, lambda _, *args, hook=hook: hook(*args)))
        yield


def keep_attributes(module: LightningModule) -> Callable[[], None]:
    """Return a function that puts back what steps keep on the module: a hidden state, outputs, a metric's counts."""
    saved = []
    for part in module.modules():
        if isinstance(part, Metric):
            replace_inference_tensors(part)
        attributes = own_attributes(part)
        kinds = (list, dict, set, *PLAIN_TYPES) if isinstance(part, Metric) else (list, dict, set)
        mutable = [value for value in attributes.values() if type(value) in kinds]
        saved.append((part, attributes, [(v, v.clone() if isinstance(v, Tensor) else v.copy()) for v in mutable]))

    def put_back() -> None:
        for part, attributes, contents in saved:
            for name in own_attributes(part).keys() - attributes.keys():
                del vars(part)[name]
            vars(part).update(attributes)
            for value, content in contents:
                if isinstance(value, Tensor):
                    value.copy_(content)
                elif isinstance(value, list):
                    value[:] = content
                else:
                    value.clear()
                    value.update(content)

    return put_back


@contextmanager
def keeping_attributes(module: LightningModule) -> Iterator[None]:
    put_back = keep_attributes(module)
    try:
        yield
    finally:
        put_back()
