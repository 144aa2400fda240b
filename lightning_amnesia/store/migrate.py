"""Upgrading what earlier formats wrote, as it is loaded. No other module knows about old formats.

A format 3 store may have begun as format 1 or 2, so gaps are found by their values and not by the format's number.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from lightning_amnesia.store import disk
from lightning_amnesia.store.format import RATE, VERSION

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
_LATER_TABLES = "scalings averaging rates batches batch_samples settings"


def manifest(folder: Path, stored: Json, version: int) -> Json:
    if version == VERSION:
        return stored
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
    for probe in stored["dataset"].get("probes", ()):
        probe.setdefault("whole", [])
    for number, request in enumerate(stored["requests"], 1):
        request |= _ledger_entry(folder / f"receipt-{number:04d}.json", request)
        request["whole_steps"] = stored["keep"] == "steps"
    stored["keeps_snapshots"] = stored["keep"] == "snapshots"
    return {"restore_points": [], "first_values": [], "entries": []} | stored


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
    if "details" in stored:
        return stored
    later: Json = {"validation": None, "exact": False, "note": None, "version": None}
    later |= {"absent_samples": [], "absent_groups": [], "missing_checkpoints": [], "unfinished": False}
    later |= {"checks": {}, "accepted": []}
    added = {
        "description": _METHODS[stored["method"]][1],
        "details": {name: stored[name] for name in _DETAILS.split() if name in stored},
        "warning_codes": stored.get("warning_codes") or ["unspecified"] * len(stored["warnings"]),
    }
    return later | stored | added


def index(tables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Formats 1 and 2 have no weight decay, and give the rate only roughly, through the terms."""
    terms = tables["terms"]
    if len(tables["rates"]) == len(terms):
        return tables
    rates = np.zeros(len(terms), RATE)
    rates["rate"] = np.where(terms["lead"] == 1, np.abs(terms["intake"]), terms["lead"])
    return tables | {"rates": rates}


def may_be_outdated(folder: Path, commits: int, requests: int) -> bool:
    """Formats 1 and 2 count no commits. There, a receipt that the manifest lacks is the only sign of a later one."""
    return not commits and (folder / f"receipt-{requests + 1:04d}.json").exists()
