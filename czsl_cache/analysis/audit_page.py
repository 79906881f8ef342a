"""The audit as a self-contained page of thumbnails."""

from collections.abc import Sequence
from pathlib import Path

from ..cache.cached_dataset import CachedDataset
from ..display.pages import render_page
from ..images.decoding import map_images
from ..images.thumbnails import encode_thumbnail
from .audit import Suspect

DEFAULT_CARD_COUNT = 100
"""For each column."""
THUMBNAIL_SIZE = 192


def render_audit_page(cached: CachedDataset, suspects: Sequence[tuple[int, Suspect]], card_count: int) -> str:
    """Return the page with the first `card_count` of each column's `suspects`, which are (row, suspect)."""
    dataset = cached.dataset
    reader = dataset.create_image_reader()
    by_column = {}
    paths: dict[int, str | None] = {}
    for column in dataset.columns:
        by_column[column.name] = [(row, suspect) for row, suspect in suspects if suspect["column"] == column.name]
        paths |= {row: reader.find_path(dataset.images[row]) for row, _ in by_column[column.name][:card_count]}
    thumbnails = map_images(lambda row: encode_thumbnail(paths[row], cached.keys[row], THUMBNAIL_SIZE), list(paths))
    return render_page(
        Path(__file__).with_name("audit.html"),
        dataset=dataset,
        backbone=cached.store.name,
        columns={name: items for name, items in by_column.items() if items},
        card_count=card_count,
        thumbnails=dict(zip(paths, thumbnails, strict=True)),
    )
