"""Parse, call, print. Lightning and torch are imported only by the commands that need a model."""

import json
import math
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Container, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_amnesia.cli import deletions
from lightning_amnesia.cli.answer import Answer
from lightning_amnesia.cli.arguments import build_parser
from lightning_amnesia.cli.id_files import read_ids, read_text, typed
from lightning_amnesia.errors import (
    AmnesiaError,
    AmnesiaWarning,
    Check,
    CheckFailed,
    RequestError,
    StoreBusyError,
    StoreError,
)
from lightning_amnesia.methods.table import options_of
from lightning_amnesia.requests import entries
from lightning_amnesia.requests.names import resolve
from lightning_amnesia.store.format import readable
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.text import counted, printable
from lightning_amnesia.unlearner import Unlearner

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.evaluation.report import AuditReport


class NotConfirmed(AmnesiaError):
    """The operator did not say yes."""


_CODES = ((StoreBusyError, 4), (StoreError, 3), (NotConfirmed, 5), (AmnesiaError, 1))


def main(argv: Sequence[str] | None = None) -> int:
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
    print(json.dumps(answer.data, indent=1) if args.json else answer.text)
    return answer.code


def _plain_check(check: Check) -> dict[str, object]:
    """JSON has no NaN or infinity."""
    fields = asdict(check).items()
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields}


def _inspect(args: Namespace) -> Answer:
    summary = DeltaStore(args.store).summary()
    shown = summary | {"bytes": readable(summary["bytes"]), "checkpoint": summary["checkpoint"] or "none yet"}
    shown["deletions"] = summary["deletions"] or "no shared list"
    shown["erasure_pending"] = "yes: run `amnesia verify --finish`" if summary["erasure_pending"] else "no"
    lines = (f"{name.replace('_', ' '):17}{printable(value)}" for name, value in shown.items())
    return Answer("\n".join(lines), summary)


def _subject(args: Namespace, store: DeltaStore) -> Subject:
    registry = store.registry
    read = partial(read_ids, column=args.column, unknown_too=args.record_unknown)
    ids = [typed(text, registry) for text in args.ids] + [key for path in args.ids_file for key in read(path, registry)]
    groups = [typed(text, registry.groups) for text in args.group]
    groups += [label for path in args.groups_file for label in read(path, registry.groups, of_groups=True)]
    subject = Subject(ids, groups)
    if args.record_unknown:
        subject = entries.with_absent_apart(store, subject)
    if subject.samples or subject.groups or not (subject.absent_samples or subject.absent_groups):
        resolve(store, subject.samples, subject.groups)  # unknown ids are refused before the model is loaded
    return subject


def _plan(args: Namespace) -> Answer:
    subject, lines, data = _subject(args, DeltaStore(args.store)), [], {}
    if subject.samples or subject.groups:
        plan = Unlearner(args.store).plan(subject.samples, groups=subject.groups, method=args.method, **_rows(args))
        lines, data = [str(plan)], plan.to_dict()
    if args.record_unknown:
        data |= {"absent_samples": subject.absent_samples, "absent_groups": subject.absent_groups}
    if absent := [*subject.absent_groups, *subject.absent_samples]:
        lines.append(f"Not in the training data: {listed(absent)}")
    return Answer("\n".join(lines), data)


def _rows(args: Namespace) -> dict[str, Any]:
    """What `plan` needs to show the rows."""
    if not args.data and not args.config:
        return {}
    from lightning_amnesia.cli.loading import Project

    ids, how = _ids(args, DeltaStore(args.store).registry)
    return {"data": Project(None, args.config).data(args.data), "sample_ids": ids, "ids_from_batch": how}


def _ids(args: Namespace, known: Container[Id]) -> tuple[Any, Any]:
    from lightning_amnesia.cli.loading import imported

    how, ids = args.ids_from_batch, args.sample_ids
    if how is not None:
        how = int(how) if how.lstrip("-").isdecimal() else imported(how) if ":" in how or "." in how else how
    return _for_each_row(ids, known), how


def _for_each_row(given: str | None, known: Container[Id]) -> Any:
    """From a file with one a line, from MODULE:NAME, or else a column's name."""
    from lightning_amnesia.cli.loading import made

    if given is not None and Path(given).is_file():
        return [typed(line.strip(), known) for line in read_text(Path(given)).split("\n") if line.strip()]
    return made(given) if given and (":" in given or "." in given) else given


def _adopt(args: Namespace) -> Answer:
    checkpoint = _required(args, args.checkpoint)
    from lightning_amnesia.cli.loading import Project

    project, (ids, how) = Project(args.model, args.config), _ids(args, ())
    Unlearner.adopt(
        args.store,
        project.trained(checkpoint),
        data=project.data(args.data),
        steps=args.steps,
        sample_ids=ids,
        groups=_for_each_row(args.groups, ()),
        checkpoints=[*args.earlier, checkpoint],
        model_factory=partial(project.untrained, checkpoint),
        ids_from_batch=how,
        deletions=args.deletions,
        trainer_kwargs=project.trainer_options(),
    )
    return _inspect(args)


def _training(args: Namespace, store: DeltaStore) -> tuple["LightningModule", Path, dict[str, Any]]:
    """The model, its checkpoint, and the arguments that `unlearn` and `rehearse` share."""
    checkpoint = _required(args, args.checkpoint or (store.checkpoint if store.checkpoint_is_newest else None))
    from lightning_amnesia.cli.loading import Project, imported, made

    project, (ids, how) = Project(args.model, args.config), _ids(args, store.registry)
    options = {name: getattr(args, name) for name in ("method", "repair", "strength", "fade", "tolerance")}
    score = imported(args.score) if args.score else None
    if args.score and not callable(score):
        raise RequestError(f"`score` is a {type(score).__name__}. Name a function of the model that returns a number.")
    model = project.trained(checkpoint)
    options |= {
        "score": score,
        "data": project.data(args.data),
        "check_data": not args.no_check_data,
        "validation": args.validation and made(args.validation),
        "sample_ids": ids,
        "ids_from_batch": how,
        "predict": args.predict and imported(args.predict),
        "model_factory": partial(project.untrained, checkpoint) if "model_factory" in options_of(args.method) else None,
        "trainer_kwargs": {"accelerator": args.accelerator} if args.accelerator else None,
    }
    return model, checkpoint, options


def _forget(args: Namespace) -> Answer:
    store, unlearner = DeltaStore(args.store), Unlearner(args.store)
    subject = _subject(args, store)
    model, checkpoint, options = _training(args, store)
    if not args.yes and (subject.samples or subject.groups):
        shown = {name: options[name] for name in ("data", "sample_ids", "ids_from_batch", "check_data")}
        shown["method"] = args.method if args.method == "amnesiac" else "auto"
        print(unlearner.plan(subject.samples, groups=subject.groups, model=model, **shown))
    options |= {"loaded_from": checkpoint, "note": args.note, "record_unknown": args.record_unknown}
    options["accept"] = args.accept
    ids, groups = subject.samples + subject.absent_samples, subject.groups + subject.absent_groups
    receipt = unlearner.unlearn(model, ids, groups=groups, confirm=None if args.yes else _confirm, **options)
    return Answer(str(receipt), receipt.to_dict(), 3 if receipt.erasure.unfinished else 0)


def _required(args: Namespace, checkpoint: Path | None) -> Path:
    """The checkpoint, if there is one and a way to build its model."""
    parser: ArgumentParser = args.parser
    if not checkpoint:
        parser.error("--checkpoint is needed: the newest weights")
    if not args.model and not args.config:
        parser.error("--model or --config is needed, to build the model")
    return checkpoint


def _confirm(result: Receipt) -> bool:
    """The request has run by now, and nothing is committed yet."""
    if result.validation:
        print("Validation loss: {before:.4g} before, {after:.4g} after.".format(**result.validation))
    for name, check in result.checks.items():
        print(f"Check {name}{' (accepted)' if name in result.accepted else ''}: {printable(check)}")
    for warning in result.warnings:
        print(f"Warning: {printable(warning)}")
    absent = [*result.absent_groups, *result.absent_samples]
    for name, ids in (("Groups", result.groups), ("Samples", result.samples), ("Not in the training data", absent)):
        if ids:
            print(f"{name}: {listed(ids)}")
    question = f"Commit --method {result.method} for {counted(len(result.samples), 'sample')} and erase their updates?"
    print(f"{question if result.samples else 'Record that?'} This cannot be undone. [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise NotConfirmed("Not confirmed, so nothing changed. Answer y, or pass --yes.")
    return True


def _rehearse(args: Namespace) -> Answer:
    _check_reports(args)
    model, _, options = _training(args, DeltaStore(args.store))
    return _report(args, Unlearner(args.store).rehearse(model, count=args.count, size=args.size, **options))


def _certificate(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    absent = [key for entry in store.manifest.entries for key in (*entry.samples, *entry.groups)]
    ids = [text if text in absent else typed(text, store.registry) for text in args.ids]
    groups = [text if text in absent else typed(text, store.registry.groups) for text in args.group]
    path = Unlearner(args.store).certificate(args.out, ids, group=groups)
    return Answer(f"Wrote {printable(path)}", {"path": str(path)})


def _deleted(args: Namespace) -> Answer:
    entry = Unlearner(args.store).record_deletion(note=args.note)
    return Answer(entries.describe(entry), asdict(entry))


def _declare_start(args: Namespace) -> Answer:
    entry = Unlearner(args.store).declare_start(args.start, note=args.note)
    return Answer(entries.describe(entry), asdict(entry))


def _readmit(args: Namespace) -> Answer:
    forgotten = DeltaStore(args.store).forgotten_groups
    entry = Unlearner(args.store).readmit([typed(text, forgotten) for text in args.group], note=args.note)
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


def _audit(args: Namespace) -> Answer:
    _required(args, args.checkpoint)
    _check_reports(args)
    import torch

    from lightning_amnesia.cli.loading import Project, imported, made
    from lightning_amnesia.evaluation.auditor import audit

    project = Project(args.model, args.config)
    report = audit(
        project.trained(args.checkpoint),
        forget=made(args.forget),
        retain=made(args.retain),
        unseen=made(args.unseen),
        reference=[project.trained(path) for path in args.reference] or None,
        original=args.original and project.trained(args.original),
        shadows=args.shadows and made(args.shadows),
        predict=args.predict and imported(args.predict),
        comeback=args.comeback,
        device=args.device or ("cuda" if torch.cuda.is_available() else None),
        datamodule=args.datamodule and made(args.datamodule),
        precision=args.precision,
        batch_size=args.batch_size,
    )
    if args.tensorboard:
        report.to_tensorboard(args.tensorboard)
    return _report(args, report)


def _check_reports(args: Namespace) -> None:
    if wrong := [path for path in args.out if path.suffix.lower() not in (".html", ".json")]:
        args.parser.error(f"--out {printable(wrong[0])} must end in .html or .json")


def _report(args: Namespace, report: "AuditReport") -> Answer:
    from lightning_amnesia.evaluation.verdict import Verdict

    for path in args.out:
        report.save(path)
    return Answer(str(report), report.to_dict(), 0 if report.verdict == Verdict.CONSISTENT else 6)


_COMMANDS = {
    "adopt": _adopt,
    "export": deletions.export,
    "owed": deletions.owing,
    "inspect": _inspect,
    "plan": _plan,
    "forget": _forget,
    "rehearse": _rehearse,
    "certificate": _certificate,
    "deleted": _deleted,
    "declare-start": _declare_start,
    "readmit": _readmit,
    "verify": _verify,
    "receipts": _receipts,
    "audit": _audit,
}
