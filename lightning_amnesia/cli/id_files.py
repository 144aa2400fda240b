"""Ids as operators type them and as spreadsheets save them. Where a file can be read in two ways, we ask."""

import csv
import io
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.ids import Id, listed

MAX_BYTES = 64 << 20
_SEPARATORS = ",;\t|"
_SAMPLES = re.compile(r"samples?( ?(ids?|index|key))?")
_GROUPS = re.compile(r"(groups?|persons?|people|users?|customers?|tenants?)( ?(ids?|label|key))?")
_ROWS = re.compile(r"(row )?(index|key)|row id")
_ID = re.compile(r"ids?")
_ANY = re.compile(rf"(\w+ )?(ids?|index|key)|{_SAMPLES.pattern}|{_GROUPS.pattern}")
_RIVAL = re.compile(  # beside a column `id`, these could be the one that is meant
    r"^(sample|customer|user|person) ?(no|nr|number|idx)$"
    r"|^(row|position|u?uid)$|( |^)(idx|no|nr|number)$|(account|row)id$"
)
_WHOLE = re.compile(r"'?([+-]?\d{1,30})(?:[.,]0{1,2})?", re.ASCII)  # 17, and a spreadsheet's 17.0 or '17
_GROUPED = re.compile(r"\d{1,3}([,.\s']\d{3})+")
Row = tuple[int, list[str]]  # (line number, cells)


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
        cells = _Reader(known, column, of_groups, has_groups).id_cells(read_text(path))
    except (csv.Error, ValueError) as error:
        raise RequestError(f"{path}: {error}") from error
    if not cells:
        raise RequestError(f"{path} holds no ids. Put one on each line.")
    for line, cell in cells:
        if typed(cell, known) not in known and not (unknown_too and cell):
            problem = _why_unknown(cell, known, "group" if of_groups else "sample", first=line == cells[0][0])
            raise RequestError(f"{path}, line {line}: {problem}")
    return [typed(cell, known) for _, cell in cells]


def _why_unknown(cell: str, known: Container[Id], noun: str, first: bool) -> str:
    if not cell:
        return "the id is missing. Fill it in, or remove the row."
    problem = f"the store knows no {noun} {listed([cell])}."
    if _GROUPED.fullmatch(cell) or re.fullmatch(r"[\d.,]+[eE]\+?\d+", cell):
        return f"{problem} Format the column as plain numbers or text, without separators or exponents."
    if any(form in known for form in (cell.lower(), cell.upper(), cell.title())):
        return f"{problem} It knows one in another letter case, which tells ids apart: correct it if that one is meant."
    if first:
        problem += " If this is a header or a title, name the id column with --column."
    return f"{problem} If it was never in the data, pass --record-unknown."


def _plain(header: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", header).casefold().split())


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _is_pandas_header(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and filled == [str(number) for number in range(len(filled))]


def _rows(text: str, separator: str, strict: bool) -> list[Row]:
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray or unclosed quotation mark ({error}). Correct it.") from error
    return [(line, cells) for line, cells in rows if any(cells) and not re.fullmatch(r"sep=.?", cells[0])]


@dataclass
class _Reader:
    known: Container[Id]
    column: str | None
    of_groups: bool
    has_groups: bool

    def id_cells(self, text: str) -> list[tuple[int, str]]:
        lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if self.column is None and all(line in self.known for _, line in lines):  # ids may themselves hold commas
            return self._unheaded(lines)
        tables = {each: _rows(text, each, False) for each in _SEPARATORS if each in text} or {
            ",": _rows(text, ",", False)
        }
        order = sorted(tables, key=lambda each: -sum(len(cells) > 1 for _, cells in tables[each]))
        separator, header = next(((each, at) for each in order if (at := self._header(tables[each]))), (order[0], None))
        rows = _rows(text, separator, strict=True)
        self._refuse_swallowed_lines(rows, separator)
        if header:
            return self._below(rows, *header)
        if self.column is not None and self._number is None:
            raise ValueError(
                f"no column is headed {self.column!r}. Its first row has {listed(rows[0][1] if rows else [])}."
            )
        filled = {place for _, cells in rows for place, cell in enumerate(cells) if cell}
        if self._number is not None and len(rows) > 1 and _is_pandas_header(rows[0][1]):
            raise ValueError(
                f"is line {rows[0][0]} data, or the header that pandas gives unnamed columns? Head the id column 'id'."
            )
        if self._number is not None or len(filled) == 1:
            place = min(filled) if self._number is None else self._number
            return self._unheaded([(line, _cell(cells, place)) for line, cells in rows])
        if rows and (len(rows) > 1 or not self._is_a_typed_list(lines[0][1], rows[0][1])):
            raise ValueError(
                f"it has several columns, starting with {listed(rows[0][1])}, and none is headed 'id'. Name the id "
                "column with --column, or put one id on each line, without thousands separators."
            )
        return [(line, cell) for line, cells in rows for cell in cells]

    @property
    def _number(self) -> int | None:
        """The column's place, if it is given by number. Numbers count from 1, so "0" is a header."""
        return int(self.column) - 1 if self.column and self.column.isdecimal() and int(self.column) else None

    def _knows(self, cell: str) -> bool:
        return typed(cell, self.known) in self.known

    def _is_a_typed_list(self, line: str, cells: list[str]) -> bool:
        """As in "17, 42". A program writes "17,0", and its second cell may be a flag or a decimal."""
        return line == ", ".join(cells) and not {"0", "1", ""}.intersection(cells)

    def _unheaded(self, cells: list[tuple[int, str]]) -> list[tuple[int, str]]:
        if len(cells) > 1 and cells[0][1] == "0":
            raise ValueError(
                f"is the 0 on line {cells[0][0]} an id, or the header that pandas gives a Series? If it is a header, "
                "pass --column 0. If it is an id, head the column 'id'."
            )
        return cells

    def _refuse_swallowed_lines(self, rows: list[Row], separator: str) -> None:
        for line, cells in rows:
            inner = (part for cell in cells for part in cell.split("\n")[1:])
            if any(self._knows(piece.strip()) for part in inner for piece in part.split(separator)):
                raise ValueError(f"a quotation that opens on line {line} runs over a line with an id. Correct it.")

    def _header(self, rows: list[Row]) -> tuple[int, int] | None:
        """(row, column) of the id column's header: the widest row before the first id that has one."""
        found = None
        for number, (line, cells) in enumerate(rows):
            if found and self._knows(_cell(cells, found[1])):
                break
            if not found or sum(map(bool, cells)) > sum(map(bool, rows[found[0]][1])):
                lone = sum(map(bool, cells)) == 1 and any(sum(map(bool, other)) > 1 for _, other in rows[number:][:3])
                place = self._place(line, cells, title=lone)
                found = found if place is None else (number, place)
            if not found and all(self._knows(cell) for cell in cells if cell):
                break
        return found

    def _place(self, line: int, cells: list[str], title: bool) -> int | None:
        """Of the id column, if this row is a header. A lone cell above wider rows may be a `title`."""
        names = {place: _plain(cell) for place, cell in enumerate(cells) if cell}
        if self.column is not None and self._number is None:
            likely = places = [place for place, name in names.items() if name == _plain(self.column)]
        else:
            likely = [place for place, name in names.items() if _ANY.fullmatch(name) and cells[place] not in self.known]
            if self._number is not None:
                return self._number if self._number in likely else None
            places = [place for place in likely if (_GROUPS if self.of_groups else _SAMPLES).fullmatch(names[place])]
            if any(_ID.fullmatch(names[place]) for place in likely):
                places = [place for place, name in names.items() if place in likely or _RIVAL.search(name)]
            if any(cell in self.known and not cell.isdecimal() for cell in cells):  # a row of data
                return None
        if len(places) > 1:
            raise ValueError(
                f"line {line} has several id columns, {listed(cells[p] for p in places)}. Which is meant? Use --column."
            )
        if places or not likely or title or len(names) > 1:
            return places[0] if places else None
        name = names[likely[0]]
        of_samples = bool(_SAMPLES.fullmatch(name) or _ROWS.fullmatch(name))
        if of_samples if self.of_groups else self.has_groups and not of_samples:
            raise ValueError(
                f"does {cells[likely[0]]!r} name samples or groups? Use --ids-file for samples or --groups-file for "
                "groups, and confirm it with --column."
            )
        return likely[0]

    def _below(self, rows: list[Row], number: int, place: int) -> list[tuple[int, str]]:
        first, header = rows[number]
        for line, cells in rows[:number]:
            if self._knows(_cell(cells, place)):
                raise ValueError(
                    f"line {line} has an id above the header on line {first}. Move it below, or remove it."
                )
        for line, cells in rows[number + 1 :]:
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header. Quote its text, and write 1234 for 1,234."
                )
        repeats = not self._knows(header[place])  # as in files that were joined
        return [(line, _cell(cells, place)) for line, cells in rows[number + 1 :] if cells != header or not repeats]
