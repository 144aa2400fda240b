"""Parse, call, print. Lightning and torch are imported only by the commands that need a model."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

from lightning_amnesia.cli.arguments import build_parser
from lightning_amnesia.cli.id_files import read_ids, typed
from lightning_amnesia.errors import AmnesiaError, StoreBusyError, StoreError
from lightning_amnesia.store.format import readable
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt
from lightning_amnesia.store.registry import Id
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.unlearning.methods import METHODS
from lightning_amnesia.unlearning.plan import resolve
from lightning_amnesia.unlearning.unlearner import Unlearner


class NotConfirmed(AmnesiaError):
    """The operator did not say yes."""


class Answer(NamedTuple):
    text: str
    data: Any
    code: int = 0


_CODES = ((StoreBusyError, 4), (StoreError, 3), (NotConfirmed, 5), (AmnesiaError, 1))


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    first, _ = build_parser().parse_known_args(argv)
    args = first.parser.parse_intermixed_args(argv[1:])  # ids may come before or after the options
    try:
        with redirect_stdout(sys.stderr):  # whatever the user's code prints must not break the JSON
            answer = _COMMANDS[first.command](args)
    except AmnesiaError as error:
        print(f"amnesia: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": type(error).__name__, "message": str(error)}))
        return next(code for kind, code in _CODES if isinstance(error, kind))
    except KeyboardInterrupt:
        print("amnesia: interrupted. `amnesia receipts` shows whether a request was applied.", file=sys.stderr)
        return 130
    print(json.dumps(answer.data, indent=1) if args.json else answer.text)
    return answer.code


def _inspect(args: Namespace) -> Answer:
    summary = DeltaStore(args.store).summary()
    shown = summary | {"bytes": readable(summary["bytes"]), "checkpoint": summary["checkpoint"] or "none yet"}
    shown["erasure_pending"] = "yes: run `amnesia verify --finish`" if summary["erasure_pending"] else "no"
    return Answer("\n".join(f"{name.replace('_', ' '):17}{value}" for name, value in shown.items()), summary)


def _request(args: Namespace, store: DeltaStore) -> tuple[list[Id], list[Id]]:
    ids = [typed(text, store.registry) for text in args.ids]
    ids += [key for path in args.ids_file for key in read_ids(path, store.registry, args.column)]
    return ids, [typed(text, store.registry.groups) for text in args.group]


def _plan(args: Namespace) -> Answer:
    ids, groups = _request(args, DeltaStore(args.store))
    plan = Unlearner(args.store).plan(ids, groups=groups)
    return Answer(str(plan), plan.to_dict())


def _forget(args: Namespace) -> Answer:
    store, unlearner = DeltaStore(args.store), Unlearner(args.store)
    ids, groups = _request(args, store)
    resolve(store, ids, groups)  # unknown ids are refused before the model is loaded
    checkpoint: Any = args.checkpoint or (store.checkpoint if store.checkpoint_is_newest else None)
    _require_model(args, checkpoint)
    from lightning_amnesia.cli.loading import Recipe, imported, made

    recipe, method = Recipe(args.model, args.config), METHODS[args.method]
    model, data = recipe.trained(checkpoint), recipe.data(args.data)
    if not args.yes and method.subtracts:
        print(unlearner.plan(ids, groups=groups, model=model))
    receipt = unlearner.unlearn(
        model,
        ids,
        groups=groups,
        data=data,
        method=args.method,
        check_data=not args.no_check_data,
        loaded_from=checkpoint,
        repair=args.repair,
        strength=args.strength,
        fade=args.fade,
        validation=args.validation and made(args.validation),
        tolerance=args.tolerance,
        confirm=None if args.yes else _confirm,
        sample_ids=args.sample_ids and made(args.sample_ids),
        ids_from_batch=args.ids_from_batch and imported(args.ids_from_batch),
        predict=args.predict and imported(args.predict),
        model_factory=partial(recipe.untrained, checkpoint) if "model_factory" in method.options else None,
        trainer_kwargs={"accelerator": args.accelerator} if args.accelerator else None,
    )
    return Answer(str(receipt), receipt.to_dict())


def _require_model(args: Namespace, checkpoint: Any) -> None:
    if not checkpoint:
        args.parser.error("--checkpoint is needed: the newest weights")
    if not args.model and not args.config:
        args.parser.error("--model or --config is needed, to build the model")


def _confirm(result: Receipt) -> bool:
    """The request has run by now, and nothing is committed yet."""
    if result.validation:
        print("Validation loss: {before:.4g} before, {after:.4g} after.".format(**result.validation))
    print(*(f"Warning: {warning}\n" for warning in result.warnings), sep="", end="")
    question = f"Commit method={result.method!r} for {len(result.samples):,} samples and erase their rows?"
    print(f"{question} This cannot be undone. [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise NotConfirmed("Not confirmed, so nothing changed. Answer y, or pass --yes.")
    return True


def _verify(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    if args.finish:
        writer = StoreWriter(store.path)
        try:
            writer.recover()
        finally:
            writer.close()
        store = DeltaStore(args.store)
    store.verify(progress=True)
    requests = store.manifest.requests
    head = requests[-1].receipt_hash if requests else None
    text = f"{store.path} is intact: {len(store.manifest.live_files()):,} files and {len(requests):,} receipts."
    text += f"\nThe last receipt's SHA-256 is {head}." if head else ""
    return Answer(text, {"ok": True, "receipts": len(requests), "last_receipt_sha256": head})


def _receipts(args: Namespace) -> Answer:
    receipts = DeltaStore(args.store).receipts()
    return Answer("\n\n".join(map(str, receipts)) or "No request yet.", [receipt.to_dict() for receipt in receipts])


def _audit(args: Namespace) -> Answer:
    _require_model(args, args.checkpoint)
    if wrong := [path for path in args.out if path.suffix.lower() not in (".html", ".json")]:
        args.parser.error(f"--out {wrong[0]} must end in .html or .json")
    from lightning_amnesia import Verdict, audit
    from lightning_amnesia.cli.loading import Recipe, imported, made

    recipe = Recipe(args.model, args.config)
    report = audit(
        recipe.trained(args.checkpoint),
        forget=made(args.forget),
        retain=made(args.retain),
        unseen=made(args.unseen),
        reference=[recipe.trained(path) for path in args.reference] or None,
        original=args.original and recipe.trained(args.original),
        shadows=args.shadows and made(args.shadows),
        predict=args.predict and imported(args.predict),
        comeback=args.comeback,
    )
    for path in args.out:
        report.save(path)
    if args.tensorboard:
        report.to_tensorboard(args.tensorboard)
    return Answer(str(report), report.to_dict(), 0 if report.verdict == Verdict.CONSISTENT else 6)


_COMMANDS = {
    "inspect": _inspect,
    "plan": _plan,
    "forget": _forget,
    "verify": _verify,
    "receipts": _receipts,
    "audit": _audit,
}
