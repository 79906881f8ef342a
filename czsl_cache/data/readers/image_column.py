"""Matching the ids in a table's image column to files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError, format_items
from ...images.ids import ImageMatcher
from ...text import normalize_label
from ..dataset import Finding
from .cells import EmbeddedCell
from .table import Table

_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?e\+\d+", re.IGNORECASE)
_TEXT_HINT = "Export the table again with the ids stored as text."


class NoImagesError(UserError):
    """No image file is where a description expects its images."""


def list_embedded_images(cells: Sequence[str], root: Path) -> list[str] | None:
    """Return the names, relative to `root`, of the images that `cells` hold; None if they only name files."""
    images = [cell.image for cell in cells if isinstance(cell, EmbeddedCell)]
    if not images:
        return None
    if len(images) < len(cells):
        raise UserError("Some of the Parquet files hold their images, and others only paths. Describe them separately.")
    relative_paths = {file: Path(os.path.relpath(file, root)).as_posix() for file in {image.file for image in images}}
    return [str(image._replace(file=relative_paths[image.file])) for image in images]


def match_images(table: Table, column: str, root: Path, files: Sequence[str]) -> tuple[list[str | None], list[Finding]]:
    """Return each row's file, which is None unless exactly one fits, and the findings on the other rows."""
    ids = table.get_column(column)
    matches = ImageMatcher(root, files).match_ids(ids)
    missing = []
    blank_lines = []
    rounded = []
    ambiguous = []
    numeric = []
    for line, id_, candidates in zip(table.lines, ids, matches, strict=True):
        if len(candidates) > 1:
            item = f"row {line}: {id_} fits {', '.join(candidates[:4])}"
            if len({normalize_label(Path(file).stem) for file in candidates}) > 1:
                numeric.append(item)
            else:
                ambiguous.append(item)
        elif not candidates and _ROUNDED_NUMBER.fullmatch(id_):
            rounded.append(f"row {line}: {id_}")
        elif not candidates and id_:
            missing.append(f"row {line}: {id_}")
        elif not candidates:
            blank_lines.append(line)
    if len(blank_lines) == 1:
        missing.append(f"row {blank_lines[0]}: (blank)")
    elif blank_lines:  # A shop's export has many, which would hide the missing files.
        missing.insert(0, f"row {blank_lines[0]} and {len(blank_lines) - 1:,} more: (blank)")

    prefix = "These rows are omitted, because"
    findings = [
        Finding("rows_without_image", f"{prefix} no file under {root} fits their id.", missing),
        Finding("rounded_ids", f"{prefix} a spreadsheet rounded their ids. {_TEXT_HINT}", rounded),
        Finding(
            "ambiguous_ids",
            f"{prefix} several files fit their id. Give the directory or the suffix in the id, or a narrower `images`.",
            ambiguous,
        ),
        Finding(
            "ambiguous_numbers",
            f"{prefix} their ids were stored as numbers, and fit several files that differ only in leading or "
            f"trailing zeros. {_TEXT_HINT}",
            numeric,
        ),
    ]
    images = [candidates[0] if len(candidates) == 1 else None for candidates in matches]
    if not any(images):
        details = "".join(f"\n{message}{format_items(items, 3)}" for _, message, items in findings if items)
        raise NoImagesError(
            f"No id in the column '{table.get_title(column)}' of {table.path} fits exactly one of the "
            f"{len(files):,} image files, such as {files[0]}.{details}"
        )
    return images, findings
