"""`czsl cache list`, `verify`, `remove` and `import`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..directories import Folders
from ..display.rendering import Table
from ..errors import UserError, format_items
from ..storage.atomic import format_size
from . import options
from .output import print_result

cache_group = click.Group("cache", help="List, verify, remove and import cached features.")


@cache_group.command("list")
@options.add_common_options
def list_features(as_json: bool, folders: Folders) -> None:
    """List each backbone's features, and the extracted data sets."""
    document = czsl_cache.list_cache(folders=folders)
    rows = []
    for store in document["backbones"]:
        store_name = f"{store['name']} (imported)" if store["imported"] else store["name"]
        for name, feature in store["features"].items():
            rows.append([store_name, store["id"], name, f"{feature['rows']:,}", format_size(feature["bytes"])])
        for name, size in store["weights"].items():
            rows.append([store_name, store["id"], name, "", format_size(size)])
    lines = []
    for dataset in document["sets"]:
        skipped = f" ({len(dataset['skipped']):,} images skipped)" if dataset["skipped"] else ""
        lines.append(f"Data: {dataset['source']}{skipped}")
    print_result(document, as_json, Table(["backbone", "identity", "feature", "rows", "size"], rows), *lines)


@cache_group.command("verify")
@click.option("--repair", is_flag=True, help="Delete damaged files, so that `extract` recreates them.")
@options.add_common_options
def verify_files(repair: bool, as_json: bool, folders: Folders) -> None:
    """Check every file against its digest."""
    document = czsl_cache.verify_cache(repair=repair, folders=folders)
    damaged_files = format_items(document["damaged"], None)
    if damaged_files and not repair:
        print_result(document, as_json)
        raise UserError(f"Damaged files; remove them with --repair, then extract again:{damaged_files}")
    outcome = f"; removed, to be extracted again:{damaged_files}" if damaged_files else ", none damaged."
    print_result(document, as_json, f"{document['files']:,} files checked{outcome}")


@cache_group.command("remove")
@click.argument("name", required=False, metavar="[BACKBONE]")
@click.option("--backbone", help="A backbone's name or identity, as `cache list` shows them.")
@click.option("--data", help="Only the rows of this data set's images that no other extracted data set has.")
@click.option("--feature", metavar="VIEW/KIND", help="Only this feature.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@options.add_common_options
def remove_features(name: str | None, backbone: str | None, yes: bool, as_json: bool, **arguments: Any) -> None:
    """Delete the features of a backbone, of a data set, or of their intersection."""
    if name and backbone:
        raise click.UsageError("Pass BACKBONE or --backbone, not both.")
    confirm = partial(click.confirm, err=True) if sys.stdin.isatty() and not yes else None
    result = czsl_cache.remove_cache(name or backbone, confirm=confirm, **arguments)
    print_result(result, as_json, f"Removed {format_size(result['removed_bytes'])}.")


@cache_group.command("import")
@click.argument("file", type=options.FILE)
@click.option("--data", required=True, help="The labels. No image files are needed.")
@click.option("--backbone", required=True, help="The model that computed the embeddings.")
@options.add_common_options
def import_features(file: Path, data: str, backbone: str, as_json: bool, folders: Folders) -> None:
    """Import precomputed embeddings from a .npz file with the arrays `image` and `pooled`."""
    document = czsl_cache.import_embeddings(file, data, backbone, folders=folders)
    print_result(document, as_json, f"Imported {document['images']:,} embeddings into {document['folder']}")
