"""Decoding text files whose encoding is not declared."""

import io
import re
from contextlib import suppress
from itertools import filterfalse, islice
from typing import NamedTuple

_ENCODINGS = (
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874",
    "cp932", "gb18030", "cp949", "big5", "mac_roman",
)  # fmt: skip
"""The code pages in which spreadsheets save CSV."""
_UNICODE_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be")
_UTF16_SAMPLE_BYTES = 4096
_SAMPLE_LINE_COUNT = 2000
_MIN_SAMPLE_BYTES = 7
_MIN_CONFIDENCE_RATIO = 2.5
_LARGE_SAMPLE_BYTES = 20
_MIN_LARGE_SAMPLE_RATIO = 1.5
"""An encoding is certain if chardet prefers its text to every other by the first ratio or, with that many non-ASCII
bytes, by the second."""
_MAX_WESTERN_RATIO = 4.0
"""Plausible Western words are certain unless chardet prefers another text by more than this."""
_WORD_SEPARATOR = re.compile(rb"[\x00-\x2f;]")
"""None of these bytes occurs inside a character of a multi-byte code page."""
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f]{3}|^[^\0-\x7f]{2}$|[À-Þ][à-ÿ]"  # Byte runs of another script.
    r"|[ðýþšžÐÝÞŠŽ\ufffd]|õ(?!e)|[^\0-\x7fÀ-ÿŒœ\u2019“][A-Za-zÀ-ÿ]",  # Rare letters; a symbol before a letter.
    re.MULTILINE,
)
"""Matches what other code pages produce, and Western words rarely contain, when decoded as Windows-1252."""


class DecodedText(NamedTuple):
    text: str
    encoding: str
    alternatives: tuple[str, ...] = ()
    """If the encoding is uncertain, the likeliest ones."""


def _is_probably_utf16(content: bytes) -> bool:
    """In UTF-16, with or without a byte-order mark, every ASCII character of the header has a zero byte."""
    return content[:64].count(0) > 16


def _sample_non_ascii_words(content: bytes) -> bytes:
    """Return the distinct non-ASCII words of the first lines that have any, one per line."""
    lines = islice(filterfalse(bytes.isascii, io.BytesIO(content)), _SAMPLE_LINE_COUNT)
    words = _WORD_SEPARATOR.split(b"".join(lines))
    return b"".join(word + b"\n" for word in dict.fromkeys(words) if not word.isascii())


def decode_text(content: bytes) -> DecodedText:
    """Return the text in its likeliest encoding. Raise `UnicodeDecodeError` if no single encoding fits."""
    if _is_probably_utf16(content):
        import chardet

        encoding = chardet.detect(content[:_UTF16_SAMPLE_BYTES], include_encodings=_UNICODE_ENCODINGS)["encoding"]
        return DecodedText(content.decode(encoding or "utf-8"), encoding or "utf-8")

    sample = _sample_non_ascii_words(content)
    encoding, alternatives = _detect_code_page(sample) if not _is_utf8(sample) else ("utf-8", ())
    return DecodedText(content.decode(encoding), encoding, alternatives)


def _is_utf8(content: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        content.decode()
        return True
    return False


def _detect_code_page(sample: bytes) -> tuple[str, tuple[str, ...]]:
    """Return the likeliest encoding of some words and, if it is uncertain, the candidates.

    chardet gets only the distinct non-ASCII words: in a table, paths and numbers would outweigh them. A few words are
    too little evidence to distinguish the Latin code pages, so plausible Western words are read as Windows-1252.
    """
    import chardet

    readings: dict[str, tuple[str, float]] = {}  # By text, since code pages agree on many words.
    for result in chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS, prefer_superset=True):
        with suppress(UnicodeDecodeError):
            encoding = result["encoding"] or "utf-8"
            readings.setdefault(sample.decode(encoding), (encoding, result["confidence"]))
    if not readings:
        return "utf-8", ()

    encodings, confidences = zip(*readings.values(), strict=True)
    best, second, *_ = (*confidences, 0.0)
    western_text = sample.decode("cp1252", "replace")
    if not _NOT_WESTERN.search(western_text):
        _, western_confidence = readings.get(western_text, ("", 0.0))
        is_certain = best <= _MAX_WESTERN_RATIO * western_confidence
        return "Windows-1252", () if is_certain else (encodings[0], "Windows-1252")

    is_large = sum(byte > 0x7F for byte in sample) >= _LARGE_SAMPLE_BYTES
    min_ratio = _MIN_LARGE_SAMPLE_RATIO if is_large else _MIN_CONFIDENCE_RATIO
    is_certain = best >= min_ratio * second and len(sample) >= _MIN_SAMPLE_BYTES
    return encodings[0], () if is_certain else encodings[:3]
