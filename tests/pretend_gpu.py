"""An imitation of a CUDA device, so that the GPU path runs on a CPU.

Its tensors report a CUDA device, and keep real values in a hidden CPU tensor. They follow CUDA's rules: they do not mix
with CPU tensors, have no numpy(), draw from a generator of their own, and a non-blocking copy to the host holds rubbish
until something waits for it. Waits, launches, bytes sent to the host and the memory in use are counted.
"""

import sys
import threading
import weakref
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from lightning_amnesia.internals.tensors import PLAIN_TYPES

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
WAITING = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.masked_select.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class Device:
    current = None

    def __init__(self, float64):
        self.float64, self.started, self.generator = float64, False, torch.Generator()
        self.generator.seed()
        self.devices = 1
        self.counts = Counter()  # of what the package itself causes
        self.memory, self.peak, self._users = 0, 0, Counter()
        self._copies, self._issued, self._lock = deque(), 0, threading.RLock()

    def hold(self, tensor):
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        self._use(key, 1)
        weakref.finalize(tensor, self._use, key, -1)

    def _use(self, key, change):
        with self._lock:
            before, self._users[key] = self._users[key], self._users[key] + change
            self.memory += key[1] * (bool(self._users[key]) - bool(before))
            self.peak = max(self.peak, self.memory)

    def count(self, what, amount=1):
        frame = sys._getframe(1)
        while frame and frame.f_globals["__name__"].partition(".")[0] not in ("lightning_amnesia", "lightning"):
            frame = frame.f_back
        if frame and frame.f_globals["__name__"].startswith("lightning_amnesia"):
            self.counts[what] += amount * (threading.current_thread() is threading.main_thread())

    def wait(self, upto=None):
        self.count("waits")
        with self._lock, _disable_current_modes():
            while self._copies and (upto is None or self._copies[0][0] <= upto):
                _, target, values = self._copies.popleft()
                target.data.copy_(values)

    def record_event(self):
        return SimpleNamespace(synchronize=lambda upto=self._issued: self.wait(upto))

    def send(self, target, values, blocking):
        self.count("bytes", values.nbytes)
        if blocking:
            self.wait()
            return target.copy_(values)
        with self._lock:
            self._issued += 1
            self._copies.append((self._issued, target, values.clone()))
            return target.fill_(1 if target.dtype == torch.bool else 77)


class Gpu(torch.Tensor):
    """C++ sees the meta device, so that autograd never asks CUDA's driver."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = CUDA, True, False

    @staticmethod
    def __new__(cls, inner):
        if inner.dtype == torch.float64 and not Device.current.float64:
            raise TypeError("This device has no float64, as Apple's MPS has none.")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="meta", **layout)
        tensor.inner = inner
        Device.current.hold(inner)
        return tensor

    def to(self, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        options = {"non_blocking": non_blocking, "copy": copy, "memory_format": memory_format or torch.preserve_format}
        return super().to(device=device if device and device.type == "cpu" else None, dtype=dtype, **options)

    def __repr__(self):
        return f"Gpu({self.inner!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A CUDA tensor has no numpy(). Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        if id(self) not in memo:
            memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
            memo[id(self)]._is_param = getattr(self, "_is_param", False)
        return memo[id(self)]

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Everything(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def refuse_mixing(func, args, kwargs, tensors):
    on_host = [t for t in ([args[0], *args[2:3]] if func in INDEXING else tensors) if type(t) is not Gpu]
    written = [value for value, formal in zip(args, func._schema.arguments, strict=False) if formal.is_write]
    written = [t for t in (*written, kwargs.get("out")) if isinstance(t, torch.Tensor) and type(t) is not Gpu]
    if any(type(t) is Gpu for t in tensors) and (written or any(getattr(t, "ndim", 0) for t in on_host)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {func}.")


def dispatch(func, args, kwargs):
    device, asked = Device.current, kwargs.get("device")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    kwargs = kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {})
    to_host = asked is not None and asked.type == "cpu"
    if not any(type(t) is Gpu for t in tensors) and (asked is None or to_host):
        return func(*args, **kwargs)
    if func is aten.copy_.default and type(args[0]) is not Gpu:
        return device.send(args[0], args[1].inner, blocking=not any(args[2:]))
    if func is aten._to_copy.default and to_host:
        values = args[0].inner.to(kwargs.get("dtype") or args[0].dtype)
        return device.send(torch.empty_like(values), values, blocking=not kwargs.get("non_blocking"))
    if func not in (aten.copy_.default, aten._to_copy.default):
        refuse_mixing(func, args, kwargs, tensors)
    if func in WAITING:
        device.wait()
    elif not func.is_view:
        device.count("launches")
    originals = {id(getattr(t, "inner", t)): t for t in tensors}
    args, kwargs = tree_map(lambda t: t.inner if type(t) is Gpu else t, (args, kwargs))
    kwargs |= {"device": torch.device("cpu")} if asked else {}
    host = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
    if host is not None:
        torch.set_rng_state(device.generator.get_state())
    result = func(*args, **kwargs)
    if host is not None:
        device.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)

    def wrap(t):
        if not isinstance(t, torch.Tensor) or to_host:
            return t
        return originals[id(t)] if func._schema.is_mutable and id(t) in originals else Gpu(t)

    return tree_map(wrap, result)


def apply_in_place(module, convert, recurse=True):
    """Module._apply that keeps each parameter's identity, as a move to a real device does."""
    for child in module.children() if recurse else ():
        child._apply(convert)
    for parameter in filter(lambda p: p is not None, module._parameters.values()):
        with torch.no_grad():
            new, gradient = convert(parameter), None if parameter.grad is None else convert(parameter.grad)
        if new is not parameter:
            new, parameter.grad = torch.nn.Parameter(new, parameter.requires_grad), None
            parameter.__class__, new.__class__ = new.__class__, parameter.__class__
            parameter.__dict__, new.__dict__ = new.__dict__, parameter.__dict__
            torch._C._swap_tensor_impl(parameter, new)
            parameter.grad = gradient
    module._buffers.update({name: convert(each) for name, each in module._buffers.items() if each is not None})
    return module


@contextmanager
def _counted_as_plain():
    """A real CUDA tensor is of the plain type, so the package must not pass ours over."""
    PLAIN_TYPES.append(Gpu)
    try:
        yield
    finally:
        PLAIN_TYPES.remove(Gpu)


@contextmanager
def pretend_gpu(float64=True):
    device = Device.current = Device(float64)
    generator, make = device.generator, torch.tensor

    def tensor(data, *, device=None, requires_grad=False, **options):
        return make(data, **options).to(device or "cpu").requires_grad_(requires_grad)

    def nothing(*_, **__):
        return None

    cuda = dict.fromkeys(("_lazy_init", "empty_cache", "is_current_stream_capturing"), nothing) | {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_initialized": lambda: device.started,
        "set_device": lambda _: setattr(device, "started", True),
        "device_count": lambda: device.devices,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (7, 0),
        "current_stream": lambda *_: device,
        "synchronize": lambda *_: device.wait(),
        "default_generators": [generator],
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
        "manual_seed_all": generator.manual_seed,
    }
    accelerator = {"current_accelerator": lambda *_, **__: torch.device("cuda"), "is_available": lambda: True}
    patches = [
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, set_device_index=nothing, **accelerator),
        mock.patch.object(torch, "tensor", tensor),
        _counted_as_plain(),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", nothing, create=True),
        mock.patch.object(torch.nn.Module, "_apply", apply_in_place),
        mock.patch.object(torch.Tensor, "pin_memory", lambda self, *_, **__: self.clone()),
        mock.patch.object(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", nothing, create=True),
        *(
            mock.patch.object(module, "_foreach_supported_types", [*module._foreach_supported_types, Gpu])
            for module in (optimizer, _foreach_utils)
        ),
    ]
    with ExitStack() as stack:
        for patch in (*patches, torch.autograd.set_multithreading_enabled(False), Everything()):
            stack.enter_context(patch)
        yield device
