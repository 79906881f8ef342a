"""The entry points of `czsl` and `czsl-train`, which own their process. Another program calls `cli.main` instead."""

import atexit
import os
import sys

import click

from . import czsl, main
from .train import train_head


def run_czsl(command: click.Command = czsl) -> None:
    """Run `command`, and end the process without destroying its objects, which takes torch 1 to 2 seconds."""
    status: int | None = None

    # It is registered before the handlers of the libraries that the command imports, so it runs after them, and after
    # threads are joined.
    @atexit.register
    def skip_interpreter_teardown() -> None:
        if status is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)

    try:
        main(command)
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            status = system_exit.code
        raise


def run_czsl_train() -> None:
    run_czsl(train_head)
