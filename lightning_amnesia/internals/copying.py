"""Copies of a module or a callback that no longer act on the original."""

import copy
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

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
    """A deep copy whose compiled steps, closures and bound functions use the copy too."""
    memo = {} if memo is None else memo
    parts = list(thing.modules()) if isinstance(thing, nn.Module) else []
    compiled = [vars(thing)[name] for name in (*COMPILED, "_compiler_ctx")] if parts and is_compiled(parts[0]) else []
    memo |= {id(value): value for value in compiled}
    values = [value for part in parts for value in (*own_attributes(part).values(), *hooks_of(part))]
    values = [value for value in _opened(values if parts else vars(thing).values()) if id(value) not in memo]
    memo |= {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    closures = [value for value in values if isinstance(value, FunctionType) and any(map(_is_state, _contents(value)))]
    memo |= {id(function): _with_new_cells(function) for function in closures}
    made = copy.deepcopy(thing, memo)
    for parameter in parts[0].parameters() if parts else ():  # torch copies a parameter without its attributes
        plain = {
            name: value for name, value in vars(parameter).items() if type(value) in (bool, int, float, str, type(None))
        }
        vars(memo.get(id(parameter), parameter)).update(plain)
    for function in closures:
        new = memo[id(function)]
        assert isinstance(new, FunctionType)
        for cell, old in zip(new.__closure__ or (), function.__closure__ or (), strict=True):
            held = old.cell_contents
            cell.cell_contents = copy.deepcopy(held, memo) if _is_state(held) else memo.get(id(held), held)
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
    found = list(values)
    for value in found[:]:
        if isinstance(value, (list, tuple, dict)) and len(value) < 10_000:
            found += value.values() if isinstance(value, dict) else value
    return found


def _contents(function: FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # an empty cell
        return []


def _is_state(value: object) -> bool:
    return any(isinstance(part, (nn.Module, Tensor, Optimizer)) for part in _opened([value]))


def _with_new_cells(function: FunctionType) -> FunctionType:
    cells = tuple(map(CellType, _contents(function)))
    new = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
