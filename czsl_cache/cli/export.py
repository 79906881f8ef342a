"""`czsl export`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..storage.atomic import format_size
from . import options
from .output import print_result


@click.command("export")
@click.argument("run", type=options.DIRECTORY)
@click.option("--out", type=options.DIRECTORY, required=True, help="The directory for the model and its files.")
@click.option("--target-precision", type=float, help="Store the thresholds for this precision, such as 0.9.")
@options.overwrite
@options.add_common_options
def export_model(run: Path, out: Path, as_json: bool, **arguments: Any) -> None:
    """Write a `best` run as an ONNX model, with its preprocessing, its labels and an example script."""
    result = czsl_cache.export(run, out, **arguments)
    print_result(result, as_json, f"Wrote {', '.join(result['files'])} to {out} ({format_size(result['bytes'])})")
