"""Decoding text files whose encoding is not declared."""

import io
import re
from itertools import filterfalse, islice

_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257",
    "cp874", "cp932", "gb18030", "cp949", "big5", "mac_roman",
)  # fmt: skip
"""Unicode, and the code pages in which spreadsheets save CSV."""
_WESTERN_ENCODINGS = ("utf-8", "cp1252")
_UNICODE_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be")
_UTF16_SAMPLE_BYTES = 4096
_SAMPLE_LINE_COUNT = 2000
_WORD_SEPARATOR = re.compile(rb"[\x00-\x2f;]")
"""None of these bytes occurs inside a character of a multi-byte code page."""
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f]{3}|^[^\0-\x7f]{2}$|[À-Þ][à-ÿ]"  # Byte runs of another script.
    r"|[ðýþšžÐÝÞŠŽ\ufffd]|õ(?!e)|[^\0-\x7fÀ-ÿŒœ\u2019“][A-Za-zÀ-ÿ]",  # Rare letters; a symbol before a letter.
    re.MULTILINE,
)
"""Matches what other code pages produce, and Western words rarely contain, when decoded as Windows-1252."""


def _is_probably_utf16(content: bytes) -> bool:
    """In UTF-16, with or without a byte-order mark, every ASCII character of the header has a zero byte."""
    return content[:64].count(0) > 16


def _sample_non_ascii_words(content: bytes) -> bytes:
    """Return the distinct non-ASCII words of the first lines that have any, one per line."""
    lines = islice(filterfalse(bytes.isascii, io.BytesIO(content)), _SAMPLE_LINE_COUNT)
    words = _WORD_SEPARATOR.split(b"".join(lines))
    return b"".join(word + b"\n" for word in dict.fromkeys(words) if not word.isascii())


def decode_text(content: bytes) -> tuple[str, str]:
    """Return the text and the name of its encoding. Raise `UnicodeDecodeError` if no single encoding fits.

    chardet gets only the distinct non-ASCII words: in a table, paths and numbers would outweigh them.
    A few words are too little evidence to distinguish the Latin code pages, so if all are plausible Western
    words, the candidates are only UTF-8 and Windows-1252.
    """
    import chardet

    candidates: tuple[str, ...]
    if _is_probably_utf16(content):
        sample = content[:_UTF16_SAMPLE_BYTES]
        candidates = _UNICODE_ENCODINGS
    else:
        sample = _sample_non_ascii_words(content)
        is_western = not _NOT_WESTERN.search(sample.decode("cp1252", "replace"))
        candidates = _WESTERN_ENCODINGS if is_western else _ENCODINGS

    encoding = chardet.detect(sample, include_encodings=candidates, prefer_superset=True)["encoding"] or "utf-8"
    return content.decode(encoding), encoding
