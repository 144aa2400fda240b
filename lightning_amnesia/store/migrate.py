"""Upgrades what store formats 1 to 4 and list format 1 wrote, as it is loaded. The rest of store/ sees the newest.

A format 3 store may have begun as format 1 or 2, so gaps are found by their values and not by the format's number.
The names and texts here are frozen copies: they describe old files, and must not follow changes elsewhere.
torch is imported only inside the functions that read tensors, since a manifest must load without it.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from lightning_amnesia.errors import DamagedStoreError
from lightning_amnesia.store import disk, hdf5
from lightning_amnesia.store.disk import File
from lightning_amnesia.store.format import BATCH, RATE, Starts

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]

HDF5_RESTORE_POINT = re.compile(r"restore-\d{8,}-[0-9a-f]{8}\.h5")  # format 3's

_EFFECTS = {"amnesiac": "subtracted", "relabel": "changed", "finetune": "weak", "retrain": "exact", "rewind": "exact"}
_DESCRIPTIONS = {
    "amnesiac": "The data's recorded contribution was subtracted, and the model was repaired without it",
    "relabel": "The model was trained on with wrong labels for the data",
    "finetune": "The model was trained on without the data",
    "retrain": "The model was trained again from the start, without the data",
    "rewind": "The model was put back to before the data was first used, and trained again without it",
}
_RECEIPT_DETAILS = "steps batch_mates strength strength_reason fade reset_rows rewound_to skipped_samples"
_LATER_INDEX_TABLES = "scalings averaging rates batches batch_samples variants settings witnesses generators"
_START_HOOKS = "setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start"
_TRAINER_ARGUMENTS = "precision accumulate_grad_batches gradient_clip_val gradient_clip_algorithm max_epochs max_steps"
_EARLY_STOPPING_ARGUMENTS = (
    "monitor min_delta patience mode strict stopping_threshold divergence_threshold check_on_train_epoch_end"
)


# The manifest


def manifest(folder: Path, stored: Json, version: int) -> Json:
    """Return a manifest's fields in the newest format. This changes `stored`."""
    if version < 4:
        _to_format_4(folder, stored, version)
    if version < 5:
        _to_format_5(stored)
    return stored


def _to_format_4(folder: Path, stored: Json, version: int) -> None:
    run = stored["training"]
    _run_to_format_4(run, version)
    for name in ("restore_points", "first_values", "entries", "fingerprints"):
        stored.setdefault(name, [])
    stored["known_weights"] = stored.pop("marks")
    for known in stored["known_weights"]:
        known["weights_hash"] = known.pop("weights")
        known["logger_step"] = known.pop("clock")
        if known.get("global_step") is None:
            known |= {"global_step": known["logger_step"], "epoch": max(run["epochs"] - 1, 0)}
    for file in stored["indexes"]:
        file["datasets"] = {name: [0, 0] for name in _LATER_INDEX_TABLES.split()} | file["datasets"]
    for snapshot in stored["snapshots"]:
        snapshot.setdefault("packed", False)
    stored["dataset"] = _dataset_to_format_4(stored["dataset"])
    for number, request in enumerate(stored["requests"], 1):
        request |= _fields_from_receipt(folder / f"receipt-{number:04d}.json", request)
        request["whole_steps"] = stored["keep"] == "steps"
    for entry in stored["entries"]:  # a checkpoint counted as deleted even if only its folder had moved
        entry |= {"checked": [], "unchecked": entry["checked"] + entry["unchecked"]}
    _add_fits(folder, stored)
    stored["keeps_snapshots"] = stored["keep"] == "snapshots"


def _run_to_format_4(run: Json, version: int) -> None:
    run.pop("moved", None)
    run.pop("averaging", None)
    if version < 3 and run.get("first_loss") is not None:  # it was kept as Lightning reports it: divided
        run["first_loss"] *= run["accumulate_grad_batches"]
    if not run.get("optimizers"):
        run |= {"optimizers": [{"kind": None, "groups": []} for _ in run["rates"]], "validated": True}
    if run.get("max_epochs") is None:
        run["max_epochs"] = max(run["epochs"], 1)
    if run.pop("fitted_start", None):
        run["trained_start"] = "their first loss was far below that of guessing"


def _dataset_to_format_4(stored: Json) -> Json:
    """Return the dataset's record. Format 3's `probes` are a few batches, with a checksum of each tensor's rows."""
    checksums = []
    for probe in stored.get("probes", ()):
        if not probe["loader"]:  # only the first loader's
            for row, sample in enumerate(probe["numbers"]):
                tensors = [[field["shape"], field["rows"][row]] for field in probe["fields"] if field]
                checksums.append((sample, tensors))
    return {"size": stored.get("size"), "by_wrapper": True, "checksums": checksums}


def row_checksum(tensor: "Tensor", batched: bool) -> list:
    """Return the [shape, 16-bit checksum] of a tensor that holds one row, as format 3's probes have it."""
    import torch

    row = tensor[0] if batched else tensor
    data = row.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()
    return [list(row.shape), disk.checksum(data) & 0xFFFF]


def _fields_from_receipt(path: Path, request: Json) -> Json:
    """Return the fields of a request that formats 1 to 3 had only in its receipt."""
    found = receipt(json.loads(disk.read_receipt(path, request["receipt_hash"])))
    scrubbed = found["version"] is not None and "old-models-untouched" not in found["warning_codes"]
    return {"groups": found["groups"], "effect": _EFFECTS[request["method"]], "scrubbed": scrubbed}


def _add_fits(folder: Path, stored: Json) -> None:
    """Make `fits`, `setups` and `stages` from format 3's stages, each of which is a copy of the run's settings."""
    run = stored["training"]
    last_stage = run | {"adaptive": run.pop("adaptive", [])}
    old_stages = [*stored.get("stages", []), last_stage]
    start_edits = {"module.on_train_start": [f"weights.{name}" for name in run.pop("start_buffers", [])]}
    stored |= {"fits": [], "setups": [], "stages": list(map(_stage_to_format_4, old_stages))}

    # Formats 1 and 2 kept no batches, and count as one fit with the run's last settings.
    stages_by_fit = {0: [len(old_stages) - 1]} | _stages_by_fit(folder, stored["indexes"])
    ends = [*list(stages_by_fit)[1:], stored["steps"]]
    for (first, numbers), end in zip(stages_by_fit.items(), ends, strict=True):
        stages = [old_stages[number] for number in numbers]
        fit = {
            "first": first,
            "last": end - 1,
            "setup": len(stored["setups"]),
            "stages": numbers,
            "validated": stages[0].get("validated", False),
            "steering": [name for name in stages[0]["adaptive"] if name != "WeightedRandomSampler"],
            "edits": start_edits,
            "complete": False,
            "rates_from": "the record of an earlier release",
        }
        stored["fits"].append(fit)
        stored["setups"].append(_setup_from(stages))


def _stage_to_format_4(stage: Json) -> Json:
    order = "weighted" if "WeightedRandomSampler" in stage["adaptive"] else "random"
    return {"accumulate": stage["accumulate_grad_batches"], "batches": None, "loaders": [{"order": order}]}


def _setup_from(stages: list[Json]) -> Json:
    """Return a fit's setup: the settings of its first stage, and the parameters that were frozen in every stage."""
    first = stages[0]
    frozen = [name for name in first.get("frozen", ()) if all(name in stage.get("frozen", ()) for stage in stages)]
    trainer = {name: first[name] for name in _TRAINER_ARGUMENTS.split() if name in first}
    return {"trainer": trainer, "eval_mode": first["eval_mode"], "frozen": frozen}


def _stages_by_fit(folder: Path, indexes: list[Json]) -> dict[int, list[int]]:
    """Return the numbers of the stages that each fit's batches name, by the fit's first serial."""
    found: dict[int, list[int]] = {}
    for file in indexes:
        place = file["datasets"]["batches"]
        if not place[1]:
            continue
        batches = hdf5.unpack(File(**file).read(folder), place, BATCH)
        epoch_starts = batches[batches["starts"] >= Starts.EPOCH]
        for serial, stage, starts in epoch_starts[["serial", "stage", "starts"]].tolist():
            first = serial if starts == Starts.FIT or not found else max(found)
            if stage not in found.setdefault(first, []):
                found[first].append(stage)
    return found


def _to_format_5(stored: Json) -> None:
    stored.setdefault("trained", None)
    if stored.setdefault("adoption", None):
        del stored["adoption"]["checkpoints"]
    for snapshot in stored["snapshots"]:
        snapshot.pop("gradient", None)
    run = stored["training"]
    run.pop("learnt", None)
    run["changed_attributes"] = sorted({prefix for path in run.pop("changing", ()) for prefix in _prefixes(path)})
    for fit in stored["fits"]:
        _fit_to_format_5(fit, stored["setups"][fit["setup"]])
    for setup in stored["setups"]:
        _setup_to_format_5(setup)


def _prefixes(path: str) -> list[str]:
    """Return a dotted path and its beginnings. Format 4 named the parts of an attribute, and not the attribute."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(2, len(parts) + 1)]


def _fit_to_format_5(fit: Json, setup: Json) -> None:
    """Turn format 4's list of what each hook edited into when each tensor changed."""
    fit.pop("occasional", None)
    fit.pop("made", None)
    changed: dict[str, set[str]] = defaultdict(set)
    for hook, paths in fit.pop("edits", {}).items():
        for path in paths:
            if path.startswith("weights."):
                changed[path.removeprefix("weights.")].add(_when(hook))
    fit["changed"] = {name: sorted(times) for name, times in changed.items()}
    # Format 4 did not note what drew from the generator that shuffles, so we assume the worst.
    fit["last_shuffle"] = fit["first"] if setup["trainer"].get("max_epochs") == 1 else fit["last"]
    fit["draws"] = True


def _when(hook: str) -> str:
    if hook.endswith("on_train_end"):
        return "after"
    return "start" if hook.endswith(_START_HOOKS) else "between"


def _setup_to_format_5(setup: Json) -> None:
    """Drop the attributes' values, which format 4 held in clear. Only the arguments of EarlyStopping stay."""
    attributes = setup.pop("attributes", {})
    callbacks: dict[str, Json | None] = {}
    counts: Counter[str] = Counter()
    for path in setup.get("callbacks", ()):
        name = re.split(r"[:.]", path)[-1]
        key = f"{name}#{counts[name]}"
        counts[name] += 1
        stops_early = path.endswith("lightning.pytorch.callbacks.early_stopping:EarlyStopping")
        callbacks[key] = _early_stopping_arguments(key, attributes) if stops_early else None
    setup["callbacks"] = callbacks


def _early_stopping_arguments(key: str, attributes: Json) -> Json | None:
    """Return the callback's arguments from its attributes, or None if one of them is no plain value."""
    names = _EARLY_STOPPING_ARGUMENTS.split()
    found: Json = {name: attributes.get(f"{key}.{name}", attributes.get(f"{key}._{name}")) for name in names}
    if any(isinstance(value, dict) for value in found.values()):
        return None
    return found | {"min_delta": abs(found["min_delta"])}


def may_be_outdated(folder: Path, commits: int, requests: int) -> bool:
    """Return whether a later manifest may have existed, though no file counts more commits.

    Formats 1 and 2 count no commits. There, the only sign is a receipt that the manifest does not list.
    """
    return not commits and (folder / f"receipt-{requests + 1:04d}.json").exists()


# Index files


def index(tables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return an index file's tables, with `rates`. Formats 1 and 2 give only a rough rate, and no weight decay."""
    terms = tables["terms"]
    if len(tables["rates"]) == len(terms):
        return tables
    rates = np.zeros(len(terms), RATE)
    rates["rate"] = np.where(terms["lead"] == 1, np.abs(terms["intake"]), terms["lead"])
    return tables | {"rates": rates}


# Receipts


def receipt(stored: Json) -> Json:
    """Return a receipt's fields in the newest format. Its file is never rewritten, since the next one has its hash."""
    for name in ("warning_codes", "accepted"):
        if name in stored:
            stored[name] = ["other-state" if code == "self-updated" else code for code in stored[name]]
    stored.setdefault("other_state", {})
    if "details" not in stored:
        return _receipt_to_format_4(stored)
    check = stored["checks"].get("forgetting")
    if check and "finding" not in check:
        _add_finding(check)
    return stored


def _receipt_to_format_4(stored: Json) -> Json:
    missing: Json = {
        "validation": None,
        "note": None,
        "version": None,
        "absent_samples": [],
        "absent_groups": [],
        "missing_checkpoints": [],
        "unfinished": False,
        "checks": {},
        "accepted": [],
        "verification": None,
        "tickets": [],
        "in_validation": None,
        "options": {},
    }
    if _EFFECTS[stored["method"]] == "exact":
        reason = "The release that served this request did not verify it."
        missing["verification"] = {"level": "unverified", "steps": 0, "reasons": [reason], "assumptions": []}
    derived = {
        "description": _DESCRIPTIONS[stored["method"]],
        "details": {name: stored[name] for name in _RECEIPT_DETAILS.split() if name in stored},
        "warning_codes": stored.get("warning_codes") or ["unspecified"] * len(stored["warnings"]),
    }
    return missing | stored | derived


def _add_finding(check: Json) -> None:
    """Give format 4's check `forgetting` a finding, and correct a reason that claimed more than was measured.

    That check passed with up to a third of the samples' advantage left, so a pass means "reduced" and not "gone".
    """
    check["finding"] = {True: "reduced", False: "left", None: None}[check["passed"]]
    if "did no better on these samples" in check["reason"]:
        check["reason"] = "the samples were too few, or too little memorised, for the check of that release"


# Restore points


def read_restore_point(folder: Path, file: File) -> Json:
    """Return the contents of a restore point of any format, under the keys of the newest."""
    from lightning_amnesia.store import checkpoints

    if HDF5_RESTORE_POINT.fullmatch(file.name):
        return _read_hdf5_restore_point(folder, file)
    state = checkpoints.read(folder, file)
    if state.pop("attributes", None) is not None:  # format 4, which also encoded the extra states
        state["extra_state"] = {name: _decode_attribute(value) for name, value in state["extra_state"].items()}
    return state


def _decode_attribute(value: object) -> object:
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {_decode_attribute(key): _decode_attribute(item) for key, item in value["items"]}
    if "parts" in value:
        parts = [_decode_attribute(part) for part in value["parts"]]
        return tuple(parts) if value["kind"] == "tuple" else parts
    return value.get("tensor")


def _read_hdf5_restore_point(folder: Path, file: File) -> Json:
    """Read format 3's restore point: the bytes of all tensors, and JSON that says where each one is."""
    import torch

    from lightning_amnesia.store import codecs

    def decode(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if "codes" in entry:
            packed = codecs.Packed(decode(entry["codes"]), decode(entry["scales"]))
            return codecs.unpack(packed, math.prod(entry["shape"])).view(entry["shape"])
        dtype = getattr(torch, entry["type"])
        size = math.prod(entry["shape"]) * dtype.itemsize
        return values[entry["start"] :][:size].view(dtype).view(entry["shape"])

    def decode_all(entries: Json) -> Json:
        return {key: decode(entry) for key, entry in entries.items()}

    data = file.read(folder)
    try:
        values = torch.from_numpy(hdf5.unpack(data, file.datasets["values"], "u1"))
        contents = json.loads(hdf5.unpack(data, file.datasets["contents"], "u1").tobytes())
        moments = [{name: decode_all(state) for name, state in each.items()} for each in contents["optimizers"]]
        return {"state_dict": decode_all(contents["tensors"]), "moments": moments}
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise disk.damaged(folder / file.name, "it does not hold its declared tensors") from error


def rewrite_restore_points(folder: Path, points: Iterable[File], version: int) -> list[str]:
    """Write format 4's restore points again without their attributes' values, and point the entries at the new files.

    Return the names of the old files, to be deleted after the commit.
    """
    if version != 4:
        return []
    from lightning_amnesia.store import checkpoints

    replaced = []
    for point in points:
        if HDF5_RESTORE_POINT.fullmatch(point.name):
            continue
        with suppress(DamagedStoreError):  # a request that needs the file reports the damage
            name = f"{point.name.rpartition('-')[0]}-{uuid4().hex[:8]}.ckpt"
            file = checkpoints.write(folder / name, read_restore_point(folder, point))
            replaced.append(point.name)
            point.name = file.name
            point.size = file.size
            point.checksum = file.checksum
    return replaced


# Lists of deletions


def list_file(content: Json) -> Json:
    """Return the content of a list's file, with `after`. Format 1 lacks that, as does the marker of an empty list."""
    return {"after": []} | content


def is_own_position(position: tuple[str | None, int, object], rows: int | None, named: Collection[object]) -> bool:
    """Return whether a barred position of format 1, which does not name its store, belongs to this store.

    It does if the store's dataset has as many `rows`, and the store's own ledger has `named` that position.
    """
    run, dataset_rows, place = position
    return run is None and dataset_rows == rows and place in named
