"""The command line. Commands import their dependencies when they run, to keep start-up fast."""

import errno
import gc
import os
import signal
import sys
import threading
from typing import NoReturn

import click

from ..errors import RunError, UserError, call_syntax
from . import analysis, cache, catalogue, data, evaluate, export, predict, runs, sweep, train
from .syntax import CommandSyntax

GC_THRESHOLD = 1_000_000


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="czsl-cache")
def czsl() -> None:
    """Compositional zero-shot learning from a cache of frozen features."""


data.data_group.add_command(catalogue.list_next_rows)
data.data_group.add_command(catalogue.apply_labels)
for _command in (
    data.data_group,
    train.extract_features,
    train.train_head,
    train.list_settings,
    evaluate.evaluate_run,
    evaluate.evaluate_scores,
    predict.predict_labels,
    catalogue.fill_table,
    sweep.sweep_settings,
    sweep.reproduce_results,
    runs.list_runs,
    runs.compare_runs,
    runs.write_report,
    cache.cache_group,
    analysis.audit_labels,
    analysis.search_images,
    export.export_model,
):
    czsl.add_command(_command)


def reject_conflicting_options(command: click.Command, arguments: list[str]) -> None:
    """Raise `click.UsageError` if a single-valued option has two different values. Click would keep the last."""
    while isinstance(command, click.Group) and arguments and arguments[0] in command.commands:
        command = command.commands[arguments[0]]
        arguments = arguments[1:]
    options = [option for option in command.params if isinstance(option, click.Option) and not option.is_flag]
    collector = click.Command(
        None,
        params=[click.Option([f"option_{index}", *option.opts], multiple=True) for index, option in enumerate(options)],
        add_help_option=False,
    )
    context = collector.make_context(None, list(arguments), ignore_unknown_options=True, resilient_parsing=True)
    for index, option in enumerate(options):
        values = context.params[f"option_{index}"] or ()
        if not option.multiple and len(values) > 1 and len({option.type(value, option) for value in values}) > 1:
            raise click.UsageError(f"{option.opts[0]} takes one value, but got {' and '.join(map(repr, values))}.")


def run_command(command: click.Command, arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. Expected failures print one message."""
    token = call_syntax.set(CommandSyntax())
    try:
        reject_conflicting_options(command, sys.argv[1:] if arguments is None else arguments)
        status = command.main(arguments, standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        click.echo("Interrupted. Completed work is saved: repeat the command (for training, with --resume).", err=True)
        return 1
    except (UserError, RunError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        is_path_error = getattr(error, "errno", None) in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
        return 2 if isinstance(error, UserError) or is_path_error else 1
    finally:
        call_syntax.reset(token)
    return status if isinstance(status, int) else 0


def main(command: click.Command = czsl) -> NoReturn:
    """Run `command` on `sys.argv`, and raise `SystemExit` with its status."""
    # Importing torch and reading labels allocate many long-lived objects, which the collector would rescan.
    gc.set_threshold(GC_THRESHOLD)
    # Idle OpenMP threads otherwise spin, which starves the working ones on a busy machine. torch reads it at import.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # A scheduler ends a job with SIGTERM. It then saves its work, as after Ctrl-C.
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run_command(command))
