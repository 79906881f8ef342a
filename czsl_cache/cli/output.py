"""Printing a command's result on standard output."""

import json

import click

from ..display.rendering import Block, render_terminal_table


def print_result(document: object, as_json: bool, *blocks: Block) -> None:
    """Print `document` as JSON if `as_json`, and otherwise `blocks`. Tables are wrapped only on a terminal."""
    for block in [json.dumps(document, indent=1, allow_nan=False)] if as_json else blocks:
        if isinstance(block, str):
            click.echo(block)
        else:
            from rich.console import Console

            Console(width=None if Console().is_terminal else 1000).print(render_terminal_table(block))
