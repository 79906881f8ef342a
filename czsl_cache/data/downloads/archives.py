"""Downloading and unpacking archives that may be damaged or malicious."""

import http.client
import lzma
import tarfile
import urllib.request
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ...errors import UserError, format_parameter
from ...runtime.logging import logger, track_progress
from ...storage.atomic import require_space, write_atomically

_ZIP_UTF8_FLAG = 0x800
_CHUNK_BYTES = 1 << 20


def is_archive(path: Path) -> bool:
    return zipfile.is_zipfile(path) or tarfile.is_tarfile(path)


def download_archive(url: str, path: Path) -> None:
    """Download to `path`, which is created only if the response is a complete archive."""
    hint = f"Download it manually, from there or from a mirror, and pass it with {format_parameter('archive', 'FILE')}."
    logger.info(f"Downloading {url}")
    with write_atomically(path) as temporary:
        try:
            with urllib.request.urlopen(url, timeout=60) as response, temporary.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0))
                require_space(path.parent, size)
                with track_progress("Bytes", size or None) as advance:
                    while chunk := response.read(_CHUNK_BYTES):
                        file.write(chunk)
                        advance(len(chunk))
                if file.tell() < size:
                    raise OSError("the response was truncated")
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Could not download {url} ({error}). {hint}") from error
        if not is_archive(temporary):
            raise UserError(f"{url} returned a web page or other file, not an archive. {hint}")


def unpack_archive(path: Path, directory: Path) -> None:
    """Unpack a zip or tar archive. Raise `UserError` first if it has a link or a path outside `directory`."""
    if not path.is_file() or not is_archive(path):
        raise UserError(f"{path} is not a zip or tar archive. It may be a web page, or truncated: download it again.")
    logger.info(f"Unpacking {path}")
    try:
        if zipfile.is_zipfile(path):
            _unpack_zip(path, directory)
        else:
            _unpack_tar(path, directory)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and download it again.") from error


def _unpack_zip(path: Path, directory: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        for member in members:
            _restore_utf8_name(member)
            _validate_member(path, member.filename, is_regular=True)
        require_space(directory, sum(member.file_size for member in members))
        archive.extractall(directory, members)


def _unpack_tar(path: Path, directory: Path) -> None:
    with tarfile.open(path) as archive:
        members = archive.getmembers()
        for member in members:
            _validate_member(path, member.name, is_regular=member.isfile() or member.isdir())
        require_space(directory, sum(member.size for member in members))
        archive.extractall(directory, filter="data")


def _restore_utf8_name(member: zipfile.ZipInfo) -> None:
    """Unix and macOS tools store UTF-8 names without setting the flag, and `zipfile` then assumes CP437."""
    if not member.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            member.filename = member.filename.encode("cp437").decode("utf-8")


def _validate_member(path: Path, name: str, is_regular: bool) -> None:
    parsed = PureWindowsPath(name)  # It parses both separators.
    if not is_regular or parsed.anchor or ".." in parsed.parts:
        raise UserError(f"{path} was refused: its entry {name!r} is a link, or lies outside the archive's root.")
