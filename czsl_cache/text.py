"""Text that users type: labels, ids and the names of files."""

import unicodedata


class NumberCell(str):
    """The text of a cell that was stored as a number, and so has no leading or trailing zeros."""

    __slots__ = ()


def normalize_label(label: str) -> str:
    """Return the key that all spellings of one label share."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())
