"""Reading chunks of image files once, for their content keys, signatures and views, here or in subprocesses.

Pillow parses headers and copies pixels under the GIL, which limits threads on small images. The subprocesses are
new interpreters that import only this module: they need no `__main__` guard, inherit no GPU or thread state,
and do not import torch.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ..data.images import catch_read_error, compute_content_key, contains_keys, decode_image_scales, read_image_bytes
from ..data.similarity import SIGNATURE_MIN_SIDE, compute_signature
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
    """Some files, and what to compute from each."""

    paths: list[str | None]
    views: list[View]
    needs_signature: bool


@dataclass
class DecodedFile:
    key: str = ""
    """Empty if the file cannot be read."""
    error: str | None = None
    is_rendered: bool = False
    """False after an error, and for content of which the cache lacks nothing."""
    signature: bytes = b""


Decoder = Callable[[Chunk, Sequence[np.ndarray]], list[DecodedFile]]
"""A function with the contract of `decode_chunk`, whose `complete_keys` are bound."""


def decode_chunk(chunk: Chunk, buffers: Sequence[np.ndarray], complete_keys: np.ndarray) -> list[DecodedFile]:
    """Write each view into its buffer [files, height, width, 3], except for the sorted `complete_keys`."""
    files = [DecodedFile() for _ in chunk.paths]
    min_sides = {view.geometry.min_decoded_side for view in chunk.views}
    if chunk.needs_signature:
        min_sides.add(SIGNATURE_MIN_SIDE)

    def decode_file(index: int) -> None:
        file = files[index]
        content = read_image_bytes(chunk.paths[index])
        file.key = compute_content_key(content)
        if not min_sides or contains_keys(complete_keys, np.array(file.key.encode())):
            return
        images = decode_image_scales(content, min_sides)
        for view, buffer in zip(chunk.views, buffers, strict=True):
            image = images[view.geometry.min_decoded_side]
            buffer[index] = view.geometry.render_view(image, view.name, file.key)
        if chunk.needs_signature:
            file.signature = compute_signature(images[SIGNATURE_MIN_SIDE]).tobytes()
        file.is_rendered = True

    for index, file in enumerate(files):
        if error := catch_read_error(decode_file, index):
            file.error = str(error)
    return files


def serve_requests() -> None:
    """Read the complete keys from standard input, a socket. Then answer each pickled `Chunk` on it.

    An answer is the pickled result of `decode_chunk` or its error, followed by the raw buffers if any file was
    rendered. The socket closes when the parent exits or is killed, which ends this process.
    """
    connection = socket.socket(fileno=0)
    requests = connection.makefile("rb")
    with suppress(EOFError, ConnectionError):
        complete_keys = pickle.load(requests)
        while chunk := pickle.load(requests):
            buffers = [np.empty((len(chunk.paths), *view.shape), np.uint8) for view in chunk.views]
            try:
                files = decode_chunk(chunk, buffers, complete_keys)
            except RunError as error:
                connection.sendall(pickle.dumps(error))
                continue
            connection.sendall(pickle.dumps(files))
            if any(file.is_rendered for file in files):
                for buffer in buffers:
                    connection.sendall(buffer.data)


class _DecoderProcess:
    def __init__(self, complete_keys: np.ndarray) -> None:
        self._unsent_keys: np.ndarray | None = complete_keys  # Sending them now would wait for the start-up.
        self._connection, child_connection = socket.socketpair()
        self._connection.setblocking(True)
        self._answers = self._connection.makefile("rb")
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
                stdin=child_connection.fileno(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Only the parent handles a terminal's SIGINT.
            )

    def decode_chunk(self, chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[DecodedFile]:
        try:
            if self._unsent_keys is not None:
                self._connection.sendall(pickle.dumps(self._unsent_keys))
                self._unsent_keys = None
            self._connection.sendall(pickle.dumps(chunk))
            answer: list[DecodedFile] | RunError = pickle.load(self._answers)
            if isinstance(answer, RunError):
                raise answer
            if any(file.is_rendered for file in answer):
                for buffer in buffers:
                    self._receive_buffer(buffer)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise RunError(
                f"A decoder process exited with status {self._process.wait()} in the {len(chunk.paths)} files from "
                f"{chunk.paths[0]}. It may have run out of memory. Repeat the command to continue."
            ) from error
        return answer

    def _receive_buffer(self, buffer: np.ndarray) -> None:
        remaining = buffer.data.cast("B")
        buffered_size = min(len(self._answers.peek()), len(remaining))  # Unpickling reads ahead.
        remaining = remaining[self._answers.readinto(remaining[:buffered_size]) :]
        while remaining:
            size = self._connection.recv_into(remaining, 0, socket.MSG_WAITALL)  # One call, without the GIL.
            if not size:
                raise EOFError
            remaining = remaining[size:]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._connection.close()


@contextmanager
def start_decoder_processes(process_count: int, complete_keys: np.ndarray) -> Iterator[Decoder]:
    """Yield a thread-safe `decode_chunk` that runs in subprocesses, or in the calling thread if there are none."""
    if not process_count or os.name != "posix" or not sys.executable or hasattr(sys, "frozen"):
        yield partial(decode_chunk, complete_keys=complete_keys)
        return
    idle_processes: SimpleQueue[_DecoderProcess] = SimpleQueue()

    def decode_in_process(chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[DecodedFile]:
        process = idle_processes.get()
        try:
            return process.decode_chunk(chunk, buffers)
        finally:
            idle_processes.put(process)

    with ExitStack() as stack:
        for _ in range(process_count):
            process = _DecoderProcess(complete_keys)
            stack.callback(process.close)
            idle_processes.put(process)
        yield decode_in_process
