"""An ordered map over worker threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_DEFAULT_THREAD_COUNT = 16


def get_core_count() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_pending: int, thread_count: int | None = None
) -> Generator[Result]:
    """Yield `function` of each item, in order. Closing the generator cancels the calls that have not started.

    At most `max_pending` items are submitted and not yet yielded. `items` is iterated in the caller's thread.
    """
    executor = ThreadPoolExecutor(thread_count or min(get_core_count(), _MAX_DEFAULT_THREAD_COUNT))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= max_pending:
                # Submitting half of the queue at a time preempts the consumer's compute threads less often.
                for _ in range((max_pending + 1) // 2):
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
