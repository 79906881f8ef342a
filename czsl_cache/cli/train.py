"""`czsl extract`, `czsl train` and `czsl settings`."""

import json
from typing import Any

import click

import czsl_cache

from ..api.arguments import PRECISIONS
from ..display.rendering import Table
from ..display.results import format_training
from . import options
from .output import print_result


@click.command("extract")
@click.option("--data", required=True, help=options.DATA_HELP)
@click.option("--backbone", multiple=True, help="Repeatable.  [default: clip-vit-l14 and resnet18]")
@click.option("--for", "needs", multiple=True, help="Extract for this head, recipe file or VIEW/KIND. Repeatable.")
@click.option("--skip-unreadable", is_flag=True, help="Record and omit unreadable images.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", help="Of the backbone's matrix products.")
@options.device
@options.add_common_options
def extract_features(as_json: bool, **arguments: Any) -> None:
    """Encode the images whose features are missing from the cache."""
    results = czsl_cache.extract(**arguments)
    template = "{backbone}: encoded {encoded:,} of {images:,} images in {seconds:.1f} s"
    print_result(results, as_json, *map(template.format_map, results))


@click.command("train")
@options.head
@options.data
@options.backbone
@click.option("--config", type=options.FILE, help="A recipe in TOML.")
@options.settings(help="Override a setting. Repeatable.")
@click.option("--seed", type=click.IntRange(0, 2**32), help="The random seed.  [default: 0]")
@options.seeds(help="Train each seed, and report the mean.")
@click.option("--out", type=options.DIRECTORY, help="The run's directory.  [default: a new one in --runs-dir]")
@click.option("--name", help="What tables and figures call the run.")
@options.topk(help="Select the epoch and report with the top K pairs counted as correct.  [default: 1]")
@click.option("--resume", is_flag=True, help="Continue the run that the same command started.")
@click.option("--no-test", is_flag=True, help="Do not score the test split.")
@click.option("--refit", is_flag=True, help="Afterwards train again on every labelled image, for `predict`.")
@click.option("--tensorboard", is_flag=True, help="Log each epoch for TensorBoard.")
@options.device
@options.add_common_options
def train_head(seed: int | None, seeds: list[int] | None, no_test: bool, as_json: bool, **arguments: Any) -> None:
    """Train a head on the cache, select its epoch on val, and score it."""
    from ..artifacts.records import ensure_seed_summary

    if seed is not None and seeds:
        raise click.UsageError("Pass --seed or --seeds, not both.")
    result = czsl_cache.train(seeds=seeds if seed is None else [seed], test=not no_test, **arguments)
    result = ensure_seed_summary(result) if seeds else result
    print_result(result, as_json, *format_training(result))


@click.command("settings")
@click.argument("head")
@options.json
def list_settings(head: str, as_json: bool) -> None:
    """List a head's settings with their defaults and allowed values."""
    settings = czsl_cache.list_settings(head)
    rows = []
    for setting in settings:
        default = json.dumps(setting["default"], default=str)
        scoring = "yes" if setting["scoring"] else ""
        rows.append([setting["name"], default, setting["values"], scoring, setting["description"]])
    defaults = {setting["name"]: setting["default"] for setting in settings}
    footnote = "A scoring setting changes without training: czsl eval RUN --set KEY=VALUE"
    print_result(defaults, as_json, Table(["setting", "default", "values", "scoring", "meaning"], rows), footnote)
