"""Versioned JSON documents."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..errors import DamagedFileError, UserError
from .atomic import write_file


def _format_digest_prefix(body: bytes) -> bytes:
    return b'{"digest": "%s",' % xxhash.xxh3_128_hexdigest(body).encode()


def _has_valid_digest(text: bytes) -> bool:
    _, _, body = text.partition(b",")
    return text.startswith(_format_digest_prefix(body))


def write_json(path: Path, document: Mapping[str, object], with_checksum: bool = False) -> None:
    """Write `document` atomically. If `with_checksum`, its first key is a digest of the remaining text."""
    document = {key: value for key, value in document.items() if key != "digest"}
    text = json.dumps(document, indent=None if with_checksum else 1, allow_nan=False).encode() + b"\n"
    if with_checksum:
        body = text.removeprefix(b"{")
        text = _format_digest_prefix(body) + body
    write_file(path, text)


def read_json(
    path: Path, newest_format: int, with_checksum: bool = False, filter_bytes: Callable[[bytes], bytes] = bytes
) -> Any:
    """Return the document at `path`. `filter_bytes` may remove parts of the text before it is parsed.

    Raises:
        DamagedFileError: The file is invalid or, if `with_checksum`, does not match its digest.
        UserError: Its `format` is greater than `newest_format`.
    """
    try:
        text = path.read_bytes()
        if with_checksum and not _has_valid_digest(text):
            raise ValueError("its digest does not match")
        document = json.loads(filter_bytes(text))
        version = int(document["format"])
    except (ValueError, KeyError, TypeError) as error:
        hint = "Run `czsl cache verify --repair`, then extract again." if with_checksum else "Restore it, or remove it."
        raise DamagedFileError(f"{path} is damaged ({error}). {hint}") from error
    check_format(path, version, newest_format)
    return document


def check_format(path: Path, version: int, newest_format: int) -> None:
    if version > newest_format:
        raise UserError(f"{path} has format {version}, from a newer czsl-cache. Upgrade to read it.")


def compute_short_digest(document: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:length]
