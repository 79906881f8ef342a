"""Label cells: blank, one value, or several values joined by a separator."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from ...text import normalize_label
from .formats import LIST_SEPARATOR
from .table import SPREADSHEET_ERROR

_DEFINITE_SEPARATORS = (";", "|", "\n")
_POSSIBLE_SEPARATORS = (",", "/")
"""These also occur inside single values."""
_INDIVISIBLE = r"\([^()]*\)|&#?\w+;|(?<=\d)[/,](?=\d)|(?i:\bn/a\b|\bw/)"
"""Parentheses, HTML entities, fractions, decimal commas, `N/A`, `w/` and `w/o`."""
_LIST_LITERAL = re.compile(r"""\[\s*((['"]).*\2|)\s*\]""", re.DOTALL)
_QUOTED_ITEM = re.compile(r"""(['"])(.*?)\1(?=\s*[,\]]|\s+['"])""", re.DOTALL)
"""A list of strings as pandas or JSON writes it to a text cell."""


@cache
def _compile_separators(separators: tuple[str, ...]) -> re.Pattern[str]:
    alternatives = map(re.escape, sorted((LIST_SEPARATOR, *filter(None, separators)), key=len, reverse=True))
    return re.compile(f"{_INDIVISIBLE}|({'|'.join(alternatives)})")


def split_cell(cell: str, separators: Sequence[str], blank_values: Collection[str] = ()) -> tuple[str, ...]:
    """Return the distinct values of `cell`, without spreadsheet errors and the normalized `blank_values`."""
    if SPREADSHEET_ERROR.fullmatch(cell) or normalize_label(cell) in blank_values:
        return ()
    if _LIST_LITERAL.fullmatch(cell):
        cell = LIST_SEPARATOR.join(match[2] for match in _QUOTED_ITEM.finditer(cell))
    marked = _compile_separators(tuple(separators)).sub(lambda match: LIST_SEPARATOR if match[1] else match[0], cell)
    values = {normalize_label(part): part.strip() for part in marked.split(LIST_SEPARATOR)}
    return tuple(value for key, value in values.items() if key and key not in blank_values)


def detect_separators(cells: Iterable[str], is_object: bool = False) -> list[str]:
    """Return the separators that join several values in the `cells` of a column.

    A comma or a slash counts only if its parts are values elsewhere in the column: `Black/White` beside `Black`,
    but not a lone `Spring/Summer`. In the object column, where `Shoes|Boots` may be a path in a taxonomy, every
    separator needs parts that fill a cell alone.
    """
    separators: list[str] = []
    distinct_cells = set(cells)
    for separator in (*_DEFINITE_SEPARATORS, *_POSSIBLE_SEPARATORS):
        if not any(separator in cell for cell in distinct_cells):
            continue
        values = {normalize_label(value) for cell in distinct_cells for value in split_cell(cell, separators)}
        parts = {value: split_cell(value, [separator]) for value in values}
        counts = Counter(part for value_parts in parts.values() if len(value_parts) > 1 for part in value_parts)
        support = sum(
            count if part in values else 0.75 * count * (count > 1 and not is_object) for part, count in counts.items()
        )
        if is_object:
            is_separator = bool(counts) and support >= 0.75 * counts.total()
        elif separator in _DEFINITE_SEPARATORS:
            is_separator = any(split_cell(cell, [separator]) != split_cell(cell, []) for cell in distinct_cells)
        else:
            is_separator = bool(counts) and support >= 0.5 * counts.total()
        separators += [separator] * is_separator
    return separators


def find_unsplit_values(values: Iterable[str]) -> list[str]:
    """Return the values that a separator would divide, if their column had it."""
    return [value for value in values if len(split_cell(value, _DEFINITE_SEPARATORS + _POSSIBLE_SEPARATORS)) > 1]
