"""Ids as operators type them and as spreadsheets save them.

One rule finds them: they are below the widest row that names them, or else they are the file's only column.
"""

import csv
import io
import re
from collections.abc import Container, Iterator
from pathlib import Path

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.ids import Id, listed

MAX_BYTES = 64 << 20
_TITLE_LINES = 20
_WHOLE = re.compile(r"'?([+-]?\d{1,30})(?:[.,]0{1,2})?", re.ASCII)  # 17, and a spreadsheet's 17.0 or '17
_SAMPLES = r"samples? ?(ids?|index|key)?|row id"
_GROUPS = r"(groups?|persons?|people|users?|customers?|tenants?) ?(ids?|label|key)?"
_ANY_IDS = rf"{_SAMPLES}|{_GROUPS}|(.* |sample|account|u?u)?(ids?|idx|index|key|no|nr|number)|row|position"
_TICKETS = {
    "ticket": r"(ticket|case|request|reference|ref)( ?(id|no\.?|nr\.?|number|ref|reference|#))?",
    "received": r"(date )?(received|requested)( (on|at|date))?|(request |ticket )?date( of (request|receipt))?",
}
Row = tuple[int, dict[int, str]]  # the line, and the filled cells by column


def typed(text: str, known: Container[Id]) -> Id:
    """The id that a piece of text stands for: the string or the integer, whichever the store knows."""
    whole = _WHOLE.fullmatch(text)
    number = int(whole[1]) if whole else None
    if number is not None and number in known and text in known:
        raise RequestError(f"{text} is ambiguous: the store knows it both as a number and as a string. Use Python.")
    if number is None or text in known or (number not in known and getattr(known, "has_only_strings", False)):
        return text
    return number


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Keep only the id column.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RequestError(f"Could not read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def read_ids(
    path: Path, known: Container[Id], column: str | None = None, of_groups: bool = False, unknown_too: bool = False
) -> list[tuple[Id, dict[str, str]]]:
    """The ids of samples, or the labels `of_groups`, each with its row's ticket and date."""
    try:
        rows = _rows(read_text(path), known)
        header, place = _id_column(rows, known, column, _GROUPS if of_groups else _SAMPLES)
        ids, columns = [], dict(_ticket_columns(header, place)) if header else {}
        for line, cells in rows:
            key = typed(cells.get(place, ""), known)
            if header and (line <= header[0] or (cells == header[1] and key not in known)):  # joined files repeat it
                if line < header[0] and key in known:
                    raise ValueError(f"line {line} has an id above the header. Move it, or remove it.")
            elif header and max(cells) > max(header[1]):
                raise ValueError(f"line {line} has more cells than the header. Head each column; write 1234 for 1,234.")
            elif key == "":
                raise ValueError(f"line {line}: the id is missing. Fill it in, or remove the row.")
            elif key not in known and (not unknown_too or any(cell in known for cell in cells.values())):
                raise ValueError(
                    f"line {line}: the store does not know {listed([key])}. Write ids as plain numbers or text, in "
                    "training's letter case and Unicode form. If this is a header, a title or the wrong column, pass "
                    "--column. If it was never in the data, pass --record-unknown."
                )
            else:
                ids.append((key, {name: cells[at] for name, at in columns.items() if at in cells}))
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from error
    if not ids:
        raise RequestError(f"{path} holds no ids. Put one on each line.")
    return ids


def _rows(text: str, known: Container[Id]) -> list[Row]:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]

    def evidence(separator: str) -> tuple[bool, int]:
        """Whether it sets a header of ids apart, and how many lines hold it."""
        split = [(number, dict(enumerate(line.split(separator)))) for number, line in lines if separator in line]
        return any(_named(row, f"ids?|{_SAMPLES}|{_GROUPS}") for row in split[:_TITLE_LINES]), len(split)

    separator = max(";\t|,", key=evidence)
    if all(line in known for _, line in lines):  # ids may themselves hold commas
        return [(number, {0: line}) for number, line in lines]
    if len(lines) == 1 and re.fullmatch(r"[^,]+(, [^,]+)+", lines[0][1]):  # typed by hand, as "17, 42"
        return [(lines[0][0], {0: cell.strip()}) for cell in lines[0][1].split(",")]
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), [], 1
    try:
        for cells in reader:
            quoted = (part for cell in cells for inner in cell.split("\n")[1:] for part in inner.split(separator))
            if any(typed(part.strip(), known) in known for part in quoted):
                raise csv.Error("it opens on this line and runs over a line with an id")
            rows.append((line, {place: cell.strip() for place, cell in enumerate(cells) if cell.strip()}))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray or unclosed quotation mark ({error}). Correct it.") from error
    return [(line, cells) for line, cells in rows if cells and not cells.get(0, "").startswith("sep=")]


def _id_column(rows: list[Row], known: Container[Id], column: str | None, kind: str) -> tuple[Row | None, int]:
    """The header, if there is one, and the ids' place. `column` is a header, or a number from 1."""
    number = int(column) - 1 if column and column.isdecimal() and int(column) else None
    name = re.escape(_plain(column)) if column and number is None else f"ids?|{kind}" if number is None else _ANY_IDS
    naming = (row for row in rows if any(row[1][at] not in known and number in (None, at) for at in _named(row, name)))
    if header := max(naming, key=lambda row: max(row[1]), default=None):
        places = _named(header, _ANY_IDS if not column and _named(header, "ids?") else name)
        if number is None and len(places) > 1:
            raise ValueError(f"line {header[0]} has several id columns. Which is meant? Give --column a number.")
        return header, places[0] if number is None else number
    first = list(rows[0][1].values()) if rows else []
    places = list({place for _, cells in rows for place in cells} or {0}) if number is None else [number]
    if column and number is None:
        raise ValueError(f"no column is headed {column!r}. Its first row has {listed(first)}.")
    if len(places) > 1:
        raise ValueError(
            f"it has several columns, starting with {listed(first)}, and none is headed 'id'. Name the id column with "
            "--column, or put one id on each line, without thousands separators."
        )
    if len(rows) > 1 and first == [str(count) for count in range(len(first))]:
        raise ValueError(f"is line {rows[0][0]} data, or pandas' header? Head the ids 'id', or pass --column 0.")
    if rows and number is None and _named(rows[0], _ANY_IDS) and first[0] not in known:
        raise ValueError(f"does {first[0]!r} name samples or groups? Check the option, and confirm it with --column.")
    return None, places[0]


def _ticket_columns(header: Row, but: int) -> Iterator[tuple[str, int]]:
    """Other columns, such as a name or an address, are not ours to keep."""
    for name, pattern in _TICKETS.items():
        places = [place for place in _named(header, pattern) if place != but]
        places = [place for place in places if name in _plain(header[1][place])] or places
        if len(places) > 1:
            raise ValueError(f"line {header[0]} has several columns that could be {name!r}. Rename all but one.")
        yield from ((name, place) for place in places)


def _named(row: Row, pattern: str) -> list[int]:
    return [place for place, cell in row[1].items() if re.fullmatch(pattern, _plain(cell))]


def _plain(header: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", header).casefold().split())
