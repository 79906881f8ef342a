"""`czsl`, with the backbone and the encoder of `benchmarks.delay`."""

from unittest.mock import patch

import click

from czsl_cache import cli
from czsl_cache.cli.scripts import run_czsl


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("rate", type=float)
@click.argument("arguments", nargs=-1)
def run_delayed_command(rate: float, arguments: tuple[str, ...]) -> int:
    """Run `czsl ARGUMENTS` with an encoder of RATE images a second. Like every command, it imports torch late."""
    from .delay import DelayBackbone, DelayEncoder

    with (
        patch("czsl_cache.api.features.load_backbone", return_value=DelayBackbone()),
        patch("czsl_cache.extraction.pipeline.create_verified_encoder", return_value=DelayEncoder(rate)),
    ):
        return cli.run_command(cli.czsl, list(arguments))


if __name__ == "__main__":
    run_czsl(run_delayed_command)
