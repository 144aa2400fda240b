"""Ids as operators type them and as spreadsheets save them.

The ids are below the header that names them, or else they are the file's only column. Where a file can be read in two
ways, the operator is asked.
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
_WHOLE = re.compile(r"'?([+-]?\d{1,30})(?:[.,]0{1,2})?", re.ASCII)  # 17, and a spreadsheet's 17.0 or '17
_SAMPLES = r"samples? ?(ids?|index|key)?"
_GROUPS = r"(groups?|persons?|people|users?|customers?|tenants?) ?(ids?|label|key)?"
_ANY_IDS = rf"{_SAMPLES}|{_GROUPS}|(\w+ )?(ids?|index|key)"
_NUMBERS = r"(.* |sample|customer|user|person)?(idx|no|nr|number)|row|position|u?uid|.*(account|row)id"


class _Row(NamedTuple):
    line: int
    cells: dict[int, str]  # the filled ones, by column from 0
    length: int = 1  # with the empty ones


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
    path: Path,
    known: Container[Id],
    column: str | None = None,
    *,
    of_groups: bool = False,
    has_groups: bool = False,
    unknown_too: bool = False,
) -> list[Id]:
    """The ids of samples, or the labels `of_groups`. `has_groups` says whether the store has any."""
    try:
        rows = _table(read_text(path), known, column, of_groups)
        if found := _header(rows, known, column, of_groups):
            header, place = found
            if not column:
                _confirm(header, place, rows, known, of_groups, has_groups)
            rows = _below(header, place, rows, known, column)
        elif rows:
            place = _only_column(rows, column)
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from error
    if not rows:
        raise RequestError(f"{path} holds no ids. Put one on each line.")
    for line, cells, _ in rows:
        if place not in cells:
            raise RequestError(f"{path}, line {line}: the id is missing. Fill it in, or remove the row.")
        if not unknown_too and not _knows(cells[place], known):
            raise RequestError(
                f"{path}, line {line}: the store knows no {'group' if of_groups else 'sample'} {cells[place][:80]!r}. "
                "Write ids as plain numbers or text, in training's letter case and Unicode form. If this is a header "
                "or a title, name the id column with --column. If it was never in the data, pass --record-unknown."
            )
    return [typed(row.cells[place], known) for row in rows]


def _table(text: str, known: Container[Id], column: str | None, of_groups: bool) -> list[_Row]:
    lines = [_Row(number, {0: line.strip()}) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not column and all(line.cells[0] in known for line in lines):  # ids may themselves hold commas
        return lines

    def rank(separator: str) -> tuple[bool, int]:
        rows = _rows(text, separator, strict=False)
        return bool(_header(rows, known, column, of_groups)), sum(row.length > 1 for row in rows)

    separator = max([each for each in ",;\t|" if each in text] or [","], key=rank)
    rows = _rows(text, separator, strict=True)
    for line, cells, _ in rows:
        quoted = (piece for cell in cells.values() for part in cell.split("\n")[1:] for piece in part.split(separator))
        if any(_knows(piece.strip(), known) for piece in quoted):
            raise ValueError(f"a quotation that opens on line {line} runs over a line with an id. Correct it.")
    values = list(rows[0].cells.values()) if len(rows) == 1 and not column else []
    if text.strip() == ", ".join(values) and not {"0", "1"} & set(values):  # typed, as "17, 42"; 0 and 1 may be flags
        return [_Row(rows[0].line, {0: value}) for value in values]
    return rows


def _rows(text: str, separator: str, strict: bool) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    rows, line = [], 1
    try:
        for cells in reader:
            filled = {place: cell.strip() for place, cell in enumerate(cells) if cell.strip()}
            if filled and not re.fullmatch(r"sep=.?", cells[0].strip()):
                rows.append(_Row(line, filled, len(cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray or unclosed quotation mark ({error}). Correct it.") from error
    return rows


def _header(rows: list[_Row], known: Container[Id], column: str | None, of_groups: bool) -> tuple[_Row, int] | None:
    """The row that names the id column, and that column. A title may name it too: the fullest such row counts."""
    number, header, place = _number(column), None, 0
    last_wide_line = max((row.line for row in rows if len(row.cells) > 1), default=0)
    for row in rows:
        if header and _knows(row.cells.get(place), known):
            break
        if column and number is None:
            places = _named(row, re.escape(_plain(column)))
        else:
            no_choice = column or row.line > last_wide_line
            named = _named(row, _ANY_IDS if no_choice else f"ids?|{_GROUPS if of_groups else _SAMPLES}")
            places = [place for place in named if row.cells[place] not in known and number in (None, place)]
        if places and (not header or len(row.cells) > len(header.cells)):
            header, place = row, places[0]
    return (header, place) if header else None


def _confirm(
    header: _Row, place: int, rows: list[_Row], known: Container[Id], of_groups: bool, has_groups: bool
) -> None:
    """Refuse a column that was found without --column and may hold something else."""
    rivals = f"{_ANY_IDS}|{_NUMBERS}" if _named(header, "ids?") else _GROUPS if of_groups else _SAMPLES
    if len(places := _named(header, rivals)) > 1:
        names = listed(header.cells[place] for place in places)
        raise ValueError(f"line {header.line} has several id columns, {names}. Which is meant? Use --column.")
    name, of_samples = header.cells[place], place in _named(header, f"{_SAMPLES}|(row )?(index|key)|row id")
    if not _named(header, "ids?") and (of_samples if of_groups else has_groups and not of_samples):
        raise ValueError(
            f"does {name!r} name samples or groups? Use --ids-file for samples or --groups-file for groups, and "
            "confirm it with --column."
        )
    anywhere = any(cell in known for row in rows for cell in row.cells.values())
    if anywhere and not any(_knows(row.cells.get(place), known) for row in rows):
        raise ValueError(f"it has several columns, and the ids that the store knows are not in {name!r}. Use --column.")


def _below(header: _Row, place: int, rows: list[_Row], known: Container[Id], column: str | None) -> list[_Row]:
    if column and _number(column) is None and len(_named(header, re.escape(_plain(column)))) > 1:
        raise ValueError(f"line {header.line} has several id columns headed {column!r}. Give --column a number.")
    for line, cells, _ in rows:
        if line < header.line and _knows(cells.get(place), known):
            raise ValueError(f"line {line} has an id above the header on line {header.line}. Move it, or remove it.")
        if line > header.line and max(cells) >= header.length:
            raise ValueError(f"line {line} has more cells than the header. Quote its text, and write 1234 for 1,234.")
    repeated = None if _knows(header.cells[place], known) else header.cells  # as in files that were joined
    return [row for row in rows if row.line > header.line and row.cells != repeated]


def _only_column(rows: list[_Row], column: str | None) -> int:
    """Of a file without a header: the column that is filled, or the one given by number."""
    first, number = list(rows[0].cells.values()), _number(column)
    if column and number is None:
        raise ValueError(f"no column is headed {column!r}. Its first row has {listed(first)}.")
    place, *others = {place for row in rows for place in row.cells} if number is None else {number}
    if others:
        raise ValueError(
            f"it has several columns, starting with {listed(first)}, and none is headed 'id'. Name the id column with "
            "--column, or put one id on each line, without thousands separators."
        )
    if len(rows) > 1 and (rows[0].cells.get(place) == "0" or first == [str(n) for n in range(len(first))]):
        raise ValueError(
            f"is line {rows[0].line} data, or the header that pandas gives unnamed columns? Head the id column 'id', "
            "or pass --column 0 if 0 is its header."
        )
    return place


def _number(column: str | None) -> int | None:
    """--column counts from 1, so "0" is a header."""
    return int(column) - 1 if column and column.isdecimal() and int(column) else None


def _knows(cell: str | None, known: Container[Id]) -> bool:
    return cell is not None and typed(cell, known) in known


def _plain(header: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", header).casefold().split())


def _named(row: _Row, pattern: str) -> list[int]:
    return [place for place, cell in row.cells.items() if re.fullmatch(pattern, _plain(cell))]
