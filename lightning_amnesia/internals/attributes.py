"""Running a module without side effects on its logs, callbacks or attributes."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_amnesia.internals.patch import MethodPatch, do_nothing
from lightning_amnesia.internals.tensors import own_attributes


@contextmanager
def muted(module: LightningModule) -> Iterator[None]:
    """Turn `log` and `log_dict` off."""
    with MethodPatch(module, "log", do_nothing), MethodPatch(module, "log_dict", do_nothing):
        yield


@contextmanager
def without_own_callbacks(module: LightningModule) -> Iterator[None]:
    with MethodPatch(module, "configure_callbacks", do_nothing):
        yield


@contextmanager
def keeping_attributes(module: LightningModule) -> Iterator[None]:
    """Put back what a step keeps on the module: a carried hidden state, a list of outputs, a metric's counts."""
    saved = []
    for part in module.modules():
        attributes = own_attributes(part)
        kinds = (list, dict, set, Tensor) if isinstance(part, Metric) else (list, dict, set)
        mutable = [value for value in attributes.values() if type(value) in kinds]
        saved.append((part, attributes, [(v, v.clone() if isinstance(v, Tensor) else v.copy()) for v in mutable]))
    try:
        yield
    finally:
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
