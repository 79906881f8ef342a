"""The spellings of an image file's name."""

import posixpath

from ..text import normalize_label

_WINDOWS_RESERVED = '<>:"|?*' + "".join(map(chr, range(1, 32)))
_TO_UNDERSCORE = dict.fromkeys(
    (ord(" "), *(offset + ord(character) for character in _WINDOWS_RESERVED for offset in (0, 0xF000))), "_"
)
"""Archive tools on Windows write `_` for a reserved character; WSL and Cygwin add U+F000 to it."""


def normalize_filename(name: str) -> str:
    """Return the key that all spellings of a path component share. Windows also drops trailing dots."""
    return normalize_label(name).translate(_TO_UNDERSCORE).rstrip("._")


def normalize_image_name(text: str) -> str:
    """Return the normalized POSIX form of a Windows or POSIX path."""
    return posixpath.normpath(text.replace("\\", "/"))
