"""Validation and conversion of the public functions' arguments."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path

from ..errors import UserError, create_unknown_name_error, format_parameter
from ..text import normalize_label

PathLike = str | Path
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
RESAMPLING_UNITS = ("images", "pairs")
TOPK_RANGE = (1, 100)
SPLIT_POLICIES = ("random", "compositional")
DEFAULT_MIN_SCORE = 0.25
DEFAULT_NEXT_COUNT = 100
SHARE_RANGE = (0.01, 0.3)
TABLE_FORMATS = ("table", "csv", "markdown", "latex")
SAMPLES_RANGE = (100, 100_000)


def validate_choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return `value` in lower case. Raise `UserError` if it is not among `choices`."""
    if str(value).lower() not in choices:
        raise UserError(f"{format_parameter(name)} must be one of {', '.join(choices)}; got {value!r}.")
    return value.lower()


def validate_integer(name: str, value: int, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an `int`. Raise `UserError` unless it is an integer within the inclusive bounds."""
    if not isinstance(value, Integral) or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise UserError(f"{format_parameter(name)} must be an integer {bounds}; got {value!r}.")
    return int(value)


def convert_path(path: PathLike | None) -> Path | None:
    return Path(path) if path else None


def convert_names(values: PathLike | Iterable[PathLike] | None) -> list[str]:
    """Return a name or path, or several, as a list of strings."""
    return [str(values)] if isinstance(values, str | Path) else list(map(str, values or ()))


def select_column_names(names: str | Iterable[str] | None, available: Iterable[str]) -> list[str]:
    """Return `names` in the spelling of `available`. Raise `UserError` for one that is not among them."""
    spellings = {normalize_label(name): name for name in available}
    selected = []
    for name in convert_names(names):
        if normalize_label(name) not in spellings:
            raise create_unknown_name_error("column", name, spellings.values())
        selected.append(spellings[normalize_label(name)])
    return selected


def split_names(values: str | Iterable[str]) -> list[str]:
    """Return the names in one or several comma-separated lists, in lower case if they are metrics."""
    names = [name.strip() for text in convert_names(values) for name in text.split(",")]
    return [name.lower() if "." in name else name for name in names if name]
