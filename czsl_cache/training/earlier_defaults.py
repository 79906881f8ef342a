"""The defaults that have changed since 0.2.0. The command that started a run or a sweep then resumes it with them."""

from collections.abc import Iterator

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..artifacts.run import Run

_EARLIER_VERSIONS = ("0.1.0", "0.2.0")
_EARLIER_DEFAULTS: dict[str, SettingValues] = {
    "ulao": {
        "epochs": 6,
        "batch_size": 256,
        "lr": 0.00152,
        "min_steps": 30,
        "average": False,
        "word_lr": 0.00308,
        "word_dropout": 0.0533,
        "dropout": 0.133,
        "view": "crop",
        "tokens": "grid",
        "r_k": 0.112,
        "r_ao": 1.0,
        "r_m": 0.92,
        "r_c": 0.376,
        "alpha": 0.52,
        "score": "probability",
    }
}


def has_earlier_defaults(run: Run) -> bool:
    return run.record.versions.get("czsl-cache") in _EARLIER_VERSIONS


def iterate_earlier_recipes[RecipeType: Recipe](recipe: RecipeType) -> Iterator[RecipeType]:
    """Yield `recipe` as 0.2.0 resolved it, on a complete store and on one of pooled vectors, if its defaults differ."""
    if defaults := _EARLIER_DEFAULTS.get(recipe.head_identity):
        yield recipe.with_settings(defaults | recipe.settings)
        yield recipe.with_settings(defaults | {"tokens": "pooled"} | recipe.settings)
