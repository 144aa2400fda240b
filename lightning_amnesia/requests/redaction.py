"""Keeping other people's names, and control characters, out of the free text on one person's certificate."""

import re
import unicodedata
from itertools import chain, takewhile

from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.manifest import Entry
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_DATE = re.compile(rf"\b\d\d?\.? {_MONTH}(?:,? \d{{4}})?|\b{_MONTH} \d\d?\b(?:, \d{{4}})?|\d+(?::\d\d)+", re.IGNORECASE)
_LONE_NUMBER = re.compile(r"(?<![\w./-])\d+(?![\w/-]|\.\d)")
_CLAUSE_START = re.compile(r"(?=[,:] )|(?<=failed)(?= with )")
_ONLY_WORDS = re.compile(r"([A-Za-z ,`_-]|(?<=\w)'(?=[st] ))*")  # no digit and no quotation


class Redactor:
    """Decides which free text may be shown to the person whose ids and group labels are `own_names`."""

    def __init__(self, store: DeltaStore, receipts: list[Receipt], own_names: set[Id]) -> None:
        self.registry = store.registry
        self.own_names = own_names
        records: list[Subject | Entry] = [*(receipt.subject for receipt in receipts), *store.manifest.entries]
        self.requested_names = [name for record in records for name in record.groups or record.samples]

    def text(self, text: str, is_date: bool = False) -> str:
        """Return the text, or a placeholder if it names another person."""
        return "(withheld, since it names someone else)" if self._names_another(text, is_date) else text

    def note(self, record: Subject | Entry) -> str | None:
        """Return a record's note, or None if the record covers other people too.

        Free text can refer to people in ways that we cannot see, so a note that was written for several is never shown.
        """
        names = [*record.samples, *record.groups]
        if isinstance(record, Subject):
            names += [*record.absent_samples, *record.absent_groups]
        return self.text(record.note) if record.note and self.own_names.issuperset(names) else None

    def reason(self, reason: str) -> str:
        """Return the start of the reason why a check was not measured, up to any clause with a number or quotation.

        The reason may be an error's message, which can quote anybody's data.
        """
        clauses = _CLAUSE_START.split(reason.partition(". ")[0])
        start = "".join(takewhile(_ONLY_WORDS.fullmatch, clauses))
        return start if start and not self._names_another(start) else "it could not be measured"

    def _names_another(self, text: str, is_date: bool = False) -> bool:
        """Return whether the text has another person's name, outside any date."""
        text = _DATE.sub(" ", re.sub(r"\s", " ", without_control_characters(text)))
        return (not is_date and self._has_other_number(text)) or self._has_other_word(text)

    def _has_other_number(self, text: str) -> bool:
        """A number counts as a name only if a request named it, and it stands by itself."""
        others = {str(name) for name in self.requested_names if name not in self.own_names}
        return not others.isdisjoint(_LONE_NUMBER.findall(text))

    def _has_other_word(self, text: str) -> bool:
        words = _words(text)
        for name in self.own_names:  # another name may be a part of the person's own
            if not str(name).isdecimal() and (own := _words(str(name))):
                words = re.sub(_whole_word_pattern(own), "|", words)
        for name in chain(self.registry.groups, self.registry.keys, self.requested_names):
            if isinstance(name, str) and not name.isdecimal() and name not in self.own_names:
                other = _words(name)
                if other and other in words and re.search(_whole_word_pattern(other), words):
                    return True
        return False


def without_control_characters(text: str) -> str:
    """Return the text without control characters, such as those that reverse its direction. Line breaks stay."""
    lines = text.replace("\t", " ").splitlines()
    return "\n".join("".join(letter for letter in line if unicodedata.category(letter)[0] != "C") for line in lines)


def _words(text: str) -> str:
    """Return the text's words in lower case and one Unicode form, with a space between them."""
    normalised = unicodedata.normalize("NFKC", without_control_characters(text)).casefold()
    return " ".join(re.findall(r"[^\W_]+", normalised))


def _whole_word_pattern(name: str) -> str:
    """Return a pattern for the name with no Latin letter or digit beside it. Some scripts put no spaces in between."""
    return rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])"
