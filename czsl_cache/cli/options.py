"""The options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..api.arguments import TOPK_RANGE
from ..directories import Folders
from ..metrics.names import SCORED_SPLITS, WORLDS

FILE = click.Path(path_type=Path, dir_okay=False)
DIRECTORY = click.Path(path_type=Path, file_okay=False)
DATA_HELP = "A benchmark's name, `shapes`, a directory, a dataset.toml or a labels CSV."


def _parse_seeds(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError as error:
        raise click.BadParameter("expected comma-separated integers, as in 0,1,2") from error


def _parse_settings(context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]) -> object:
    from ..settings import parse_assignments

    return parse_assignments(assignments)


json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that cannot be reproduced.")
device = click.option("--device", help="cpu, cuda, cuda:1 …  [default: the fastest available]")
data = click.option("--data", help=DATA_HELP)
backbone = click.option("--backbone", help="The backbone whose cached features to use.")
head = click.option("--head", help="best (the default), ulao, scd, csp, zeroshot, or FILE.py:CLASS.")
trust_code = click.option("--trust-code", is_flag=True, help="Execute the head's code that is stored in the run.")
# The help texts and defaults of these options differ between commands.
split = functools.partial(click.option, "--split", type=click.Choice(SCORED_SPLITS, False))
world = functools.partial(click.option, "--world", type=click.Choice(WORLDS, False))
topk = functools.partial(click.option, "--topk", type=click.IntRange(*TOPK_RANGE))
seeds = functools.partial(click.option, "--seeds", callback=_parse_seeds, metavar="0,1,2")
settings = functools.partial(
    click.option, "--set", "settings", multiple=True, callback=_parse_settings, metavar="KEY=VALUE"
)


def add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--json`, and the three directory options as one argument `folders`."""

    @json
    @click.option("--data-dir", type=DIRECTORY, help="The data sets' directory.  [default: $CZSL_DATA or data]")
    @click.option("--cache-dir", type=DIRECTORY, help="The cache's directory.  [default: $CZSL_CACHE or cache]")
    @click.option("--runs-dir", type=DIRECTORY, help="The runs' directory.  [default: $CZSL_RUNS or runs]")
    @functools.wraps(command)
    def call_with_folders(**arguments: Any) -> None:
        paths = {name: arguments.pop(f"{name}_dir") for name in ("data", "cache", "runs")}
        command(folders=Folders(**{name: path for name, path in paths.items() if path}), **arguments)

    return call_with_folders
