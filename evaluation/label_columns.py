"""The labels in a table's row, whether the table lists single images or frames of recordings."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence

from ..edge.core.errors import HanetError, listing
from .tables import Table, TableRow, key

_LABEL = ("label", "class", "findingclass", "finding", "diagnosis")
_PERHAPS_LABEL = (
    *("classname", "target", "category", "grade", "choice", "labels", "choices", "findings"),
    *("type", "lesiontype", "event"),
)
YES = ("1", "1.0", "1,0", "true", "yes", "y", "x")
NO = ("0", "0.0", "0,0", "false", "no", "n")
_MARKS = {*YES, *NO, ""}
_PLACE_OR_VIEW = re.compile(
    "mouth|o?esophagus|stomach|duodenum|jejunum|ileum|ca?ecum|colon|rectum|(small|large)(intestine|bowel)"
    "|zline|pylorus|ampulla(ofvater)?|ileoca?ecalvalve|bubbles|dirt|debris|(no|good|poor|reduced(mucosal)?)view"
)
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|(annotation|frame|image|lesion|row|task)?(id|index|number)|annotator|reader|reviewed|checked"
    "|fold|split|(is)?(train|val|valid|test)|sex|gender|(is)?(fe)?male"
)
# A slash beside a single letter is an abbreviation's: N/A, w/o.
_SEPARATOR = re.compile(r"[,;|&\n]|\+(?=\s*\w)|\sand\s|(?<=\w\w)\s*/\s*(?=\w\w)", re.IGNORECASE)
_DENIAL = re.compile(r"\b(no|non|not|neither|without|negative for|free of)\b", re.IGNORECASE)


def _listed_texts(cell: str) -> list[str]:
    """The items of its lists, as in `['Ulcer']` or Label Studio's `{"choices": ["Ulcer"]}`."""

    def items(value: object) -> list[str]:
        if isinstance(value, dict):
            return [text for each in value.values() if isinstance(each, list | dict) for text in items(each)]
        return [text for each in value for text in items(each)] if isinstance(value, list) else [str(value)]

    try:
        return items(json.loads(cell))
    except (ValueError, RecursionError):
        return [part.strip(" '\"") for part in _SEPARATOR.split(cell.strip("[]{}"))]


def _clause_labels(clause: str, known: Collection[str]) -> list[str]:
    """A denial, as in `polyp, no erosion/ulcer`, reaches to the end of its clause."""
    if key(clause) in known:
        return [clause]
    if not (denial := _DENIAL.search(clause)):
        return _SEPARATOR.split(clause)
    *before, begun = _SEPARATOR.split(clause[: denial.start()])
    denied = begun + clause[denial.start() :]
    if unclear := [part.strip() for part in denied.split(",")[1:] if key(part) in known]:
        raise HanetError(f"the label {clause!r} may or may not deny {unclear[0]!r}: put `;` or `no` before that")
    return [*before, denied]


def split_labels(cell: str, known: Collection[str] = ()) -> tuple[str, ...]:
    """A known label is never split."""
    if cell.startswith(("[", "{")):
        parts = _listed_texts(cell)
    else:
        clauses = [cell] if key(cell) in known else re.split("[;|\n]", cell)
        parts = [label for clause in clauses for label in _clause_labels(clause, known)]
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def column_by_contents(table: Table, role: str, fit: Mapping[int, int], notes: list[str]) -> int | None:
    """The one column that fits best. Two that say the same count as one."""
    found = [column for column in fit if 0 < fit[column] == max(fit.values())]
    if len(found) > 1 and len({tuple(key(row[column]) for row in table.rows) for column in found}) > 1:
        names = listing([repr(table.header[column]) for column in found])
        raise HanetError(f"{table.name} has {role}s in the columns {names}: choose one with --{role}-column")
    if found:
        notes.append(
            f"The {role}s of {table.name} are taken from the column {table.header[found[0]]!r}; "
            f"--{role}-column names another."
        )
    return next(iter(found), None)


class LabelColumns:
    """One column of labels, or a column of 0 and 1 for each label."""

    def __init__(
        self,
        table: Table,
        known: Mapping[str, str],
        taken: Collection[int | None],
        given: str | None = None,
        normal: Sequence[str] = (),
    ) -> None:
        """`known` gives labels' kinds by their keys. `given` and `normal` are --label-column and --normal."""
        self._table, self._known = table, known
        self._split = functools.cache(lambda cell: split_labels(cell, known))
        self._key = functools.cache(key)
        self.notes: list[str] = []
        self._one_hot: dict[int, str] = {}
        self.unread: str | None = None
        """What to do about columns of 0 and 1, if there are no labels but those and their headings are unknown."""
        self._column = table.column(_LABEL, "--label-column", given)
        if self._column is None:
            self._find(taken)
        elif self._is_headed_by_a_label(self._column):
            self._one_hot, self._column = {self._column: self._heading(self._column)}, None
        self.columns = list(self._one_hot) if self._column is None else [self._column]
        self.is_one_hot = bool(self._one_hot)
        self._deciding = [column for column, name in self._one_hot.items() if key(name) in known]
        headings = {key(name) for name in self._one_hot.values()}
        self._has_normal = any(known.get(name) == "normal" for name in headings)
        normal = normal or ["normal"] * (not self._has_normal)
        self._all_zero = [name for name in normal if key(name) not in headings][:1]
        if len(headings) == 1 and not self._all_zero:  # A lone `normal` column says only what the others are not.
            self._all_zero = [f"not {name}" for name in self._one_hot.values()]

    def _cells(self, column: int) -> set[str]:
        return {row[column] for row in self._table.rows}

    def _holds_marks(self, column: int) -> bool:
        return all(row[column].lower() in _MARKS for row in self._table.rows)

    def _is_known(self, label: str) -> bool:
        """Not `N`, which is more often "no" or a number than CrohnIPI's normal."""
        return self._key(label) in self._known and self._key(label) != "n"

    def _is_headed_by_a_label(self, column: int) -> bool:
        """Unless its own values were named, as in --ulcer 1."""
        return self._is_known(self._heading(column)) and self._holds_marks(column) and not self._kinds(column)

    def _kinds(self, column: int) -> int:
        """How many kinds of known label it holds."""
        labels = [
            label for cell in self._cells(column) for label in self._split(cell) if self._key(label) in self._known
        ]
        return len({self._known[self._key(label)] for label in labels}) if any(map(self._is_known, labels)) else 0

    def _heading(self, column: int) -> str:
        """`ulcer` for `is_ulcer` or `Ulcer?`."""
        bare = re.sub(r"^(is|has)[-_ ]?|\?$", "", name := self._table.header[column], flags=re.IGNORECASE)
        return bare if key(bare) in self._known and key(name) not in self._known else name

    def _find(self, taken: Collection[int | None]) -> None:
        table = self._table
        free = [column for column in range(len(table.header)) if column not in taken]
        likely = table.column(_PERHAPS_LABEL, "--label-column")
        named = [column for column in free if self._is_known(self._heading(column))]
        marked = [
            column
            for column in free
            if self._holds_marks(column)
            and (
                column in named or (any(self._cells(column)) and not _BOOKKEEPING.fullmatch(key(table.header[column])))
            )
        ]
        if named and (likely is None or not self._kinds(likely)):
            for column in named:
                if odd := [f"row {r.number} ({r[column]!r})" for r in table.rows if r[column].lower() not in _MARKS]:
                    raise HanetError(
                        f"{table.name}: the column {table.header[column]!r} must hold 0 or 1, and does not in "
                        f"{listing(odd)}"
                    )
            self._one_hot = {column: self._heading(column) for column in marked}
            return
        # The usual heading decides between equals, and where no column holds a known label.
        fit = {column: 2 * self._kinds(column) + (column == likely) for column in free}
        self._column = column_by_contents(table, "label", fit, self.notes)
        if self._column is None and marked:
            self.unread = (
                f"{table.name} has 0 and 1 under {listing([repr(table.header[column]) for column in marked])}, and no "
                "known label. Name the heading that counts with --ulcer, or add a `label` column"
            )

    def __str__(self) -> str:
        return "one-hot: " * self.is_one_hot + ", ".join(self._table.header[column] for column in self.columns)

    def _is_finding(self, label: str) -> bool:
        return self._key(label) in self._known or not _PLACE_OR_VIEW.fullmatch(self._key(label))

    def of(self, row: TableRow) -> tuple[str, ...]:
        """A place or a view, such as `stomach`, is a label only as a class beside normal, and where it stands alone."""
        marked = [name for column, name in self._one_hot.items() if row[column].lower() in YES]
        labels = tuple(marked) or self._split(row[self._column])
        if findings := tuple(filter(self._is_finding, labels)):
            return findings
        if self._one_hot and self._all_zero and all(row[column].lower() in NO for column in self._deciding):
            return tuple(self._all_zero)
        return labels if self._has_normal or not self._one_hot else ()
