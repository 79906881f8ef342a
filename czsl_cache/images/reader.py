"""From an image's name to its bytes."""

import os
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from .embedded import EmbeddedImage
from .names import normalize_filename


class _DirectoryListing:
    """The cached entries of a directory."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._is_listed = True
        try:
            self.entries = {entry.name: entry for entry in os.scandir(path)} if os.path.isdir(path) else {}
        except PermissionError:
            self.entries = {}
            self._is_listed = False

    def find_file(self, name: str) -> str | None:
        """Return the path of the file with exactly this name, even in a directory without read permission."""
        if not self._is_listed:
            path = os.path.join(self._path, name)
            return path if os.path.isfile(path) else None
        entry = self.entries.get(name)
        return entry.path if entry and entry.is_file() else None

    @cached_property
    def _spellings(self) -> dict[str, list[os.DirEntry[str]]]:
        spellings: dict[str, list[os.DirEntry[str]]] = {}
        for name, entry in self.entries.items():
            spellings.setdefault(normalize_filename(name), []).append(entry)
        return spellings

    def match_name(self, name: str) -> os.DirEntry[str] | None:
        matches = self._spellings.get(normalize_filename(name), ())
        return matches[0] if len(matches) == 1 else self.entries.get(name)


class ImageReader:
    """Reads the images of a data set, whose names are relative to the first of `roots` that has them.

    A name is found as written or, failing that, as the unique path that differs from it only in letter case, in the
    form of its accents, in spaces for underscores (as the MIT-States archive does), or in the characters that Windows
    replaces. A reader lists each directory once, so it does not see files that are added later.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [str(root) for root in roots if root.is_dir()]
        self._list_directory = cache(_DirectoryListing)
        self._list_exact = cache(self._list_exact_parents)
        self._list_normalized = cache(self._list_normalized_parents)

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the image `name`. Raise `ImageReadError` if it is absent or unreadable."""
        from .decoding import read_image_bytes  # It imports Pillow, which listing runs does not need.

        return read_image_bytes(self.find_path(name))

    def find_path(self, name: str) -> str | None:
        """Return the path of the image `name`, or None if it has no file."""
        base_start = name.rfind("/") + 1
        parent = name[:base_start]
        base = name[base_start:]
        for listing in self._list_exact(parent):
            if path := listing.find_file(base):
                return path
        for listing in self._list_normalized(parent):
            entry = listing.match_name(base) if listing.entries else None
            if entry and entry.is_file():
                return entry.path

        embedded = EmbeddedImage.parse(name)
        container_path = self.find_path(embedded.file) if embedded else None
        return str(embedded._replace(file=container_path)) if embedded and container_path else None

    def _list_exact_parents(self, parent: str) -> list[_DirectoryListing]:
        return [self._list_directory(os.path.join(root, parent)) for root in self._roots]

    def _list_normalized_parents(self, parent: str) -> list[_DirectoryListing]:
        return [self._list_directory(self._resolve_parent(root, parent)) for root in self._roots]

    def _resolve_parent(self, root: str, parent: str) -> str:
        path = root
        for part in parent.split("/")[:-1]:
            child = os.path.join(path, part or "/")
            entry = None if os.path.isdir(child) else self._list_directory(path).match_name(part)
            path = entry.path if entry else child
        return os.path.join(path, "")
