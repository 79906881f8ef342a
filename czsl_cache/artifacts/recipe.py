"""What to train, as a user gives it in a TOML file and on the command line."""

import tomllib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tomli_w

from ..data.feasibility import FeasibilityTable
from ..data.readers.table import read_text
from ..errors import UserError
from ..heads import Head
from ..heads.plugins.loading import HeadCode, parse_head_file
from ..heads.registry import DEFAULT_HEAD, find_head
from ..settings import Settings, ValidatedModel
from ..storage.atomic import write_file
from .records import SettingValues
from .run import FEASIBILITY_FILE, RECIPE_FILE


class Recipe(ValidatedModel):
    name: str | None = None
    """What tables and figures call the run."""
    head: str = DEFAULT_HEAD
    head_digest: str | None = None
    """The identity of a user's head, in a recipe that names a stored copy of it."""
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
        if overrides.get("head") is not None:
            values.pop("head_digest", None)
        if path and "head_digest" in values:
            values["head"] = _locate_stored_head(str(values.get("head")), values["head_digest"], path)
        top_level = {key: values.pop(key) for key in list(values) if key not in cls.model_fields}
        recipe = cls.check(values | {key: value for key, value in overrides.items() if value is not None}, "entry")
        file_settings = top_level | recipe.settings
        if path and isinstance(table_name := file_settings.get("feasibility"), str):
            file_settings["feasibility"] = _locate_stored_table(table_name, path)
        return recipe.with_settings(file_settings | dict(settings or {}))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return self.model_copy(update={"settings": self.settings | dict(settings)})

    @cached_property
    def head_code(self) -> HeadCode | None:
        """The files of a user's head. They are read once: copies of the recipe, also in other processes, keep them."""
        head_file = parse_head_file(self.head)
        if head_file is None:
            return None
        code = HeadCode.read(*head_file)
        if self.head_digest not in (None, code.identity):
            raise UserError(
                f"{self.head} is not the head that the recipe was written for. Restore it, or remove `head_digest` "
                "from the recipe to train this one."
            )
        return code

    @cached_property
    def _feasibility_tables(self) -> dict[Path, FeasibilityTable]:
        return {}

    def load_feasibility(self, settings: Settings) -> FeasibilityTable | None:
        """Return any table that `settings` name. It is read once, and later copies of the recipe keep it."""
        path = settings.feasibility_file
        if path is None:
            return None
        if path not in self._feasibility_tables:
            self._feasibility_tables[path] = FeasibilityTable.read(path)
        return self._feasibility_tables[path]

    @property
    def head_identity(self) -> str:
        return self.head_code.identity if self.head_code else self.head.lower()

    def load_head(self) -> type[Head]:
        return self.head_code.load_class() if self.head_code else find_head(self.head)

    def write(self, path: Path, head_path: Path) -> None:
        """Write the recipe to `path`. A user's head is copied to `head_path`, which the recipe then names."""
        values: dict[str, object] = {"head": self.head}
        if code := self.head_code:
            code.write_files(head_path)
            # The absolute path serves a recipe that is copied elsewhere.
            values = {"head": f"{head_path.absolute()}:{code.class_name}", "head_digest": code.identity}
        if self.name:
            values["name"] = self.name
        values |= self.model_dump(include={"data", "backbone", "store", "seeds", "settings"}, exclude_none=True)
        write_file(path, tomli_w.dumps(values))


def _locate_stored_head(name: str, digest: object, recipe_path: Path) -> str:
    """Return the name of the head beside the recipe if it has `digest`, as in a run that was moved, or else `name`."""
    if head_file := parse_head_file(name):
        stored_path, class_name = head_file
        path = recipe_path.with_name(stored_path.name)
        if path.is_file() and HeadCode.read(path, class_name).identity == digest:
            return f"{path}:{class_name}"
    return name


def _locate_stored_table(name: str, recipe_path: Path) -> str:
    """A run's recipe names its own copy of the feasibility table, which is beside it even if the run was moved."""
    path = recipe_path.with_name(FEASIBILITY_FILE)
    is_stored = Path(name).is_absolute() and Path(name).name == FEASIBILITY_FILE and recipe_path.name == RECIPE_FILE
    return str(path) if is_stored and path.exists() else name
