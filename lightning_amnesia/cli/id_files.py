"""Ids as operators type them and as spreadsheets save them. A line that might be an id is never passed over."""

import csv
import io
import re
from collections.abc import Container
from pathlib import Path

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.registry import Id, listed

MAX_BYTES = 64 << 20
_SEPARATORS = ",;\t|"
_HEADERS = (re.compile(r"samples?( ?ids?)?"), re.compile(r"ids?"))
_OTHER_HEADER = re.compile(r"(\w+ )?(ids?|index|key)")  # only alone: beside others, it may number tickets or users
_WHOLE = re.compile(r"'?([+-]?\d{1,30})(?:[.,]0{1,2})?", re.ASCII)  # 17, and a spreadsheet's 17.0 or '17
_GROUPED = re.compile(r"\d{1,3}([,.\s']\d{3})+")
Row = tuple[int, list[str]]  # (line number, cells)


def typed(text: str, known: Container[Id]) -> Id:
    """The id that a piece of text stands for: the string or the integer, whichever the store knows."""
    whole = _WHOLE.fullmatch(text)
    number = int(whole[1]) if whole else None
    if number is not None and number in known and text in known:
        raise RequestError(f"{text} is ambiguous: the store knows it both as a number and as a string. Use Python.")
    return text if number is None or text in known else number


def read_ids(path: Path, known: Container[Id], column: str | None = None) -> list[Id]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Keep only the id column.")
        text = path.read_text(encoding="utf-8-sig")
        cells = _id_cells(text, known, column)
    except OSError as error:
        raise RequestError(f"Could not read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (csv.Error, ValueError) as error:
        raise RequestError(f"{path}: {error}") from error
    if not cells:
        raise RequestError(f"{path} holds no ids. Put one on each line.")
    for line, cell in cells:
        if typed(cell, known) not in known:
            raise RequestError(f"{path}, line {line}: {_why_unknown(cell, known, first=line == cells[0][0])}")
    return [typed(cell, known) for _, cell in cells]


def _why_unknown(cell: str, known: Container[Id], first: bool) -> str:
    if not cell:
        return "the id is missing. Fill it in, or remove the row."
    problem = f"the store knows no sample {listed([cell])}."
    if _GROUPED.fullmatch(cell) or re.fullmatch(r"[\d.,]+[eE]\+?\d+", cell):
        return f"{problem} Format the column as plain numbers or text, without separators or exponents."
    if near := [form for form in (cell.lower(), cell.upper()) if form in known]:
        return f"{problem} It knows {near[0]!r}, but letter case tells ids apart: correct it if that one is meant."
    return f"{problem} If this is a header or a title, name the id column with --column." if first else problem


def _rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not re.fullmatch(r"sep=.?", cells[0])]


def _id_cells(text: str, known: Container[Id], column: str | None) -> list[tuple[int, str]]:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if column is None and all(line in known for _, line in lines):  # ids may themselves hold commas
        return lines
    tables = [_rows(text, separator) for separator in _SEPARATORS if separator in text] or [_rows(text, ",")]
    tables.sort(key=lambda rows: -sum(len(cells) > 1 for _, cells in rows))
    for rows in tables:
        if header := _find_header(rows, known, column):
            return _below(rows, *header)
    rows = tables[0]
    if column is not None:
        if not column.isdecimal() or int(column) < 1:
            raise ValueError(f"no column is headed {column!r}. Its first row has {listed(rows[0][1] if rows else [])}.")
        return [(line, cells[int(column) - 1] if len(cells) >= int(column) else "") for line, cells in rows]
    filled = {place for _, cells in rows for place, cell in enumerate(cells) if cell}
    if len(filled) > 1 and (len(rows) > 1 or _GROUPED.fullmatch(lines[0][1])):
        raise ValueError(
            f"it has several columns, starting with {listed(rows[0][1])}, and none is headed 'id'. Name the id "
            "column with --column, or put one id on each line, without thousands separators."
        )
    return [(line, cell) for line, cells in rows for cell in cells if cell]


def _plain(header: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", header).casefold().split())


def _find_header(rows: list[Row], known: Container[Id], column: str | None) -> tuple[int, int] | None:
    """(row, column) of the id column's header. Titles may stand above it, but no line of ids."""
    patterns: list[re.Pattern[str]] = list(_HEADERS) if column is None else [re.compile(re.escape(_plain(column)))]
    if column is None and all(sum(map(bool, cells)) == 1 for _, cells in rows):
        patterns.append(_OTHER_HEADER)
    found = None
    for number, (line, cells) in enumerate(rows):
        filled = [cell for cell in cells if cell]
        if (found and typed(_cell(cells, found[1]), known) in known) or all(typed(c, known) in known for c in filled):
            break
        for pattern in patterns if not found or len(filled) > sum(map(bool, rows[found[0]][1])) else ():
            places = [
                place for place, cell in enumerate(cells) if pattern.fullmatch(_plain(cell)) and cell not in known
            ]
            if len(places) > 1:
                raise ValueError(
                    f"line {line} has several id columns, {listed(cells[p] for p in places)}. Use --column."
                )
            if places:
                found = number, places[0]
                break
    return found


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _below(rows: list[Row], number: int, place: int) -> list[tuple[int, str]]:
    header = rows[number][1]
    for line, cells in rows[number + 1 :]:
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header. Quote its text, and write 1234 for 1,234.")
    return [(line, _cell(cells, place)) for line, cells in rows[number + 1 :] if cells != header]
