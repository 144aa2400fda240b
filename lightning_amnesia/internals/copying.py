"""Copies of a module or a callback that no longer act on the original."""

import copy
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.tensors import own_attributes

T = TypeVar("T")
Memo = dict[int, object]  # as `copy.deepcopy` keeps it: the copy of each object, by the object's id
COMPILED = "forward", "training_step", "validation_step", "test_step", "predict_step"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_compiled(module: nn.Module) -> bool:
    """Whether a Trainer has been given it through `torch.compile`."""
    return bool(getattr(module, "_compiler_ctx", None))


def compile_like(module: nn.Module, model: nn.Module) -> None:
    """Compile the module's own steps as those of `model` are. In a deep copy they would still run the original."""
    context = getattr(model, "_compiler_ctx", None)
    if context:
        own = {f"original_{name}": MethodType(getattr(type(module), name), module) for name in COMPILED}
        vars(module).update({name: context["dynamo_ctx"](own[f"original_{name}"]) for name in COMPILED})
        vars(module)["_compiler_ctx"] = context | own


def hooks_of(module: nn.Module) -> list[object]:
    """What torch calls around its forward and backward passes."""
    compiled = getattr(module, "_compiled_call_impl", None)
    return [hook for name in _HOOKS for hook in getattr(module, name).values()] + [compiled] * bool(compiled)


def copy_of(thing: T, memo: Memo | None = None) -> T:
    """Return a deep copy whose compiled steps run the copy. Raises if a closure would still run the original."""
    memo = {} if memo is None else memo
    parts = list(thing.modules()) if isinstance(thing, nn.Module) else []
    compiled = [vars(thing)[name] for name in (*COMPILED, "_compiler_ctx")] if parts and is_compiled(parts[0]) else []
    memo |= {id(value): value for value in compiled}
    values = [value for part in parts for value in (*own_attributes(part).values(), *hooks_of(part))]
    values = [value for value in _opened(values if parts else vars(thing).values()) if id(value) not in memo]
    memo |= {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    own = {id(each) for part in parts for each in (part, *part.parameters(recurse=False))}
    for function in (value for value in values if isinstance(value, FunctionType)):
        if own & set(map(id, _contents(function))) and not function.__code__.co_filename.startswith(torch.__path__[0]):
            raise RequestError(
                f"The model cannot be copied, since its {function.__qualname__} is a closure over the model itself. "
                "Make that a method, or for an exact method pass `model_factory`."
            )
    try:
        made = copy.deepcopy(thing, memo)
    except (TypeError, RuntimeError) as error:
        raise RequestError(f"Could not copy the model: {error}. An exact method can take `model_factory`.") from error
    for parameter in parts[0].parameters() if parts else ():  # torch copies a parameter without its attributes
        plain = {
            name: value for name, value in vars(parameter).items() if type(value) in (bool, int, float, str, type(None))
        }
        vars(memo.get(id(parameter), parameter)).update(plain)
    for name, value in vars(made).items():  # LightningCLI binds a partial that holds its optimiser
        if isinstance(value, MethodType) and isinstance(value.__func__, partial):
            vars(made)[name] = MethodType(copy.deepcopy(value.__func__, memo), value.__self__)
    if isinstance(made, nn.Module):
        compile_like(made, parts[0])
        for new_part, part in zip(made.modules(), parts, strict=True):
            if call := getattr(part, "_compiled_call_impl", None):
                vars(new_part)["_compiled_call_impl"] = _recompiled(call, new_part)
    return made


def _recompiled(call: FunctionType, module: nn.Module) -> object:
    """For `module.compile()`, whose result torch leaves out of a copy."""
    contexts = (value for value in _contents(call) if type(value).__name__ == "OptimizeContext")
    context = next(contexts, None)
    return context(module._call_impl) if callable(context) else None


def _opened(values: Iterable[object]) -> list[object]:
    """Return the values, and all that their lists, tuples and dicts hold."""
    found, seen = list(values), set[int]()
    for value in found:  # which grows meanwhile
        if isinstance(value, (list, tuple, dict)) and len(value) < 10_000 and id(value) not in seen:
            seen.add(id(value))
            found += value.values() if isinstance(value, dict) else value
    return found


def _contents(function: FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # an empty cell
        return []
