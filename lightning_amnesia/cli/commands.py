"""Parse, call and print, and the commands that need only the store."""

import io
import json
import math
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from lightning_amnesia.cli import deletions, serving
from lightning_amnesia.cli.answer import Answer
from lightning_amnesia.cli.arguments import build_parser
from lightning_amnesia.cli.id_files import read_ids, typed
from lightning_amnesia.errors import (
    AmnesiaError,
    AmnesiaWarning,
    Check,
    CheckFailed,
    StoreBusyError,
    StoreError,
)
from lightning_amnesia.requests import entries
from lightning_amnesia.store.format import readable
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import printable
from lightning_amnesia.unlearner import Unlearner

if TYPE_CHECKING:
    pass


_CODES = ((StoreBusyError, 4), (StoreError, 3), (serving.NotConfirmed, 5), (AmnesiaError, 1))
_COMMITTING = "adopt", "forget", "deleted", "declare-start", "readmit"


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):  # a console may lack the letters of a name
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    argv = list(sys.argv[1:] if argv is None else argv)
    first, _ = build_parser().parse_known_args(argv)
    args = first.parser.parse_intermixed_args(argv[1:])  # ids may come before or after the options
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():  # the user's prints must not break the JSON
            warnings.simplefilter("ignore", AmnesiaWarning)  # the receipt has them
            answer = _COMMANDS[first.command](args)
    except AmnesiaError as error:
        message = str(error)
        print("amnesia:", "\n  > ".join(map(printable, message.split("\n"))), file=sys.stderr)
        if args.json:
            refusal: dict[str, object] = {"error": type(error).__name__, "message": message}
            if isinstance(error, CheckFailed):
                refusal["checks"] = {name: _plain_check(check) for name, check in error.checks.items()}
            print(json.dumps(refusal))
        return next(code for kind, code in _CODES if isinstance(error, kind))
    except KeyboardInterrupt:
        print("amnesia: interrupted. `amnesia receipts` shows whether a request was applied.", file=sys.stderr)
        return 130
    try:
        print(json.dumps(answer.data, indent=1) if args.json else answer.text, flush=True)
    except OSError as error:  # a closed pipe or a full disk undoes nothing
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        print(f"amnesia: done, but the output was lost: {error.strerror}", file=sys.stderr)
        return answer.code if first.command in _COMMITTING else 1
    return answer.code


def _plain_check(check: Check) -> dict[str, object]:
    """JSON has no NaN or infinity."""
    fields = asdict(check).items()
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields}


def _adopt(args: Namespace) -> Answer:
    serving.adopt(args)
    return _inspect(args)


def _inspect(args: Namespace) -> Answer:
    summary = DeltaStore(args.store).summary()
    shown = summary | {"bytes": readable(summary["bytes"]), "checkpoint": summary["checkpoint"] or "none yet"}
    shown["deletions"] = summary["deletions"] or "no shared list"
    shown["erasure_pending"] = "yes: run `amnesia verify --finish`" if summary["erasure_pending"] else "no"
    lines = (f"{name.replace('_', ' '):17}{printable(value)}" for name, value in shown.items())
    return Answer("\n".join(lines), summary)


def _certificate(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    absent = [key for entry in store.manifest.entries for key in (*entry.samples, *entry.groups)]
    ids = [text if text in absent else typed(text, store.registry) for text in args.ids]
    groups = [text if text in absent else typed(text, store.registry.groups) for text in args.group]
    path = Unlearner(args.store).certificate(
        args.out, ids, group=groups, model_name=args.model_name, controller=args.controller
    )
    return Answer(f"Wrote {printable(path)}", {"path": str(path)})


def _deleted(args: Namespace) -> Answer:
    entry = Unlearner(args.store).record_deletion(note=args.note, remove=args.remove)
    return Answer(entries.describe(entry), asdict(entry))


def _declare_start(args: Namespace) -> Answer:
    entry = Unlearner(args.store).declare_start(args.start, note=args.note)
    return Answer(entries.describe(entry), asdict(entry))


def _readmit(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    ids = [typed(text, store.registry) for text in args.ids]
    ids += [key for path in args.ids_file for key, _ in read_ids(path, store.registry)]
    groups = [typed(text, store.forgotten_groups) for text in args.group]
    entry = Unlearner(args.store).readmit(groups, samples=ids, note=args.note)
    return Answer(entries.describe(entry), asdict(entry))


def _verify(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    if args.finish:
        with closing(StoreWriter(store.path)) as writer:
            writer.recover()
        store = DeltaStore(args.store)
    store.verify(progress=True)
    requests = store.manifest.requests
    head = requests[-1].receipt_hash if requests else None
    text = (
        f"{printable(store.path)} is intact: {len(store.manifest.live_files()):,} files and {len(requests):,} receipts."
    )
    text += f"\nThe last receipt's SHA-256 is {head}." if head else ""
    return Answer(text, {"ok": True, "receipts": len(requests), "last_receipt_sha256": head})


def _receipts(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    receipts = store.receipts()
    shown = [(number, str(receipt)) for number, receipt in enumerate(receipts, 1)]
    shown += [(entry.request, entries.describe(entry)) for entry in store.manifest.entries]
    text = "\n\n".join(text for _, text in sorted(shown, key=lambda pair: pair[0]))
    return Answer(text or "No request yet.", [receipt.to_dict() for receipt in receipts])


_COMMANDS = {
    "adopt": _adopt,
    "export": deletions.export,
    "owed": deletions.owing,
    "identify": deletions.identify,
    "inspect": _inspect,
    "plan": serving.plan,
    "forget": serving.forget,
    "rehearse": serving.rehearse,
    "certificate": _certificate,
    "deleted": _deleted,
    "declare-start": _declare_start,
    "readmit": _readmit,
    "verify": _verify,
    "receipts": _receipts,
    "audit": serving.audit,
}
