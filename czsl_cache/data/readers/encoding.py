"""Decoding text files whose encoding is not declared."""

import io
import re
from itertools import filterfalse, islice

_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257",
    "cp874", "cp932", "gb18030", "cp949", "big5", "mac_roman",
)  # fmt: skip
"""Unicode, and the code pages in which spreadsheets save CSV."""
_SAMPLE_LINE_COUNT = 2000
_WORD_SEPARATOR = re.compile(rb"[\x00-\x2f;]")
"""None of these bytes occurs inside a character of a multi-byte code page."""
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f]{3}|^[^\0-\x7f]{2}$|[À-Þ][à-ÿ]"  # Byte runs of another script.
    r"|[ðýþšžÐÝÞŠŽ\ufffd]|õ(?!e)|[^\0-\x7fÀ-ÿŒœ\u2019“][A-Za-zÀ-ÿ]",  # Rare letters; a symbol before a letter.
    re.MULTILINE,
)
"""Matches what other code pages produce, and Western words rarely contain, when decoded as Windows-1252."""


def decode_text(content: bytes) -> tuple[str, str]:
    """Return the text and the name of its encoding. Raise `UnicodeDecodeError` if no single encoding fits.

    chardet gets only the distinct non-ASCII words: in a table, paths and numbers would outweigh them.
    A few words are too little evidence to distinguish the Latin code pages, so if all are plausible Western
    words, the candidates are only UTF-8 and Windows-1252.
    """
    import chardet

    lines = islice(filterfalse(bytes.isascii, io.BytesIO(content)), _SAMPLE_LINE_COUNT)
    words = dict.fromkeys(filterfalse(bytes.isascii, _WORD_SEPARATOR.split(b"".join(lines))))
    sample = b"".join(word + b"\n" for word in words)
    candidates: tuple[str, ...]
    candidates = _ENCODINGS if _NOT_WESTERN.search(sample.decode("cp1252", "replace")) else ("utf-8", "cp1252")
    if content[:64].count(0) > 16:  # UTF-16, perhaps without a byte-order mark.
        sample = content[:4096]
        candidates = ("utf-8", "utf-16", "utf-16-le", "utf-16-be")
    encoding = chardet.detect(sample, include_encodings=candidates, prefer_superset=True)["encoding"] or "utf-8"
    return content.decode(encoding), encoding
