"""Reading ids as operators type them and as spreadsheets save them.

A file's ids are below the widest row that has a header for them, or else they are its only column.
"""

import csv
import io
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.ids import Id, listed

MAX_BYTES = 64 << 20
_MOST_TITLE_LINES = 20  # above the header
_INTEGER = re.compile(r"'?([+-]?\d{1,30})(?:[.,]0{1,2})?", re.ASCII)  # 17, and a spreadsheet's 17.0 or '17

# Patterns for column headers, as `_normalised` returns them.
_ID = r"ids?"
_SAMPLES = r"samples? ?(ids?|index|key)?|row id"
_GROUPS = r"(groups?|persons?|people|users?|customers?|tenants?) ?(ids?|label|key)?"
_ANY_IDS = rf"{_SAMPLES}|{_GROUPS}|(.* |sample|account|u?u)?(ids?|idx|index|key|no|nr|number)|row|position"
_TICKET_FIELDS = {
    "ticket": r"(ticket|case|request|reference|ref)( ?(id|no\.?|nr\.?|number|ref|reference|#))?",
    "received": r"(date )?(received|requested)( (on|at|date))?|(request |ticket )?date( of (request|receipt))?",
}

IdWithTicket = tuple[Id, dict[str, str]]


class _Row(NamedTuple):
    line: int  # from 1
    cells: dict[int, str]  # by column, from 0, without the empty ones

    @property
    def last_column(self) -> int:
        return max(self.cells)

    def columns_matching(self, pattern: str) -> list[int]:
        return [column for column, cell in self.cells.items() if re.fullmatch(pattern, _normalised(cell))]


def parse_id(text: str, known: Container[Id]) -> Id:
    """Return the text as a string or an integer, whichever the store knows."""
    match = _INTEGER.fullmatch(text)
    if not match:
        return text
    number = int(match[1])
    if number in known and text in known:
        raise RequestError(f"{text} is ambiguous: the store knows it both as a number and as a string. Use Python.")
    if number in known:
        return number
    return text if text in known or getattr(known, "has_only_strings", False) else number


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
    path: Path, known: Container[Id], column: str | None = None, of_groups: bool = False, allow_unknown: bool = False
) -> list[IdWithTicket]:
    """Return a file's sample ids or group labels, each with the ticket and date in its row.

    `column` is a header, or a number from 1. A skipped line would be a missed deletion, so any doubt raises.
    """
    try:
        rows = _split_rows(read_text(path), known)
        header, id_column = _find_id_column(rows, known, column, _GROUPS if of_groups else _SAMPLES)
        ticket_columns = _ticket_columns(header, id_column) if header else {}
        ids = []
        for row in rows:
            key = parse_id(row.cells.get(id_column, ""), known)
            if header and not _is_data(row, header, has_known_id=key in known):
                continue
            _check_id(row, key, known, allow_unknown)
            ids.append((key, {field: row.cells[at] for field, at in ticket_columns.items() if at in row.cells}))
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from error
    if not ids:
        raise RequestError(f"{path} holds no ids. Put one on each line.")
    return ids


def _is_data(row: _Row, header: _Row, has_known_id: bool) -> bool:
    """Return whether the row is neither a title nor a header. Raises ValueError if it does not fit the header."""
    if row.line < header.line and has_known_id:
        raise ValueError(f"line {row.line} has an id above the header. Move it, or remove it.")
    repeats_header = row.cells == header.cells and not has_known_id  # as in files that were concatenated
    if row.line <= header.line or repeats_header:
        return False
    if row.last_column > header.last_column:
        raise ValueError(f"line {row.line} has more cells than the header. Head each column; write 1234 for 1,234.")
    return True


def _check_id(row: _Row, key: Id, known: Container[Id], allow_unknown: bool) -> None:
    if key == "":
        raise ValueError(f"line {row.line}: the id is missing. Fill it in, or remove the row.")
    if key in known:
        return
    looks_like_wrong_column = any(cell in known for cell in row.cells.values())
    if looks_like_wrong_column or not allow_unknown:
        raise ValueError(
            f"line {row.line}: the store does not know {listed([key])}. Write ids as plain numbers or text, in "
            "training's letter case and Unicode form. If this is a header, a title or the wrong column, pass "
            "--column. If it was never in the data, pass --record-unknown."
        )


def _split_rows(text: str, known: Container[Id]) -> list[_Row]:
    """Return the rows that are not empty."""
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if all(line in known for line in lines.values()):  # ids may themselves hold commas
        return [_Row(number, {0: line}) for number, line in lines.items()]
    if len(lines) == 1:
        ((number, line),) = lines.items()
        if re.fullmatch(r"[^,]+(, [^,]+)+", line):  # typed by hand, as "17, 42"
            return [_Row(number, {0: cell.strip()}) for cell in line.split(",")]
    rows = _read_csv(text, _guess_separator(lines), known)
    return [row for row in rows if row.cells and not row.cells.get(0, "").startswith("sep=")]  # Excel's hint


def _guess_separator(lines: dict[int, str]) -> str:
    """Return the separator that sets a header of ids apart, or else the one that the most lines have."""

    def evidence(separator: str) -> tuple[bool, int]:
        split = ((number, line.split(separator)) for number, line in lines.items() if separator in line)
        rows = [_Row(number, dict(enumerate(cells))) for number, cells in split]
        has_header = any(row.columns_matching(f"{_ID}|{_SAMPLES}|{_GROUPS}") for row in rows[:_MOST_TITLE_LINES])
        return has_header, len(rows)

    return max(";\t|,", key=evidence)


def _read_csv(text: str, separator: str, known: Container[Id]) -> list[_Row]:
    """Return all rows. Raises ValueError for bad quoting, and for a quoted cell that swallows a line with an id."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            quoted_lines = [later for cell in cells for later in cell.split("\n")[1:]]
            quoted_parts = [part.strip() for later in quoted_lines for part in later.split(separator)]
            if any(parse_id(part, known) in known for part in quoted_parts):
                raise csv.Error("it opens on this line and runs over a line with an id")
            rows.append(_Row(line, {column: cell.strip() for column, cell in enumerate(cells) if cell.strip()}))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray or unclosed quotation mark ({error}). Correct it.") from error
    return rows


def _find_id_column(
    rows: list[_Row], known: Container[Id], column: str | None, usual_headers: str
) -> tuple[_Row | None, int]:
    """Return the header row, if there is one, and the column of the ids. `column` is the user's choice, if any."""
    first_cells = list(rows[0].cells.values()) if rows else []
    if column and column.isdecimal() and int(column):  # "0" is no number here: pandas heads a Series with it
        id_column = int(column) - 1
        header = _find_header(rows, known, _ANY_IDS, id_column)
        if not header:
            _refuse_pandas_header(rows)
        return header, id_column

    pattern = re.escape(_normalised(column)) if column else f"{_ID}|{usual_headers}"
    if header := _find_header(rows, known, pattern):
        if not column and header.columns_matching(_ID):  # a bare "id" may be the table's own, beside "user_id"
            pattern = _ANY_IDS
        candidates = header.columns_matching(pattern)
        if len(candidates) > 1:
            raise ValueError(f"line {header.line} has several id columns. Which is meant? Give --column a number.")
        return header, candidates[0]
    if column:
        raise ValueError(f"no column is headed {column!r}. Its first row has {listed(first_cells)}.")

    filled_columns = {filled for row in rows for filled in row.cells}
    if len(filled_columns) > 1:
        raise ValueError(
            f"it has several columns, starting with {listed(first_cells)}, and none is headed 'id'. Name the id column "
            "with --column, or put one id on each line, without thousands separators."
        )
    _refuse_pandas_header(rows)
    if rows and rows[0].columns_matching(_ANY_IDS) and first_cells[0] not in known:
        raise ValueError(
            f"does {first_cells[0]!r} name samples or groups? Check the option, and confirm it with --column."
        )
    return None, min(filled_columns, default=0)


def _find_header(rows: list[_Row], known: Container[Id], pattern: str, only_column: int | None = None) -> _Row | None:
    """Return the widest row with a cell that matches the pattern and is not itself an id."""

    def is_header(row: _Row) -> bool:
        columns = [column for column in row.columns_matching(pattern) if only_column in (None, column)]
        return any(row.cells[column] not in known for column in columns)

    return max(filter(is_header, rows), key=lambda row: row.last_column, default=None)


def _refuse_pandas_header(rows: list[_Row]) -> None:
    """Raise ValueError if the first row is 0, 1, ..., which could be ids or pandas' default column names."""
    if len(rows) > 1 and all(cell == str(count) for count, cell in enumerate(rows[0].cells.values())):
        raise ValueError(f"is line {rows[0].line} data, or pandas' header? Head the ids 'id', or pass --column 0.")


def _ticket_columns(header: _Row, id_column: int) -> dict[str, int]:
    """Return the columns of the ticket and its date. Others, such as a name or an address, are not ours to keep."""
    found = {}
    for field, pattern in _TICKET_FIELDS.items():
        candidates = [column for column in header.columns_matching(pattern) if column != id_column]
        with_the_word = [column for column in candidates if field in _normalised(header.cells[column])]
        candidates = with_the_word or candidates
        if len(candidates) > 1:
            raise ValueError(f"line {header.line} has several columns that could be {field!r}. Rename all but one.")
        if candidates:
            found[field] = candidates[0]
    return found


def _normalised(header: str) -> str:
    """Return a header in lower case, with one space between its words."""
    return " ".join(re.sub(r"[_-]", " ", header).casefold().split())
