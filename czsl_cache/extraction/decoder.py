"""Reading chunks of image files once, for their content keys, signatures and views, here or in subprocesses.

Pillow parses headers and copies pixels under the GIL, which limits threads on small images. The subprocesses are
new interpreters that import only this module: they need no `__main__` guard, inherit no GPU or thread state,
and do not import torch.
"""

import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ..errors import RunError
from ..images.decoding import (
    catch_read_error,
    compute_content_key,
    contains_keys,
    decode_image_scales,
    read_image_bytes,
)
from ..images.signatures import SIGNATURE_MIN_SIDE, render_signature_pixels
from ..images.views import Geometry

_SUBPROCESS_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would return each large image's memory to the kernel, which then has to clear it again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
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
    signature_pixels: bytes = b""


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
            file.signature_pixels = render_signature_pixels(images[SIGNATURE_MIN_SIDE])
        file.is_rendered = True

    for index, file in enumerate(files):
        if error := catch_read_error(decode_file, index):
            file.error = str(error)
    return files


def _get_shared_buffers(memory: mmap.mmap, chunk: Chunk) -> list[np.ndarray]:
    """Return the buffer of each of a chunk's views, which lie consecutively in `memory`."""
    buffers = []
    offset = 0
    for view in chunk.views:
        buffers.append(np.ndarray((len(chunk.paths), *view.shape), np.uint8, memory, offset))
        offset += buffers[-1].nbytes
    return buffers


def serve_requests() -> None:
    """Answer each pickled `Chunk` on standard input, a socket, with the result of `decode_chunk` or its error.

    The first message has the complete keys, and the descriptor of the shared memory for the pixels. The socket
    closes when the parent exits or is killed, which ends this process.
    """
    connection = socket.socket(fileno=0)
    requests = connection.makefile("rb")
    with suppress(EOFError, ConnectionError):
        complete_keys, memory_descriptor = pickle.load(requests)
        memory = mmap.mmap(memory_descriptor, 0)
        while chunk := pickle.load(requests):
            try:
                answer = pickle.dumps(decode_chunk(chunk, _get_shared_buffers(memory, chunk), complete_keys))
            except RunError as error:
                answer = pickle.dumps(error)
            connection.sendall(answer)


class _DecoderProcess:
    def __init__(self, complete_keys: np.ndarray, max_chunk_bytes: int) -> None:
        self._connection, child_connection = socket.socketpair()
        self._connection.setblocking(True)
        self._answers = self._connection.makefile("rb")
        # `multiprocessing.shared_memory` would use /dev/shm, which is small in a container.
        with child_connection, tempfile.TemporaryFile() as memory_file:
            # Unlike with a sparse file, a full disk is an `OSError` here, and not a later SIGBUS.
            memory_file.write(bytes(max(max_chunk_bytes, mmap.PAGESIZE)))
            memory_file.flush()
            self._memory = mmap.mmap(memory_file.fileno(), 0)
            # It is sent with the first chunk, since sending it now would wait for the subprocess to start.
            self._first_message: tuple[np.ndarray, int] | None = complete_keys, memory_file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
                stdin=child_connection.fileno(),
                pass_fds=[memory_file.fileno()],
                env=os.environ | _SUBPROCESS_ENVIRONMENT,
                start_new_session=True,  # Only the parent handles a terminal's SIGINT.
            )

    def decode_chunk(self, chunk: Chunk, buffers: Sequence[np.ndarray]) -> list[DecodedFile]:
        try:
            if self._first_message is not None:
                self._connection.sendall(pickle.dumps(self._first_message))
                self._first_message = None
            self._connection.sendall(pickle.dumps(chunk))
            answer: list[DecodedFile] | RunError = pickle.load(self._answers)
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise RunError(
                f"A decoder process exited with status {self._process.wait()} in the {len(chunk.paths)} files from "
                f"{chunk.paths[0]}. It may have run out of memory. Repeat the command to continue."
            ) from error
        if isinstance(answer, RunError):
            raise answer
        if any(file.is_rendered for file in answer):
            for buffer, shared_buffer in zip(buffers, _get_shared_buffers(self._memory, chunk), strict=True):
                np.copyto(buffer, shared_buffer)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._connection.close()


@contextmanager
def start_decoder_processes(process_count: int, complete_keys: np.ndarray, max_chunk_bytes: int) -> Iterator[Decoder]:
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
            process = _DecoderProcess(complete_keys, max_chunk_bytes)
            stack.callback(process.close)
            idle_processes.put(process)
        yield decode_in_process
