"""The package's logger and progress bars, on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# Markup is off because messages quote users' labels and file names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar. rich's own handler would wrap lines, and so break paths and commands."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


logger = logging.getLogger("czsl_cache")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


@contextmanager
def track_progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on a terminal, or otherwise logs a line every 30 seconds."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        last_logged = time.monotonic()

        def advance(count: int) -> None:
            nonlocal last_logged
            bar.advance(task, count)
            if bar.disable and time.monotonic() - last_logged > 30:
                last_logged = time.monotonic()
                total_suffix = f" of {total:,}" if total else ""
                logger.info(f"{title}: {bar.tasks[0].completed:,.0f}{total_suffix}")

        yield advance
