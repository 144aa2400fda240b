"""Reading the checkpoints of a run that was not recorded: Lightning's, Hugging Face's, safetensors and state dicts."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.store.checkpoints import read_user_checkpoint
from lightning_amnesia.weights import parameters_of

_WEIGHT_FILES = "adapter_model.safetensors", "model.safetensors", "adapter_model.bin", "pytorch_model.bin"


@dataclass
class Saved:
    """What a checkpoint holds."""

    tensors: dict[str, Tensor]  # by the model's own names
    step: int | None = None
    planned_steps: int | None = None  # of the whole run
    groups: list[list[dict]] = field(default_factory=list)  # each optimiser's parameter groups
    stops_early: bool = False


def trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in parameters_of(model).items() if p.requires_grad}


def read(path: Path, model: nn.Module) -> Saved:
    """Read a checkpoint of `model`, or of a network inside it. Raise if it lacks a trainable parameter."""
    try:
        if path.is_dir():
            saved = _from_folder(path, model)
        elif path.name in _WEIGHT_FILES:
            saved = _from_folder(path.parent, model)
        else:
            saved = _from_file(path)
    except AmnesiaError:
        raise
    except Exception as error:  # each library has errors of its own
        raise RequestError(f"Could not read the checkpoint {path}: {error}. Check that it is complete.") from error
    trained = trainable_parameters(model)
    fewest_wrong = list(trained)
    for tensors in _renamings(saved.tensors, model):
        wrong = [name for name, p in trained.items() if name not in tensors or tensors[name].shape != p.shape]
        if not wrong:
            saved.tensors = tensors
            return saved
        fewest_wrong = min(fewest_wrong, wrong, key=len)
    raise RequestError(
        f"{path} is not a checkpoint of this model: it has no {fewest_wrong[0]} of the right shape. If training left "
        "that frozen, freeze it in the model too."
    )


def _renamings(tensors: Mapping[str, Tensor], model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors under the model's names, as if they were those of each of its submodules in turn."""
    own = {id(p): name for name, p in parameters_of(model).items()}
    # A tied parameter has several paths, and the store knows it by one of them.
    store_names = {plain_name(name): own.get(id(p)) for name, p in model.named_parameters(remove_duplicate=False)}
    for prefix in dict.fromkeys(plain_name(f"{path}.".lstrip(".")) for path, _ in model.named_modules()):
        if not prefix or any(prefix + name in store_names for name in tensors):
            yield {store_names.get(prefix + name) or prefix + name: tensor for name, tensor in tensors.items()}


def _from_file(path: Path) -> Saved:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return Saved(load_file(path))
    checkpoint = read_user_checkpoint(path)
    state_dict = checkpoint.get("state_dict", checkpoint)
    saved = Saved({plain_name(name): value for name, value in state_dict.items() if isinstance(value, Tensor)})
    saved.groups = [list(state["param_groups"]) for state in checkpoint.get("optimizer_states", ())]
    saved.stops_early = any(str(key).startswith("EarlyStop") for key in checkpoint.get("callbacks", ()))
    if isinstance(global_step := checkpoint.get("global_step"), int):
        saved.step = global_step // max(len(saved.groups), 1)  # Lightning counts each optimiser's steps
    return saved


def _from_folder(folder: Path, model: nn.Module) -> Saved:
    """Read what Hugging Face's Trainer or `save_pretrained` wrote."""
    saved = Saved(_weights_in(folder, model))
    if (folder / "trainer_state.json").exists():
        state = json.loads((folder / "trainer_state.json").read_bytes())
        saved.step = state["global_step"]
        saved.planned_steps = state.get("max_steps")
        saved.stops_early = "EarlyStoppingCallback" in (state.get("stateful_callbacks") or ())
    elif numbered := re.fullmatch(r"checkpoint-(\d+)", folder.name):
        saved.step = int(numbered[1])
    if (folder / "optimizer.pt").exists():
        optimizer = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True)
        saved.groups = [list(optimizer["param_groups"])]
    return saved


def _weights_in(folder: Path, model: nn.Module) -> dict[str, Tensor]:
    """Return a folder's tensors. peft and transformers read their own, since they rename and split them on saving."""
    adapted = next((part for part in model.modules() if hasattr(part, "peft_config")), None)
    if adapted and (folder / "adapter_config.json").exists():
        from peft import get_peft_model_state_dict, load_peft_weights

        names = {p.data_ptr(): name for name, p in parameters_of(model).items()}
        own = get_peft_model_state_dict(adapted)
        found = load_peft_weights(str(folder), device="cpu")
        keys = {names[tensor.data_ptr()]: key for key, tensor in own.items() if tensor.data_ptr() in names}
        return {name: found[key] for name, key in keys.items() if key in found}
    classes = (type(part) for part in model.modules() if hasattr(part, "config") and hasattr(part, "from_pretrained"))
    if (model_class := next(classes, None)) and (folder / "config.json").exists():
        loaded, report = model_class.from_pretrained(folder, output_loading_info=True)  # type: ignore[attr-defined]
        return {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if file is None and (inside := next(folder.glob("checkpoint-*"), None)):
        raise RequestError(f"{folder} holds no model itself. Pass the checkpoints in it, such as {inside}.")
    return _from_file(file or folder).tensors
