"""Weights on disk: safetensors files that carry a format version, metadata and a digest."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import DamagedFileError
from .atomic import require_space, write_atomically
from .documents import check_format

FORMAT = 1


def compute_tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        values = tensors[name].detach().cpu().contiguous().reshape(-1)
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _hash_header(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> str:
    layout = [(name, list(tensors[name].shape), str(tensors[name].dtype)) for name in sorted(tensors)]
    return xxhash.xxh3_128_hexdigest(json.dumps([layout, header["format"], header["notes"]]).encode())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"format": str(FORMAT), "notes": json.dumps(metadata), "digest": compute_tensors_digest(cpu_tensors)}
    header["header"] = _hash_header(cpu_tensors, header)

    require_space(path.parent, sum(tensor.nbytes for tensor in cpu_tensors.values()))
    with write_atomically(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # save_file would leave the file readable only by its owner.
        try:
            save_file(cpu_tensors, temporary, header)
        except SafetensorError as error:
            raise OSError(None, str(error)) from error
        temporary.chmod(mode)


@contextmanager
def _open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            check_format(path, int(file.metadata()["format"]), FORMAT)
            yield file
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is missing or damaged ({error}). Restore it, or create it again.") from error


def read_tensor_metadata(path: Path) -> Any:
    with _open_tensors(path) as file:
        return json.loads(file.metadata()["notes"])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the metadata. Raise `DamagedFileError` if they do not match their digests."""
    with _open_tensors(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = file.metadata()
        digests = compute_tensors_digest(tensors), _hash_header(tensors, header)
        if digests != (header["digest"], header["header"]):
            raise ValueError("its digest does not match")
        return tensors, json.loads(header["notes"])
