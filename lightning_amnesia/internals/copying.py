"""Copies of a module or a callback that no longer act on the original."""

import copy
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import TypeVar

import torch
from torch import Tensor, nn

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.patch import private
from lightning_amnesia.internals.tensors import own_attributes

T = TypeVar("T")
Memo = dict[int, object]  # as `copy.deepcopy` keeps it: the copy of each object, by the object's id
COMPILED = "forward", "training_step", "validation_step", "test_step", "predict_step"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SCALARS = bool, int, float, str, type(None)


def is_compiled(module: nn.Module) -> bool:
    """Return whether a Trainer has compiled the module's steps, as it does when given `torch.compile(module)`."""
    return bool(getattr(module, "_compiler_ctx", None))


def compile_like(module: nn.Module, model: nn.Module) -> None:
    """Compile the steps of `module` as those of `model` are. A deep copy's compiled steps would run the original."""
    context = getattr(model, "_compiler_ctx", None)
    if context:
        own = {f"original_{name}": MethodType(getattr(type(module), name), module) for name in COMPILED}
        vars(module).update({name: context["dynamo_ctx"](own[f"original_{name}"]) for name in COMPILED})
        vars(module)["_compiler_ctx"] = context | own


def hooks_of(module: nn.Module) -> list[object]:
    """Return the module's forward and backward hooks, and the function that `module.compile()` made, if any."""
    hooks = [hook for name in _HOOKS for hook in private(module, name).values()]
    if compiled := getattr(module, "_compiled_call_impl", None):
        hooks.append(compiled)
    return hooks


def copy_of(thing: T, memo: Memo | None = None) -> T:
    """Return a deep copy of a module or callback. Raise if a closure in it would still run the original."""
    memo = {} if memo is None else memo
    if isinstance(thing, nn.Module):
        if is_compiled(thing):  # the compiled steps cannot be copied, and are made anew below
            memo |= {id(vars(thing)[name]): vars(thing)[name] for name in (*COMPILED, "_compiler_ctx")}
        held = [value for part in thing.modules() for value in (*own_attributes(part).values(), *hooks_of(part))]
    else:
        held = list(vars(thing).values())
    held = [value for value in _with_contents(held) if id(value) not in memo]
    # torch refuses to copy a tensor that is part of a graph
    memo |= {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    if isinstance(thing, nn.Module):
        _refuse_closures(thing, held)
    try:
        made = copy.deepcopy(thing, memo)
    except (TypeError, RuntimeError) as error:
        raise RequestError(f"Could not copy the model: {error}. An exact method can take `model_factory`.") from error
    for name, value in vars(made).items():  # LightningCLI binds a partial that holds its optimiser
        if isinstance(value, MethodType) and isinstance(value.__func__, partial):
            vars(made)[name] = MethodType(copy.deepcopy(value.__func__, memo), value.__self__)
    if isinstance(thing, nn.Module) and isinstance(made, nn.Module):
        _complete_copy(made, thing, memo)
    return made


def _refuse_closures(module: nn.Module, held: Iterable[object]) -> None:
    """Raise if one of the values that a module holds is a closure over its layers or parameters."""
    own = set(map(id, (*module.modules(), *module.parameters())))
    for function in held:
        if not isinstance(function, FunctionType) or function.__code__.co_filename.startswith(torch.__path__[0]):
            continue
        if not own.isdisjoint(map(id, _closure_values(function))):
            raise RequestError(
                f"The model cannot be copied, since its {function.__qualname__} is a closure over the model itself. "
                "Make that a method, or for an exact method pass `model_factory`."
            )


def _complete_copy(made: nn.Module, original: nn.Module, memo: Memo) -> None:
    """Add what torch leaves out of a deep copy: the parameters' attributes, and compilation."""
    for parameter in original.parameters():
        plain = {name: value for name, value in vars(parameter).items() if type(value) in _SCALARS}
        vars(memo.get(id(parameter), parameter)).update(plain)
    compile_like(made, original)
    for new_part, part in zip(made.modules(), original.modules(), strict=True):
        if call := getattr(part, "_compiled_call_impl", None):
            vars(new_part)["_compiled_call_impl"] = _recompiled(call, new_part)


def _recompiled(call: FunctionType, module: nn.Module) -> object:
    """Return the module's call, compiled with the options with which `compile()` made `call`."""
    contexts = (value for value in _closure_values(call) if type(value).__name__ == "OptimizeContext")
    context = next(contexts, None)
    return context(private(module, "_call_impl")) if callable(context) else None


def _with_contents(values: Iterable[object]) -> list[object]:
    """Return the values, and all that their lists, tuples and dicts hold."""
    found = list(values)
    seen: set[int] = set()
    for value in found:  # which grows meanwhile
        if isinstance(value, (list, tuple, dict)) and len(value) < 10_000 and id(value) not in seen:
            seen.add(id(value))
            found += value.values() if isinstance(value, dict) else value
    return found


def _closure_values(function: FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # an empty cell
        return []
