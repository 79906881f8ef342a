"""Cells as text. A label cell is blank, one value, or several values joined by a separator."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from ...images.embedded import EmbeddedImage
from ...text import NumberCell, normalize_label
from .table import SPREADSHEET_ERROR, remove_invisible_characters

LIST_SEPARATOR = "\x1f"
"""Joins the items of a Parquet list cell."""

_DEFINITE_SEPARATORS = (";", "|", "\n")
_POSSIBLE_SEPARATORS = (",", "/")
"""These also occur inside single values."""
_INDIVISIBLE = r"\\,|\([^()]*\)|&#?\w+;|(?<=\d)[/,](?=\d)|(?i:\bn/a\b|\bw/)"
"""WooCommerce's escaped comma, parentheses, HTML entities, fractions, decimal commas, `N/A`, `w/` and `w/o`."""
_LIST_LITERAL = re.compile(r"""\[\s*((['"]).*\2|)\s*\]""", re.DOTALL)
_QUOTED_ITEM = re.compile(r"""(['"])(.*?)\1(?=\s*[,\]]|\s+['"])""", re.DOTALL)
"""A list of strings as pandas or JSON writes it to a text cell."""
_MIN_ATTR_SUPPORT = 0.5
_MIN_OBJECT_SUPPORT = 0.75
"""The fraction of a separator's parts that must be values elsewhere in the column."""
_REPEATED_PART_WEIGHT = 0.75
"""The support from an attribute that is never an entire value, but is a part of several."""


class EmbeddedCell(str):
    """A cell that holds an image file. Its text is the name that the table gives that file, if any."""

    image: EmbeddedImage

    @classmethod
    def create(cls, name: str, image: EmbeddedImage) -> "EmbeddedCell":
        cell = cls(name)
        cell.image = image
        return cell


def format_cell(value: object) -> str:
    if isinstance(value, str):
        return _clean_text(value)
    if isinstance(value, float):  # A spreadsheet keeps 15 digits. A longer integer gets an exponent, as it does there.
        return "" if math.isnan(value) else NumberCell(f"{value:.15g}")
    if isinstance(value, int) and not isinstance(value, bool):
        return NumberCell(value)
    if isinstance(value, list):
        return LIST_SEPARATOR.join(filter(None, map(format_cell, value)))
    if isinstance(value, bytes):
        return _clean_text(value.decode(errors="replace"))
    return "" if value is None else str(value)


def _clean_text(text: str) -> str:
    return (text if text.isprintable() else remove_invisible_characters(text)).strip()


@cache
def _compile_separators(separators: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted((LIST_SEPARATOR, *filter(None, separators)), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first))
    return re.compile(f"{_INDIVISIBLE}|({alternatives})")


def _mark_separator(match: re.Match[str]) -> str:
    """Return `LIST_SEPARATOR` for a separator, and indivisible text unchanged."""
    return LIST_SEPARATOR if match[1] else match[0]


def split_cell(cell: str, separators: Sequence[str], blank_values: Collection[str] = ()) -> tuple[str, ...]:
    """Return the distinct values of `cell`, without spreadsheet errors and the normalized `blank_values`."""
    if SPREADSHEET_ERROR.fullmatch(cell) or normalize_label(cell) in blank_values:
        return ()
    if _LIST_LITERAL.fullmatch(cell):
        cell = LIST_SEPARATOR.join(match[2] for match in _QUOTED_ITEM.finditer(cell))
    marked = _compile_separators(tuple(separators)).sub(_mark_separator, cell)
    parts = marked.replace("\\,", ",").split(LIST_SEPARATOR)
    values = {normalize_label(part): part.strip() for part in parts}
    return tuple(value for key, value in values.items() if key and key not in blank_values)


def keep_deepest_category(cell: str) -> str:
    """Return `Clothing > Hoodies` for `Clothing, Clothing > Hoodies, Sale`; a cell with several such paths as it is."""
    if ">" not in cell or "," not in cell:
        return cell
    paths = sorted((path.strip() for path in re.split(r"(?<!\\),", cell)), key=len)
    nested_paths = [path for path in paths if ">" in path]
    deepest = nested_paths[-1]
    is_only_path = all(deepest.startswith(f"{path} >") for path in nested_paths[:-1])
    has_parent = any(deepest.startswith(f"{path} >") for path in paths)  # Otherwise the comma may be part of a name.
    return deepest if is_only_path and has_parent else cell


def detect_separators(cells: Iterable[str], is_object: bool = False) -> list[str]:
    """Return the separators that join several values in the `cells` of a column.

    A comma or a slash counts only if its parts are values elsewhere in the column: `Black/White` beside `Black`,
    but not a lone `Spring/Summer`. In the object column, where `Shoes|Boots` may be a path in a taxonomy, every
    separator needs parts that also occur as entire cells.
    """
    separators: list[str] = []
    distinct_cells = set(cells)
    for separator in (*_DEFINITE_SEPARATORS, *_POSSIBLE_SEPARATORS):
        if not any(separator in cell for cell in distinct_cells):
            continue
        has_escapes = separator == "," and any("\\," in cell for cell in distinct_cells)
        if has_escapes or (separator in _DEFINITE_SEPARATORS and not is_object):
            is_separator = any(split_cell(cell, [separator]) != split_cell(cell, []) for cell in distinct_cells)
        else:
            values = {normalize_label(value) for cell in distinct_cells for value in split_cell(cell, separators)}
            is_separator = _has_enough_support(separator, values, is_object)
        if is_separator:
            separators.append(separator)
    return separators


def _has_enough_support(separator: str, values: set[str], is_object: bool) -> bool:
    """Return whether enough of the parts into which `separator` divides `values` occur elsewhere among them."""
    part_counts: Counter[str] = Counter()
    for value in values:
        parts = split_cell(value, [separator])
        if len(parts) > 1:
            part_counts.update(parts)
    if not part_counts:
        return False

    support = 0.0
    for part, count in part_counts.items():
        if part in values:
            support += count
        elif count > 1 and not is_object:
            support += _REPEATED_PART_WEIGHT * count
    min_support = _MIN_OBJECT_SUPPORT if is_object else _MIN_ATTR_SUPPORT
    return support >= min_support * part_counts.total()


def find_unsplit_values(values: Iterable[str]) -> list[str]:
    """Return the values that a separator would divide, if their column had it."""
    return [value for value in values if len(split_cell(value, _DEFINITE_SEPARATORS + _POSSIBLE_SEPARATORS)) > 1]
