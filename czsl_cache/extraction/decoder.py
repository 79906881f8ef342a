"""Decoding chunks of image files into batch buffers, in this process or in subprocesses.

Pillow parses headers and copies pixels under the GIL, which limits threads on small images. The subprocesses are
new interpreters that import only this module: they need no `__main__` guard, inherit no CUDA or thread state,
and do not import torch.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ..data.images import ImageReadError, catch_read_error, compute_content_key, decode_image, read_image_bytes
from ..data.views import Geometry
from ..errors import RunError

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_requests; serve_requests()"


class View(NamedTuple):
    geometry: Geometry
    name: str

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.geometry.get_view_shape(self.name), 3


class Chunk(NamedTuple):
    """The path and content key of some files, and the views to render of each."""

    files: list[tuple[str | None, str]]
    views: list[View]


Decoder = Callable[[Chunk, Sequence[np.ndarray]], list[str | None]]
"""A function with the contract of `decode_chunk`."""


def decode_chunk(chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[str | None]:
    """Write each view into its buffer [files, height, width, 3]. Return each file's read error, or None."""
    min_side = max((view.geometry.min_decoded_side for view in chunk.views), default=1)

    def decode_file(index: int) -> None:
        path, key = chunk.files[index]
        if compute_content_key(content := read_image_bytes(path)) != key:
            raise ImageReadError("changed during the extraction")
        image = decode_image(content, min_side)
        for view, buffer in zip(chunk.views, buffers, strict=True):
            buffer[index] = view.geometry.render_view(image, view.name, key)

    errors = (catch_read_error(decode_file, index) for index in range(len(chunk.files)))
    return [None if error is None else str(error) for error in errors]


def serve_requests() -> None:
    """Answer each pickled `Chunk` on standard input, a socket, with raw pixels and a pickled result.

    The socket closes when the parent exits or is killed, which ends this process.
    """
    connection = socket.socket(fileno=0)
    requests = connection.makefile("rb")
    with suppress(EOFError, ConnectionError):
        while chunk := pickle.load(requests):
            buffers = [np.empty((len(chunk.files), *view.shape), np.uint8) for view in chunk.views]
            try:
                result = pickle.dumps(decode_chunk(chunk, buffers))
            except RunError as error:
                result = pickle.dumps(error)
            for buffer in buffers:
                connection.sendall(buffer.data)
            connection.sendall(result)


class _DecoderProcess:
    def __init__(self) -> None:
        self._connection, child_connection = socket.socketpair()
        self._connection.setblocking(True)
        self._results = self._connection.makefile("rb")
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
                stdin=child_connection.fileno(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Only the parent handles a terminal's SIGINT.
            )

    def decode_chunk(self, chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[str | None]:
        try:
            self._connection.sendall(pickle.dumps(chunk))
            for buffer in buffers:
                remaining = buffer.data.cast("B")
                while remaining:
                    if not (size := self._connection.recv_into(remaining, 0, socket.MSG_WAITALL)):
                        raise EOFError
                    remaining = remaining[size:]
            result: list[str | None] | RunError = pickle.load(self._results)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise RunError(
                f"A decoder process exited with status {self._process.wait()} in the {len(chunk.files)} files from "
                f"{chunk.files[0][0]}. It may have run out of memory. Repeat the command to continue."
            ) from error
        if isinstance(result, RunError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._results.close()
        self._connection.close()


@contextmanager
def start_decoder_processes(process_count: int) -> Iterator[Decoder]:
    """Yield a thread-safe `decode_chunk` that runs in subprocesses, or in the calling thread if there are none."""
    if not process_count or os.name != "posix" or not sys.executable or hasattr(sys, "frozen"):
        yield decode_chunk
        return
    idle_processes: SimpleQueue[_DecoderProcess] = SimpleQueue()

    def decode_in_process(chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[str | None]:
        process = idle_processes.get()
        try:
            return process.decode_chunk(chunk, buffers)
        finally:
            idle_processes.put(process)

    with ExitStack() as stack:
        for _ in range(process_count):
            idle_processes.put(process := _DecoderProcess())
            stack.callback(process.close)
        yield decode_in_process
