"""The command line's grammar."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

from lightning_amnesia.methods.table import METHODS
from lightning_amnesia.requests.checks import NAMES, REFUSALS

_EXIT_CODES = """exit codes:
  0  done                       4  another writer holds the store
  1  refused: nothing changed   5  not confirmed: nothing changed
  2  wrong usage                6  an audit's verdict is not "consistent with never seen"
  3  the store is damaged, missing or unwritable, or an erasure is unfinished"""
_IMPORT = "MODULE:NAME"
_EACH_ROW = f"a column's name, a file of one a line, or {_IMPORT}"


def _add_request(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="sample ids")
    parser.add_argument("--group", action="append", default=[], help="a group label; may be repeated")
    parser.add_argument("--ids-file", type=Path, action="append", default=[], help="a UTF-8 text or CSV file of ids")
    parser.add_argument("--groups-file", type=Path, action="append", default=[], help="such a file of group labels")
    parser.add_argument("--record-unknown", action="store_true", help="take ids that were never trained on as such")
    parser.add_argument("--column", help="the header or number (from 1) of the file's id column")
    _add_method(parser)


def _add_method(parser: ArgumentParser) -> None:
    parser.add_argument("--method", choices=list(METHODS), default="amnesiac", help="auto: exact if that is cheap")


def _add_note(parser: ArgumentParser) -> None:
    parser.add_argument("--note", help="text for the record")


def _add_model(parser: ArgumentParser, checkpoint: str, predicts: bool = True) -> None:
    parser.add_argument("--checkpoint", type=Path, help=checkpoint)
    parser.add_argument("--model", metavar=_IMPORT, help="the LightningModule class, or a function that makes one")
    _add_config(parser)
    if predicts:
        parser.add_argument("--predict", metavar=_IMPORT, help="predict(model, batch), for unusual batches")


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data", metavar=_IMPORT, help="the training DataLoader or DataModule, or what makes it")
    parser.add_argument("--sample-ids", help=f"the ids of the data's rows today: {_EACH_ROW}")
    parser.add_argument("--ids-from-batch", help=f"where a batch has its ids: a key, an index, or {_IMPORT}")


def _add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        help="a LightningCLI config that describes the model and the data; default: the last fit's",
    )


def _add_training(parser: ArgumentParser) -> None:
    _add_model(parser, "the weights to start from; default: the newest that the store knows")
    _add_data(parser)
    parser.add_argument("--no-check-data", action="store_true", help="do not compare the data with training's")
    parser.add_argument("--repair", type=float, help="the fraction of the training steps to train on for")
    parser.add_argument("--strength", type=float, help="subtract the spared update this many times, and do not correct")
    parser.add_argument("--validation", metavar=_IMPORT, help="unseen data; default: the DataModule's or the model's")
    parser.add_argument(
        "--tolerance", type=float, help="refuse if the validation loss rises by more than this fraction"
    )
    parser.add_argument("--score", metavar=_IMPORT, help="score(model), your own measure to check; higher is better")
    parser.add_argument("--finish", metavar=_IMPORT, help="finish(model) recomputes state that no optimiser wrote")
    parser.add_argument(
        "--unrelated", action="append", default=[], metavar="NAME", help="such a tensor that is not from the data"
    )
    parser.add_argument("--accelerator", help="for the request; default: that of the training run")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="amnesia",
        description="Serve and check deletion requests on a model trained with AmnesiacCallback.",
        epilog=_EXIT_CODES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, description: str, store: bool = True) -> ArgumentParser:
        command = commands.add_parser(name, help=description, description=description.capitalize() + ".")
        if store:
            command.add_argument("store", help="the store's folder")
        command.add_argument("--json", action="store_true", help="print JSON on standard output")
        command.set_defaults(parser=command)
        return command

    adopt = add("adopt", "make a store for a model that was trained without the callback")
    _add_model(adopt, "the trained model's checkpoint", predicts=False)
    _add_data(adopt)
    adopt.add_argument("--groups", help=f"whose each row is: {_EACH_ROW}")
    adopt.add_argument("--steps", type=int, help="of the training; default: as the checkpoint says")
    adopt.add_argument(
        "--earlier", type=Path, nargs="+", default=[], metavar="FILE", help="the run's other checkpoints"
    )
    adopt.add_argument("--deletions", type=Path, metavar="FOLDER", help="a list of deletions to share")

    export = add("export", "print a list of deletions, as one JSON object a line", store=False)
    export.add_argument("--out", type=Path, help="a file to write it to")
    owed = add("owed", "show which stores of a list still owe a request, and for whom", store=False)
    identify = add("identify", "give a list the ids of the rows that it knows only by position", store=False)
    for command in (export, owed, identify):
        command.add_argument("folder", help="the list of deletions")
    identify.add_argument("ids", nargs="+", metavar="ID", help="one for each such row")

    add("inspect", "show what a store holds")
    plan = add("plan", "show what a request would do, and with --data or --config its rows; change nothing")
    for options in (_add_request, _add_data, _add_config):
        options(plan)

    forget = add("forget", "serve a request: unlearn, save a checkpoint, erase")
    _add_request(forget)
    _add_training(forget)
    _add_note(forget)
    forget.add_argument("--ticket", help="for the certificates of those named here; a file has a column for it")
    forget.add_argument("--received", metavar="DATE", help="when that ticket came")
    forget.add_argument(
        "--accept",
        action="append",
        default=[],
        choices=(*NAMES, *REFUSALS),
        metavar="NAME",
        help=f"a check that may fail, or a refusal's code: {', '.join((*NAMES, *REFUSALS))}; may be repeated",
    )
    forget.add_argument("--yes", "-y", action="store_true", help="do not ask before erasing")

    rehearse = add("rehearse", "forget random samples on copies of the model, and audit the result")
    _add_training(rehearse)
    _add_method(rehearse)
    rehearse.add_argument("--count", type=int, default=200, help="how many samples to forget in all")
    rehearse.add_argument("--size", type=int, help="how many in each request")
    rehearse.add_argument("--out", type=Path, action="append", default=[], help="an .html or .json report to write")

    certificate = add("certificate", "write a page on what was done for one person")
    certificate.add_argument("ids", nargs="*", metavar="ID", help="the person's sample ids")
    certificate.add_argument("--group", action="append", default=[], help="or else the person's group label")
    certificate.add_argument("--out", default="certificate.html", help="the .html file to write")

    certificate.add_argument("--model-name", help="default: as the callback was told")
    certificate.add_argument("--controller", help="who answers for the data; default: as the callback was told")

    deleted = add("deleted", "record that the checkpoints on the receipts are deleted")
    deleted.add_argument("--remove", action="store_true", help="first delete those that are still there")
    _add_note(deleted)
    declare = add("declare-start", "record that the first weights never met this data, as with a public base model")
    declare.add_argument("start", choices=["unrelated"], help="what the first weights are to this data")
    _add_note(declare)
    readmit = add("readmit", "let a forgotten group's new samples, or corrected rows, be trained on again")
    readmit.add_argument("ids", nargs="*", metavar="ID", help="sample ids")
    readmit.add_argument("--ids-file", type=Path, action="append", default=[], help="a file of them")
    readmit.add_argument("--group", action="append", default=[], help="a group label; may be repeated")
    _add_note(readmit)

    verify = add("verify", "check every checksum and the chain of receipts")
    verify.add_argument("--finish", action="store_true", help="first finish an erasure that was cut short")
    add("receipts", "show the receipt of every request")

    audit = add("audit", "measure what a checkpoint still knows of some samples", store=False)
    audit.add_argument("store", nargs="?", help="take the three sets from this store's run, and its config")
    audit.add_argument("ids", nargs="*", metavar="ID", help="the samples to audit; default: all that were forgotten")
    audit.add_argument("--group", action="append", default=[], help="or a group label; may be repeated")
    _add_model(audit, "the weights to audit; default: the store's newest")
    _add_data(audit)
    audit.add_argument("--validation", metavar=_IMPORT, help="unseen data; default: the DataModule's or the model's")
    for name, what in (("forget", "forgotten"), ("retain", "retained training"), ("unseen", "never trained")):
        audit.add_argument(f"--{name}", metavar=_IMPORT, help=f"without a store: a loader of {what} samples")
    audit.add_argument("--reference", type=Path, action="append", default=[], help="a checkpoint trained without them")
    audit.add_argument("--original", type=Path, help="the checkpoint from before the request")
    audit.add_argument("--shadows", metavar=_IMPORT, help="a ShadowModels, for the shadow and LiRA attacks")
    audit.add_argument("--comeback", type=int, default=0, metavar="EPOCHS", help="fine-tune a copy and measure again")
    audit.add_argument("--out", type=Path, action="append", default=[], help="an .html or .json report to write")
    audit.add_argument("--device", help="such as cpu or cuda:1; default: cuda if there is one")
    audit.add_argument("--datamodule", metavar=_IMPORT, help="the run's, if it has transfer hooks")
    audit.add_argument("--precision", help="the run's, such as bf16-mixed")
    audit.add_argument("--batch-size", type=int, help="the run's, if a sample's loss depends on its batch")
    audit.add_argument("--tensorboard", type=Path, metavar="FOLDER", help="also log the figures there")
    return parser
