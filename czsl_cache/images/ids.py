"""Find the image file that each id of a table stands for, from one scan of a directory."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..text import NumberCell
from .files import has_image_suffix
from .names import normalize_filename, normalize_image_name

_NUMBER = re.compile(r"\d+(\.\d+)?", re.ASCII)
_PADDED_NUMBER = re.compile(r"0\d+(\.\d+)?|\d+\.\d*0", re.ASCII)
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def _split_path(path: str) -> tuple[str, str, str]:
    """Return the directory, the stem and the image suffix, each possibly empty."""
    directory, _, name = path.rpartition("/")
    stem_length = name.rfind(".") if has_image_suffix(name) else len(name)
    return directory, name[:stem_length], name[stem_length:]


@cache
def _normalize_directory(directory: str) -> str:
    return "".join(f"/{normalize_filename(part)}" for part in directory.split("/") if part)


def _count_common_suffix(first_directory: str, second_directory: str) -> int:
    """Return the number of trailing components that two results of `_normalize_directory` share."""
    first_parts = first_directory.split("/")[1:]
    second_parts = second_directory.split("/")[1:]
    count = 0
    for first, second in zip(reversed(first_parts), reversed(second_parts), strict=False):
        if first != second:
            break
        count += 1
    return count


def _convert_id_to_path(id_: str) -> str:
    path = id_
    if "://" in id_:
        url = id_.replace("[", "%5B").replace("]", "%5D")
        path = unquote(urlsplit(url).path)
    if "/" in path or "\\" in path:
        path = normalize_image_name(path)
    return path


def _select_best_files(path: str, files: Sequence[str]) -> tuple[list[str], bool]:
    """Return the `files` that fit `path` best, and whether `path` has directories that they lack."""
    directory, stem, suffix = _split_path(path)
    expected = _normalize_directory(directory)
    is_absolute = bool(_ABSOLUTE.match(path))
    ranks = {}
    for file in files:
        file_directory, file_stem, file_suffix = _split_path(file)
        actual = _normalize_directory(file_directory)
        is_complete = actual.endswith(expected)
        is_partial = expected.endswith(actual)
        if is_complete or is_partial or is_absolute:
            is_exact = bool(directory) and actual == expected
            shared_length = _count_common_suffix(actual, expected)
            has_same_suffix = file_suffix.lower() == suffix.lower()
            ranks[file] = (is_complete, is_exact, shared_length, has_same_suffix, file_stem == stem)
    if not ranks:
        return [], False

    best_rank = max(ranks.values())
    is_complete = best_rank[0]
    return [file for file, rank in ranks.items() if rank == best_rank], not is_complete


class ImageMatcher:
    """Matches an id to a file's path, name or stem, with the tolerance of `normalize_filename`."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self._root = root
        self._files_by_stem: dict[str, list[str]] = defaultdict(list)
        for file in files:
            _, stem, _ = _split_path(file)
            self._files_by_stem[normalize_filename(stem)].append(file)

    @cached_property
    def _padded_stems(self) -> dict[Decimal, list[str]]:
        """The numeric stems with leading or trailing zeros, by value."""
        stems = defaultdict(list)
        for stem in filter(_PADDED_NUMBER.fullmatch, self._files_by_stem):
            stems[Decimal(stem)].append(stem)
        return stems

    def match_ids(self, ids: Sequence[str]) -> list[Sequence[str]]:
        """Return for each id its file, no file, or the several files that it could stand for.

        An id that may have lost zeros also matches the stems of equal numeric value.
        """
        results = list(map(self._match_text, ids))
        matches: list[Sequence[str]] = [files for files, _ in results]

        # If only the end of an id matches, as with a URL, the file must not also fit another id.
        partial_rows = [row for row, (files, is_partial) in enumerate(results) if is_partial and len(files) == 1]
        if partial_rows:
            claims = {(files[0], id_.partition("?")[0]) for id_, files in zip(ids, matches, strict=True) if files}
            claim_counts = Counter(file for file, _ in claims)
            for row in partial_rows:
                if claim_counts[matches[row][0]] > 1:
                    matches[row] = ()

        numeric_rows = self._find_numeric_rows(ids, matches)
        if numeric_rows:
            claimed = {file for row, files in enumerate(matches) if row not in numeric_rows for file in files}
            for row in numeric_rows:
                stems = self._padded_stems[Decimal(ids[row])]
                padded = [file for stem in stems for file in self._files_by_stem[stem] if file not in claimed]
                matches[row] = list(dict.fromkeys([*matches[row], *padded]))
        return [files[:1] if self._are_copies(files) else files for files in matches]

    def _find_numeric_rows(self, ids: Sequence[str], matches: Sequence[Sequence[str]]) -> set[int]:
        """Return the rows whose id may be a stem without its leading or trailing zeros.

        Text ids qualify only in a column that shows that loss, as a CSV file saved from a spreadsheet does: some id
        fits no other file or is repeated, and none has kept its zeros. pandas writes the integer 7 as `7.0`.
        """
        numbers = {row: id_ for row, id_ in enumerate(ids) if _NUMBER.fullmatch(id_)}
        rows = {row for row, id_ in numbers.items() if Decimal(id_) in self._padded_stems}
        is_lossy = any(not matches[row] for row in rows) or len({ids[row] for row in rows}) < len(rows)
        if is_lossy and not any(_PADDED_NUMBER.fullmatch(id_.removesuffix(".0")) for id_ in numbers.values()):
            return rows
        return {row for row in rows if isinstance(ids[row], NumberCell)}

    def _match_text(self, id_: str) -> tuple[list[str], bool]:
        """Return the files that fit `id_` best, and whether the id has directories that they lack."""
        path = _convert_id_to_path(id_)
        directory, stem, suffix = _split_path(path)
        files = self._files_by_stem.get(normalize_filename(stem), [])
        if not files and stem.endswith(".0") and _NUMBER.fullmatch(stem):
            files = self._files_by_stem.get(stem.removesuffix(".0"), [])
        if not files and suffix:  # A converted file may have both suffixes, as in `1.png.jpg`.
            files = self._files_by_stem.get(normalize_filename(stem + suffix), [])

        if len(files) == 1 and (not directory or files[0] == path):
            return files, False
        if path in files:
            return [path], False
        if (directory or not files) and id_ and "://" not in id_ and os.path.isfile(self._root / path):
            return [Path(os.path.relpath(self._root / path, self._root)).as_posix()], False
        return _select_best_files(path, files)

    def _are_copies(self, files: Sequence[str]) -> bool:
        if len(files) < 2:
            return False
        first_path = self._root / files[0]
        try:
            return all(filecmp.cmp(first_path, self._root / file, shallow=False) for file in files[1:])
        except OSError:
            return False
