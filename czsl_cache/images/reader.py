"""Find the file that a label row names."""

import os
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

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
            return path if os.path.isfile(path := os.path.join(self._path, name)) else None
        return entry.path if (entry := self.entries.get(name)) and entry.is_file() else None

    @cached_property
    def _spellings(self) -> dict[str, list[os.DirEntry[str]]]:
        spellings: dict[str, list[os.DirEntry[str]]] = {}
        for name, entry in self.entries.items():
            spellings.setdefault(normalize_filename(name), []).append(entry)
        return spellings

    def match_name(self, name: str) -> os.DirEntry[str] | None:
        matches = self._spellings.get(normalize_filename(name), ())
        return matches[0] if len(matches) == 1 else self.entries.get(name)


class Locator:
    """Finds a name as written or, failing that, the unique path that differs from it only in letter case,
    in the form of its accents, in spaces for underscores (as the MIT-States archive does), or in the
    characters that Windows replaces."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [str(root) for root in roots if root.is_dir()]
        self._list = cache(_DirectoryListing)
        self._list_exact = cache(lambda parent: [self._list(os.path.join(root, parent)) for root in self._roots])
        self._list_normalized = cache(lambda parent: [self._resolve_parent(root, parent) for root in self._roots])

    def find(self, name: str) -> str | None:
        name_start = name.rfind("/") + 1
        parent = name[:name_start]
        base = name[name_start:]
        for listing in self._list_exact(parent):
            if path := listing.find_file(base):
                return path
        for listing in self._list_normalized(parent):
            if listing.entries and (entry := listing.match_name(base)) and entry.is_file():
                return entry.path
        return None

    def _resolve_parent(self, path: str, parent: str) -> _DirectoryListing:
        for part in parent.split("/")[:-1]:
            child = os.path.join(path, part or "/")
            path = entry.path if not os.path.isdir(child) and (entry := self._list(path).match_name(part)) else child
        return self._list(os.path.join(path, ""))
