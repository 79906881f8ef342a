"""`dataset.toml`: where a user's labels and images are, and how to read them."""

import os
import tomllib
from pathlib import Path
from typing import Self

import tomli_w

from ..errors import UserError
from ..settings import ValidatedModel
from ..text import normalize_label
from .dataset import SplitPolicyName
from .readers.pattern import get_attr_fields
from .readers.table import get_title_key, read_text

_HEADER = """\
# A data set for czsl. Paths are relative to this file.
# `split` is "random", or "compositional" to hold pairs out of train.
# Optional keys, above any [table]: blank_values = ["N/A"]; for a table also group_column, set_column, sheet, encoding.

"""
_SEPARATORS_HEADER = """\
# The strings that join several values in a cell are detected whenever the table is read. To set a column's instead,
# add a line such as Colour = [";", "/"] below. [] keeps its cells whole.
[separators]
"""


class Description(ValidatedModel):
    table: str | None = None
    """A file or, for several Parquet files, a directory or a pattern with `*`."""
    sheet: str | None = None
    encoding: str | None = None
    images: str = "."
    pattern: str | None = None
    """Replaces `table` and its columns: the labels are in the names of the directories under `images`. With neither,
    every image under `images` is a row without labels."""
    image_column: str | None = None
    obj_column: str | None = None
    attr_columns: list[str] = []
    group_column: str | None = None
    set_column: str | None = None
    split: SplitPolicyName = "random"
    """How a missing split is made."""
    blank_values: list[str] = []
    """Values that mean unknown in every label column."""
    learn_filled: bool = False
    """Whether a cell counts as a label although the confidence beside it shows that `fill` wrote it."""
    values: dict[str, list[str]] = {}
    """By column name, values that it may have besides those in its cells. The table may lack such a column."""
    separators: dict[str, list[str] | str] = {}
    """By column name. Those of an absent column are detected."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            description = cls.check(tomllib.loads(read_text(path)), "key")
        except (tomllib.TOMLDecodeError, UserError) as error:
            raise UserError(f"{path} is not a valid description of a data set. {error}") from error
        required = [description.table, description.image_column, description.obj_column]
        others = [description.attr_columns, description.group_column, description.set_column]
        if description.table:
            is_valid = all(required) and not description.pattern
        else:
            is_valid = bool(description.pattern or description.values) and not any(required + others)
        if not is_valid:
            raise UserError(
                f"{path} must have either `table`, `image_column` and `obj_column`, or no columns and `pattern` or "
                "`values`. `czsl data init` writes such a file."
            )
        description._refuse_misplaced_keys(path)
        return description.with_listed_columns() if description.table else description

    def _refuse_misplaced_keys(self, path: Path) -> None:
        """TOML assigns a line at the end of a generated file to the table `separators`."""
        column_names = get_attr_fields(self.pattern) if self.pattern else self.label_names
        normalized_names = set(map(normalize_label, column_names))
        for key in self.separators:
            if key in type(self).model_fields and key not in normalized_names:
                raise UserError(f"In {path}, move `{key}` above the line [separators]. Below it, keys name columns.")

    @property
    def column_names(self) -> list[str]:
        """The columns that it names, the image column first."""
        names = self.image_column, self.obj_column, *self.attr_columns, self.group_column, self.set_column
        return list(filter(None, names))

    @property
    def required_names(self) -> list[str]:
        """The columns that the table must have, the image column first."""
        return [name for name in self.column_names if not self.get_values(name)]

    @property
    def label_names(self) -> list[str]:
        """The object column, then the attribute columns."""
        return [self.obj_column or "", *self.attr_columns]

    def get_values(self, name: str) -> list[str]:
        """Return the entry of `values` for the column `name`, in any spelling."""
        key = get_title_key(name)
        return [value for other, values in self.values.items() if get_title_key(other) == key for value in values]

    def with_listed_columns(self) -> Self:
        """Return the description with each column of `values` among its label columns."""
        names = list(filter(None, self.label_names))
        for name in self.values:
            if get_title_key(name) not in map(get_title_key, names):
                names.append(name)
        return self.with_values(obj_column=names[0], attr_columns=names[1:]) if names else self

    def with_values(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def format_toml(self) -> str:
        values = self.model_dump(exclude={"separators"}, exclude_defaults=True) | {"split": self.split}
        return f"{_HEADER}{tomli_w.dumps(values)}\n{_SEPARATORS_HEADER}{tomli_w.dumps(self.separators)}"


def resolve_path(name: str, description_path: Path) -> Path:
    """Return the absolute path that `name` stands for in the description at `description_path`."""
    return (description_path.resolve().parent / os.path.expanduser(name)).resolve()


def format_relative_path(path: Path, description_path: Path) -> str:
    """Return the inverse of `resolve_path`. If `path` is a link, the result names the link."""
    path = path.parent.resolve() / path.name
    try:
        name = Path(os.path.relpath(path, description_path.resolve().parent)).as_posix()
    except ValueError:  # On Windows, another drive.
        return path.as_posix()
    return f"./{name}" if name.startswith("~") else name
