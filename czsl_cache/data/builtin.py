"""The names and directories of the built-in data sets."""

from pathlib import Path

DIRECTORY_NAMES = {
    "mitstates": ("mit-states", "mitstates"),
    "utzappos": ("ut-zappos", "ut-zap50k", "utzappos"),
    "cgqa": ("cgqa", "c-gqa"),
    "shapes": ("shapes",),
}


def get_builtin_name(data: str) -> str | None:
    """Return the canonical name of the built-in data set `data`, or None."""
    spelling = data.lower().replace("_", "-")
    return next((name for name, spellings in DIRECTORY_NAMES.items() if spelling in spellings), None)


def get_dataset_directory(name: str, data_dir: Path) -> Path:
    """Return the existing or default directory of a built-in data set."""
    directories = [data_dir / spelling for spelling in DIRECTORY_NAMES[name]]
    return next((directory for directory in directories if directory.is_dir()), directories[0])
