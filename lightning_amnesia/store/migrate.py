"""Upgrading what earlier formats wrote, as it is loaded. No other module knows about old formats.

A format 3 store may have begun as format 1 or 2, so gaps are found by their values and not by the format's number.
"""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.format import BATCH, RATE, Starts

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]

_METHODS = {  # each one's effect and description
    "amnesiac": (
        "subtracted",
        "The data's recorded contribution was subtracted, and the model was repaired without it",
    ),
    "relabel": ("changed", "The model was trained on with wrong labels for the data"),
    "finetune": ("weak", "The model was trained on without the data"),
    "retrain": ("exact", "The model was trained again from the start, without the data"),
    "rewind": ("exact", "The model was put back to before the data was first used, and trained again without it"),
}
_DETAILS = "steps batch_mates strength strength_reason fade reset_rows rewound_to skipped_samples"
_LATER_TABLES = "scalings averaging rates batches batch_samples variants settings witnesses generators"
_START_HOOKS = "setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start"
_STOPPING = "monitor min_delta patience mode strict stopping_threshold divergence_threshold check_on_train_epoch_end"
_TRAINER = "precision accumulate_grad_batches gradient_clip_val gradient_clip_algorithm max_epochs max_steps"


def manifest(folder: Path, stored: Json, version: int) -> Json:
    if version < 4:
        stored = _to_format_4(folder, stored, version)
    if version < 5:
        for snapshot in stored["snapshots"]:
            snapshot.pop("gradient", None)
        if stored.get("adoption"):
            del stored["adoption"]["checkpoints"]
        stored["training"].pop("learnt", None)
        for fit in stored["fits"]:
            _fit_to_format_5(fit, stored["setups"][fit["setup"]])
        for setup in stored["setups"]:
            _drop_attribute_values(setup)
    return stored


def _fit_to_format_5(fit: Json, setup: Json) -> None:
    """Format 4 listed what each hook had changed, and did not note what drew from the generator that shuffles."""
    fit.pop("occasional", None)
    changed: dict[str, set[str]] = {}
    for hook, paths in fit.pop("edits", {}).items():
        for name in (path.removeprefix("weights.") for path in paths if path.startswith("weights.")):
            at_start = hook.endswith(_START_HOOKS)
            when = "after" if hook.endswith("on_train_end") else "start" if at_start else "between"
            changed.setdefault(name, set()).add(when)
    fit.pop("made", None)
    last_shuffle = fit["first"] if setup["trainer"].get("max_epochs") == 1 else fit["last"]
    fit |= {"changed": {name: sorted(times) for name, times in changed.items()}, "last_shuffle": last_shuffle}
    fit["draws"] = True


def _drop_attribute_values(setup: Json) -> None:
    """Format 4 held them in clear. Only the arguments of Lightning's EarlyStopping stay."""
    values, callbacks = setup.pop("attributes", {}), dict[str, Json | None]()
    for path in setup.get("callbacks", ()):
        name = re.split(r"[:.]", path)[-1]
        key = f"{name}#{sum(other.startswith(f'{name}#') for other in callbacks)}"
        callbacks[key] = None
        if path.endswith("lightning.pytorch.callbacks.early_stopping:EarlyStopping"):
            found = {each: values.get(f"{key}.{each}", values.get(f"{key}._{each}")) for each in _STOPPING.split()}
            if not any(isinstance(value, dict) for value in found.values()):
                callbacks[key] = found | {"min_delta": abs(found["min_delta"])}
    setup["callbacks"] = callbacks


def without_attributes(state: Json) -> Json:
    """Return a restore point's contents as format 5 has them. Format 4 encoded attributes and extra states."""
    if state.pop("attributes", None) is not None:
        state["extra_state"] = {name: _decoded(value) for name, value in state["extra_state"].items()}
    return state


def _decoded(value: object) -> object:
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {_decoded(key): _decoded(item) for key, item in value["items"]}
    if "parts" in value:
        return (tuple if value["kind"] == "tuple" else list)(map(_decoded, value["parts"]))
    return value.get("tensor")


def _to_format_4(folder: Path, stored: Json, version: int) -> Json:
    run = _run(stored["training"], version)
    for known in stored["marks"]:
        known["weights_hash"], known["logger_step"] = known.pop("weights"), known.pop("clock")
        if known.get("global_step") is None:
            known |= {"global_step": known["logger_step"], "epoch": max(run["epochs"] - 1, 0)}
    stored["known_weights"] = stored.pop("marks")
    for index in stored["indexes"]:
        index["datasets"] = {name: [0, 0] for name in _LATER_TABLES.split()} | index["datasets"]
    for snapshot in stored["snapshots"]:
        snapshot.setdefault("packed", False)
    stored["dataset"] = _dataset(stored["dataset"])
    for number, request in enumerate(stored["requests"], 1):
        request |= _ledger_entry(folder / f"receipt-{number:04d}.json", request)
        request["whole_steps"] = stored["keep"] == "steps"
    for entry in stored.get("entries", ()):  # a file counted as gone even if its folder had moved
        entry |= {"checked": [], "unchecked": entry["checked"] + entry["unchecked"]}
    _add_fits(folder, stored)
    stored["keeps_snapshots"] = stored["keep"] == "snapshots"
    return {"restore_points": [], "first_values": [], "entries": [], "fingerprints": []} | stored


def _dataset(stored: Json) -> Json:
    """Some batches left 16 bits for each row of each of their tensors."""
    checksums = [
        (number, [[field["shape"], field["rows"][row]] for field in probe["fields"] if field])
        for probe in stored.get("probes", ())
        for row, number in enumerate(probe["numbers"])
        if not probe["loader"]
    ]
    return {"size": stored.get("size"), "by_wrapper": True, "checksums": checksums}


def row_checksum(tensor: "Tensor", batched: bool) -> list:
    """As in `_dataset`, of a tensor that holds one row."""
    import torch

    row = tensor[0] if batched else tensor
    return [list(row.shape), disk.checksum(row.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()) & 0xFFFF]


def _add_fits(folder: Path, stored: Json) -> None:
    """Format 3 kept the Trainer's settings with each batch. Formats 1 and 2 kept no batches, and count as one fit."""
    run, old = stored["training"], stored.get("stages", [])
    final = run | {"adaptive": run.pop("adaptive", [])}
    old, fitted = [*old, final], run.pop("start_buffers", [])
    used: dict[int, dict[int, None]] = {}  # each fit's stages, by its first serial
    for index in stored["indexes"]:
        if index["datasets"]["batches"][1]:
            data = disk.read_span(folder / index["name"], index["size"], 0, index["size"], index["checksum"])
            batches = hdf5.unpack(data, index["datasets"]["batches"], BATCH)
            for serial, stage, starts in batches[batches["starts"] >= Starts.EPOCH][
                ["serial", "stage", "starts"]
            ].tolist():
                used.setdefault(serial if starts == Starts.FIT or not used else max(used), {})[stage] = None
    used = {0: {len(old) - 1: None}} | used
    stored["fits"], stored["setups"], stored["stages"] = [], [], []
    for stage in old:
        order = "weighted" if "WeightedRandomSampler" in stage["adaptive"] else "random"
        stored["stages"].append(
            {"accumulate": stage["accumulate_grad_batches"], "batches": None, "loaders": [{"order": order}]}
        )
    for (first, stages), following in zip(used.items(), [*list(used)[1:], stored["steps"]], strict=True):
        stage = old[next(iter(stages))]
        trainer = {name: stage[name] for name in _TRAINER.split() if name in stage}
        frozen = [name for name in stage.get("frozen", ()) if all(name in old[n].get("frozen", ()) for n in stages)]
        about = {"first": first, "last": following - 1, "setup": len(stored["setups"]), "stages": list(stages)}
        stored["setups"].append({"trainer": trainer, "eval_mode": stage["eval_mode"], "frozen": frozen})
        steering = [name for name in stage["adaptive"] if name != "WeightedRandomSampler"]
        edits = {"module.on_train_start": [f"weights.{name}" for name in fitted]} if fitted else {}
        about |= {"validated": stage.get("validated", False), "steering": steering, "edits": edits}
        stored["fits"].append(about | {"complete": False, "rates_from": "the record of an earlier release"})
    if run.pop("fitted_start", None):
        run["trained_start"] = "their first loss was far below that of guessing"
    run.pop("averaging", None)


def _run(run: Json, version: int) -> Json:
    run.pop("moved", None)
    if version < 3 and run.get("first_loss") is not None:  # it was kept as Lightning reports it: divided
        run["first_loss"] *= run["accumulate_grad_batches"]
    if not run.get("optimizers"):
        run |= {"optimizers": [{"kind": None, "groups": []} for _ in run["rates"]], "validated": True}
    if run.get("max_epochs") is None:
        run["max_epochs"] = max(run["epochs"], 1)
    return run


def _ledger_entry(path: Path, request: Json) -> Json:
    """What only the request's receipt used to say."""
    with disk.reading(path) as file:
        data = file.read()
    if hashlib.sha256(data).hexdigest() != request["receipt_hash"]:
        raise disk.damaged(path, "it is not the receipt that the ledger recorded")
    found = receipt(json.loads(data))
    scrubbed = found["version"] is not None and "old-models-untouched" not in found["warning_codes"]
    return {"groups": found["groups"], "effect": _METHODS[request["method"]][0], "scrubbed": scrubbed}


def receipt(stored: Json) -> Json:
    """Receipts are hashed into a chain, so their files stay as they are."""
    for name in ("warning_codes", "accepted"):
        if name in stored:
            stored[name] = ["other-state" if code == "self-updated" else code for code in stored[name]]
    stored.setdefault("other_state", {})
    if "details" in stored:
        if (check := stored["checks"].get("forgetting")) and "finding" not in check:
            _add_finding(check)
        return stored
    later: Json = {"validation": None, "note": None, "version": None}
    later |= {"absent_samples": [], "absent_groups": [], "missing_checkpoints": [], "unfinished": False}
    later |= {"checks": {}, "accepted": [], "verification": None, "tickets": [], "in_validation": None, "options": {}}
    if _METHODS[stored["method"]][0] == "exact":
        reason = "The release that served this request did not verify it."
        later["verification"] = {"level": "unverified", "steps": 0, "reasons": [reason], "assumptions": []}
    added = {
        "description": _METHODS[stored["method"]][1],
        "details": {name: stored[name] for name in _DETAILS.split() if name in stored},
        "warning_codes": stored.get("warning_codes") or ["unspecified"] * len(stored["warnings"]),
    }
    return later | stored | added


def _add_finding(check: Json) -> None:
    """Format 4 passed a request that left up to a third of the samples' advantage, and gave a false reason for few."""
    check["finding"] = {True: "reduced", False: "left", None: None}[check["passed"]]
    if "did no better on these samples" in check["reason"]:
        check["reason"] = "the samples were too few, or too little memorised, for the check of that release"


def index(tables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Formats 1 and 2 have no weight decay, and give the rate only roughly, through the terms."""
    terms = tables["terms"]
    if len(tables["rates"]) == len(terms):
        return tables
    rates = np.zeros(len(terms), RATE)
    rates["rate"] = np.where(terms["lead"] == 1, np.abs(terms["intake"]), terms["lead"])
    return tables | {"rates": rates}


def is_old_restore_point(name: str) -> bool:
    return name.endswith(".h5")


def restore_point(path: Path, data: bytearray, datasets: dict[str, list[int]]) -> Json:
    """Format 3 kept named tensors end to end, the large ones in fewer bits, and optimiser states by parameter name."""
    import torch

    from lightning_amnesia.store import packing

    def take(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if "codes" in entry:
            packed = packing.Packed(take(entry["codes"]), take(entry["scales"]))
            return packing.unpack(packed, math.prod(entry["shape"])).view(entry["shape"])
        kind, shape = getattr(torch, entry["type"]), torch.Size(entry["shape"])
        return values[entry["start"] :][: shape.numel() * kind.itemsize].view(kind).view(shape)

    def take_all(entries: Json) -> Json:
        return {key: take(entry) for key, entry in entries.items()}

    try:
        values = torch.from_numpy(hdf5.unpack(data, datasets["values"], "u1"))
        contents = json.loads(hdf5.unpack(data, datasets["contents"], "u1").tobytes())
        moments = [{name: take_all(entries) for name, entries in each.items()} for each in contents["optimizers"]]
        return {"state_dict": take_all(contents["tensors"]), "moments": moments}
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise disk.damaged(path, "it does not hold its declared tensors") from error


def may_be_outdated(folder: Path, commits: int, requests: int) -> bool:
    """Formats 1 and 2 count no commits. There, a receipt that the manifest lacks is the only sign of a later one."""
    return not commits and (folder / f"receipt-{requests + 1:04d}.json").exists()
