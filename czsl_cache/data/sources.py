"""Finding the labels that a name or a path stands for, and the description under which they are read."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import UserError
from ..images.files import has_image_suffix, walk_files
from .builtin import DIRECTORY_NAMES, get_builtin_name, get_dataset_directory
from .dataset import DESCRIPTION_FILE, LABELS_FILE
from .description import Description, resolve_path
from .readers.layout import METADATA_FILE, PAIR_LIST_DIRECTORY
from .readers.pattern import CLASS_PATTERN, is_class_tree

PAIR_DESCRIPTION = Description(image_column="image", obj_column="obj", attr_columns=["attr"], split="compositional")
"""The preset description of a labels CSV and of the field's layout."""


@dataclass(frozen=True)
class DataSource:
    """Where a data set's labels and images are. The first three fields are those of `Dataset`."""

    name: str
    source: str
    roots: tuple[Path, ...]
    path: Path
    """The description, the labels CSV, or the directory in the field's layout or of images."""
    description: Description
    preset: Literal["labels_csv", "layout"] | None = None
    """Under a preset, each row has one image name and one pair, which are taken as written. No file is needed."""

    @classmethod
    def from_description(cls, description: Description, path: Path) -> "DataSource":
        name = path.resolve().parent.name
        if path.name != DESCRIPTION_FILE:
            name += f"-{path.stem}"
        return cls(name, str(path.absolute()), (resolve_path(description.images, path),), path, description)

    @classmethod
    def from_labels_csv(cls, path: Path, source: str) -> "DataSource":
        name = _get_directory_name(path.parent)
        if path.name != LABELS_FILE:
            name += f"-{path.stem}"
        root = path.parent.resolve()
        return cls(name, source, (root, root / "images"), path, PAIR_DESCRIPTION, "labels_csv")

    @classmethod
    def from_layout(cls, directory: Path, source: str) -> "DataSource":
        name = _get_directory_name(directory)
        root = directory.resolve()
        return cls(name, source, (root / "images", root), directory, PAIR_DESCRIPTION, "layout")

    @classmethod
    def from_image_directory(cls, directory: Path, source: str) -> "DataSource":
        """Its images have no labels, unless they are in a tree such as `train/CLASS/…`."""
        description = Description(pattern=CLASS_PATTERN if is_class_tree(directory) else None)
        return cls(directory.resolve().name, source, (directory.resolve(),), directory, description)

    @property
    def label_path(self) -> Path:
        """A labels CSV that is a link has its images beside the link, so only its directory is resolved."""
        return self.roots[0] / self.path.name if self.preset == "labels_csv" else self.path.resolve()


def has_labels_file(directory: Path) -> bool:
    return any((directory / name).exists() for name in (METADATA_FILE, LABELS_FILE, DESCRIPTION_FILE))


def find_description(path: Path) -> DataSource | None:
    """Return the source that the file `path`, or the `dataset.toml` in the directory `path`, describes."""
    if path.is_dir():
        path = path / DESCRIPTION_FILE
    if path.suffix.lower() != ".toml" or not path.is_file():
        return None
    return DataSource.from_description(Description.read(path), path)


def find_source(data: str | Path, data_dir: Path) -> DataSource:
    """Return the source of a built-in data set's name, a directory, a description or a labels CSV."""
    path = Path(data).expanduser()
    name = get_builtin_name(str(data))
    if name and not has_labels_file(path):
        # The name keeps its meaning if a description is added to the data set's directory.
        return _find_preset(_require_builtin_directory(name, data_dir), name)
    if not path.exists():
        raise UserError(f"'{data}' is no file or directory, and none of {', '.join(DIRECTORY_NAMES)}.")
    return find_description(path) or _find_preset(path, str(path.absolute()))


def _require_builtin_directory(name: str, data_dir: Path) -> Path:
    """Return the directory of a built-in data set. `shapes` is generated if it is absent."""
    directory = get_dataset_directory(name, data_dir)
    if name == "shapes" and not has_labels_file(directory):
        from .shapes import draw_shapes

        draw_shapes(directory / LABELS_FILE)
    if not directory.exists():
        raise UserError(f"{name} is not in {data_dir}. Get it with: czsl data get {name}")
    return directory


def _find_preset(path: Path, source: str) -> DataSource:
    if not path.is_dir():
        return DataSource.from_labels_csv(path, source)
    has_table = (path / LABELS_FILE).exists()
    if (path / METADATA_FILE).exists() or ((path / PAIR_LIST_DIRECTORY).exists() and not has_table):
        return DataSource.from_layout(path, source)
    if has_table:
        return DataSource.from_labels_csv(path / LABELS_FILE, source)
    if not any(map(has_image_suffix, walk_files(path, is_exhaustive=False))):
        raise create_unlabelled_directory_error(path)
    return DataSource.from_image_directory(path, source)


def create_unlabelled_directory_error(path: Path) -> UserError:
    arguments = shlex.join([str(path), "--pattern", "{obj}/{attr}", "--out", str(path / DESCRIPTION_FILE)])
    return UserError(
        f"{path} holds neither {LABELS_FILE} (columns image, attr, obj), {DESCRIPTION_FILE}, train/CLASS/ nor the "
        f"field's {METADATA_FILE}. Give the path of a table or, for labels in directory names, run:\n"
        f"  czsl data init {arguments}"
    )


def _get_directory_name(directory: Path) -> str:
    name = directory.resolve().name
    return get_builtin_name(name) or name
