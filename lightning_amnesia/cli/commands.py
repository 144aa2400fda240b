"""The command's entry point, and the subcommands that need only the store."""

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

from lightning_amnesia.cli import deletions, serving
from lightning_amnesia.cli.answer import Answer, ExitCode
from lightning_amnesia.cli.arguments import build_parser
from lightning_amnesia.cli.id_files import parse_id, read_ids
from lightning_amnesia.errors import AmnesiaError, AmnesiaWarning, Check, CheckFailed, StoreBusyError, StoreError
from lightning_amnesia.requests import entries
from lightning_amnesia.store.format import readable
from lightning_amnesia.store.manifest import Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import printable
from lightning_amnesia.unlearner import Unlearner

# These have done their job even if their output is lost.
_COMMANDS_THAT_COMMIT = "adopt", "forget", "deleted", "declare-start", "readmit"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `amnesia` command, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):  # the console's encoding may lack the letters of a name
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    argv = list(sys.argv[1:] if argv is None else argv)
    # Ids may come before or after the options, which argparse allows only in a parser without subcommands.
    chosen, _ = build_parser().parse_known_args(argv)
    args = chosen.parser.parse_intermixed_args(argv[1:])
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():  # the user's prints must not break the JSON
            warnings.simplefilter("ignore", AmnesiaWarning)  # they are printed with the receipt
            answer = _COMMANDS[chosen.command](args)
    except AmnesiaError as error:
        _print_error(error, as_json=args.json)
        return _exit_code(error)
    except KeyboardInterrupt:
        print("amnesia: interrupted. `amnesia receipts` shows whether a request was applied.", file=sys.stderr)
        return ExitCode.INTERRUPTED
    try:
        print(json.dumps(answer.data, indent=1) if args.json else answer.text, flush=True)
    except OSError as error:  # a closed pipe or a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        print(f"amnesia: done, but the output was lost: {error.strerror}", file=sys.stderr)
        return answer.code if chosen.command in _COMMANDS_THAT_COMMIT else ExitCode.REFUSED
    return answer.code


def _exit_code(error: AmnesiaError) -> ExitCode:
    if isinstance(error, StoreBusyError):
        return ExitCode.STORE_BUSY
    if isinstance(error, StoreError):
        return ExitCode.STORE_FAULT
    if isinstance(error, serving.NotConfirmed):
        return ExitCode.NOT_CONFIRMED
    return ExitCode.REFUSED


def _print_error(error: AmnesiaError, as_json: bool) -> None:
    message = str(error)
    print("amnesia:", "\n  > ".join(map(printable, message.split("\n"))), file=sys.stderr)
    if as_json:
        refusal: dict[str, object] = {"error": type(error).__name__, "message": message}
        if isinstance(error, CheckFailed):
            refusal["checks"] = {name: _check_as_json(check) for name, check in error.checks.items()}
        print(json.dumps(refusal))


def _check_as_json(check: Check) -> dict[str, object]:
    """Return the check's fields, with None for NaN and infinity, which JSON lacks."""
    fields = asdict(check).items()
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields}


def _entry_answer(entry: Entry) -> Answer:
    return Answer(entries.describe(entry), asdict(entry))


def _adopt(args: Namespace) -> Answer:
    serving.adopt(args)
    return _inspect(args)


def _inspect(args: Namespace) -> Answer:
    summary = DeltaStore(args.store).summary()
    shown = summary | {
        "bytes": readable(summary["bytes"]),
        "checkpoint": summary["checkpoint"] or "none yet",
        "deletions": summary["deletions"] or "no shared list",
        "erasure_pending": "yes: run `amnesia verify --finish`" if summary["erasure_pending"] else "no",
    }
    lines = (f"{name.replace('_', ' '):17}{printable(value)}" for name, value in shown.items())
    return Answer("\n".join(lines), summary)


def _certificate(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    # A name that was recorded as absent is not in the registry, which so cannot tell that it is a string.
    on_record = [name for entry in store.manifest.entries for name in (*entry.samples, *entry.groups)]
    ids = [text if text in on_record else parse_id(text, store.registry) for text in args.ids]
    groups = [text if text in on_record else parse_id(text, store.registry.groups) for text in args.group]
    path = Unlearner(args.store).certificate(
        args.out, ids, group=groups, model_name=args.model_name, controller=args.controller
    )
    return Answer(f"Wrote {printable(path)}", {"path": str(path)})


def _deleted(args: Namespace) -> Answer:
    return _entry_answer(Unlearner(args.store).record_deletion(note=args.note, remove=args.remove))


def _declare_start(args: Namespace) -> Answer:
    return _entry_answer(Unlearner(args.store).declare_start(args.start, note=args.note))


def _readmit(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    ids = [parse_id(text, store.registry) for text in args.ids]
    ids += [key for path in args.ids_file for key, _ in read_ids(path, store.registry)]
    groups = [parse_id(text, store.forgotten_groups) for text in args.group]
    return _entry_answer(Unlearner(args.store).readmit(groups, samples=ids, note=args.note))


def _verify(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    if args.finish:
        with closing(StoreWriter(store.path)) as writer:
            writer.recover()
        store = DeltaStore(args.store)
    store.verify(progress=True)
    requests = store.manifest.requests
    last_hash = requests[-1].receipt_hash if requests else None
    file_count = len(store.manifest.live_files())
    text = f"{printable(store.path)} is intact: {file_count:,} files and {len(requests):,} receipts."
    if last_hash:
        text += f"\nThe last receipt's SHA-256 is {last_hash}."
    return Answer(text, {"ok": True, "receipts": len(requests), "last_receipt_sha256": last_hash})


def _receipts(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    receipts = store.receipts()
    numbered = [(number, str(receipt)) for number, receipt in enumerate(receipts, 1)]
    numbered += [(entry.request, entries.describe(entry)) for entry in store.manifest.entries]
    numbered.sort(key=lambda pair: pair[0])  # each entry stays after the request that it followed
    text = "\n\n".join(text for _, text in numbered)
    return Answer(text or "No request yet.", [receipt.to_dict() for receipt in receipts])


_COMMANDS = {
    "adopt": _adopt,
    "export": deletions.export,
    "owed": deletions.owed,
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
