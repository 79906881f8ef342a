"""`.npz` files, without pickles."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import UserError
from .atomic import write_atomically


def write_arrays(path: Path, arrays: Mapping[str, Any], compress: bool = True) -> None:
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        if compress:
            np.savez_compressed(file, **arrays)
        else:
            np.savez(file, **arrays)


def read_arrays(path: Path, required: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Return the arrays by name. Raise `UserError` if the file is invalid or lacks a `required` array."""
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False).items())
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        hint = "Write it with numpy.savez, text as dtype=str."
        raise UserError(f"{path} is not a .npz file of plain arrays ({error}). {hint}") from error
    if missing := [name for name in required if name not in arrays]:
        raise UserError(f"{path} has no array '{missing[0]}'. It needs: {', '.join(required)}.")
    return arrays
