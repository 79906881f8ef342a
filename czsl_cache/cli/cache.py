"""`czsl cache list`, `verify`, `remove` and `import`."""

import sys
from pathlib import Path

import click

from ..directories import Folders
from ..display.rendering import Table
from ..errors import RunError, UserError, format_items
from ..storage.atomic import format_size
from . import options
from .output import print_result

cache_group = click.Group("cache", help="List, verify, remove and import cached features.")


@cache_group.command("list")
@options.add_common_options
def list_features(as_json: bool, folders: Folders) -> None:
    """List each backbone's features, and the extracted data sets."""
    from ..cache.maintenance import describe_cache

    document = describe_cache(folders.cache)
    rows = []
    for store in document["backbones"]:
        identity = [store["name"] + " (imported)" * store["imported"], store["id"]]
        for name, feature in store["features"].items():
            rows.append([*identity, name, f"{feature['rows']:,}", format_size(feature["bytes"])])
        rows += [[*identity, name, "", format_size(size)] for name, size in store["weights"].items()]
    lines = [
        f"Data: {dataset['source']}" + (f" ({len(dataset['skipped']):,} images skipped)" if dataset["skipped"] else "")
        for dataset in document["sets"]
    ]
    print_result(document, as_json, Table(["backbone", "identity", "feature", "rows", "size"], rows), *lines)


@cache_group.command("verify")
@click.option("--repair", is_flag=True, help="Delete damaged files, so that `extract` recreates them.")
@options.add_common_options
def verify_files(repair: bool, as_json: bool, folders: Folders) -> None:
    """Check every file against its digest."""
    from ..cache.maintenance import verify_cache

    document = verify_cache(folders.cache, repair)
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
def remove_features(
    name: str | None,
    backbone: str | None,
    data: str | None,
    feature: str | None,
    yes: bool,
    as_json: bool,
    folders: Folders,
) -> None:
    """Delete the features of a backbone, of a data set, or of their intersection."""
    from ..cache.maintenance import DeletionPlan
    from ..data.catalog import load_dataset

    if not (name or backbone or data):
        raise click.UsageError("Name a backbone or --data. `czsl cache list` shows them.")
    if name and backbone:
        raise click.UsageError("Pass BACKBONE or --backbone, not both.")
    removal = DeletionPlan(folders.cache, name or backbone, feature, load_dataset(data, folders.data) if data else None)
    question = f"Delete {format_size(removal.bytes)} of features from {', '.join(s.name for s in removal.stores)}?"
    if not yes and sys.stdin.isatty() and not click.confirm(question, err=True):
        raise RunError("Nothing was removed.")
    removal.delete_features()
    print_result({"removed_bytes": removal.bytes}, as_json, f"Removed {format_size(removal.bytes)}.")


@cache_group.command("import")
@click.argument("file", type=options.FILE)
@click.option("--data", required=True, help="The labels. No image files are needed.")
@click.option("--backbone", required=True, help="The model that computed the embeddings.")
@options.add_common_options
def import_features(file: Path, data: str, backbone: str, as_json: bool, folders: Folders) -> None:
    """Import precomputed embeddings from a .npz file with the arrays `image` and `pooled`."""
    from ..cache.importing import import_embeddings
    from ..data.catalog import load_dataset

    document = import_embeddings(file, load_dataset(data, folders.data), backbone, folders.cache)
    print_result(document, as_json, f"Imported {document['images']:,} embeddings into {document['folder']}")
