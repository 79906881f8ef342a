"""What to train, as a user gives it in a TOML file and on the command line."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from ..data.readers.table import read_text
from ..errors import UserError
from ..heads.registry import DEFAULT_HEAD
from ..settings import ValidatedModel
from ..storage.atomic import write_file
from .records import SettingValues


class Recipe(ValidatedModel):
    head: str = DEFAULT_HEAD
    data: str | None = None
    backbone: str | None = None
    store: str | None = None
    """The identity of the backbone's store, where the name alone could select another."""
    seeds: list[int] | None = None
    settings: SettingValues = {}
    paper: dict[str, dict[str, float]] = {}
    """Published test AUC by data set and world, for `czsl reproduce`."""

    @classmethod
    def read(cls, path: Path | None, settings: Mapping[str, Any] | None = None, **overrides: Any) -> Self:
        """Return a file's recipe with the caller's overrides. In a file, a setting may also be a top-level key."""
        try:
            values = tomllib.loads(read_text(path)) if path else {}
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}") from error
        if "seed" in values:
            values["seeds"] = [values.pop("seed")]
        if any(overrides.get(key) not in (None, values.get(key)) for key in ("data", "backbone")):
            values.pop("store", None)
        top_level = {key: values.pop(key) for key in list(values) if key not in cls.model_fields}
        recipe = cls.check(values | {key: value for key, value in overrides.items() if value is not None}, "entry")
        return recipe.with_settings(top_level | recipe.settings | dict(settings or {}))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return self.model_copy(update={"settings": self.settings | dict(settings)})

    def write(self, path: Path) -> None:
        values = self.model_dump(include={"head", "data", "backbone", "store", "seeds", "settings"}, exclude_none=True)
        if ":" in self.head:  # So that the recipe finds the head's file from any directory.
            values["head"] = str(Path(self.head).absolute())
        write_file(path, tomli_w.dumps(values))
