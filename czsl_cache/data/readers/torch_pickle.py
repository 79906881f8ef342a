"""Reading plain data from a `torch.save` file, without torch and without running code from the file."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class _NumpyDtype:
    """Replaces `numpy.dtype`, whose `__setstate__` is not safe on untrusted input."""

    def __init__(self, code: str | bytes, *_flags: object) -> None:
        self.is_unicode = code[:1] in ("U", b"U")
        self.is_bytes = code[:1] in ("S", b"S")
        self.is_big_endian = False

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.is_big_endian = state[1] in (">", b">")


def _build_numpy_scalar(dtype: _NumpyDtype, content: bytes = b"") -> object:
    """Return a numpy string as `str` or `bytes`, and any other scalar as an opaque object."""
    if dtype.is_unicode:
        return content.decode("utf-32-be" if dtype.is_big_endian else "utf-32-le").rstrip("\0")
    return content.rstrip(b"\0") if dtype.is_bytes else object()


def _build_bytes(text: str = "", _encoding: object = None) -> bytes:
    """Protocol 2 has no opcode for `bytes`: it stores a call that encodes a Latin-1 string."""
    return text.encode("latin-1")


_SUBSTITUTES = {
    "numpy.dtype": _NumpyDtype,
    "numpy.core.multiarray.scalar": _build_numpy_scalar,
    "numpy._core.multiarray.scalar": _build_numpy_scalar,
    "_codecs.encode": _build_bytes,
    "__builtin__.bytes": _build_bytes,
    "collections.OrderedDict": dict,
}


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name not in _SUBSTITUTES:
            raise pickle.UnpicklingError(f"it refers to {qualified_name}")
        return _SUBSTITUTES[qualified_name]


def _load_pickle(file: IO[bytes]) -> object:
    return _PlainDataUnpickler(file, encoding="bytes").load()


def load_plain_data(path: Path) -> object:
    """Load the object in a zip-format or legacy-format file. Python 2 `str` values are returned as `bytes`.

    A damaged file, or one that refers to any other class or function, raises one of many exception types.
    """
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                with archive.open(name) as member:
                    return _load_pickle(member)

        # The legacy format is a sequence of pickles: magic number, version, system information, object.
        if _load_pickle(file) != _LEGACY_MAGIC_NUMBER:
            raise pickle.UnpicklingError("it was not written by torch.save")
        _version = _load_pickle(file)
        _system_information = _load_pickle(file)
        return _load_pickle(file)
