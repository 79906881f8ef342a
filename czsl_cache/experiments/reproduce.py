"""Training many recipes on one benchmark, over seeds."""

from collections.abc import Sequence
from pathlib import Path

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues, TrainResult, ensure_seed_summary
from ..backbones.registry import load_backbone
from ..cache.cached_dataset import CachedDataset
from ..data.builtin import get_builtin_name
from ..data.loading import load_dataset
from ..directories import Folders
from ..display.rendering import Block, Table
from ..display.results import format_metric
from ..errors import NotCachedError, UserError
from ..extraction.pipeline import extract_features
from ..heads import Head
from ..heads.registry import DEFAULT_HEAD, find_head
from ..runtime.device import select_device
from ..training.requirements import get_required_features, resolve_settings
from ..training.selection import open_cached_dataset, resolve_cached_settings
from ..training.trainer import TrainOptions, train_recipe

_COLUMNS = (("closed", "seen"), ("closed", "unseen"), ("closed", "hm"), ("closed", "auc"), ("open", "auc"))


class Reproduction(TrainResult):
    recipe: str
    paper: dict[str, float]
    """The published test AUC by world."""


def _read_recipes(paths: Sequence[Path], dataset_name: str, settings: SettingValues) -> dict[Path, Recipe]:
    """Return the recipes in or under `paths` that name this data set or none. Each setting must apply to one."""
    files = [file for path in paths for file in (sorted(path.rglob("*.toml")) if path.is_dir() else [path])]
    recipes = {
        file: recipe
        for file, recipe in zip(files, map(Recipe.read, files), strict=True)
        if get_builtin_name(recipe.data or dataset_name) == get_builtin_name(dataset_name)
    }
    if not recipes:
        raise UserError(f"No recipe for {dataset_name} is among these.")
    known_names = {name for recipe in recipes.values() for name in recipe.load_head().Settings.model_fields}
    if unknown_names := settings.keys() - known_names:
        raise UserError(f"No recipe for {dataset_name} has the setting '{min(unknown_names)}'.")
    return recipes


def _select_backbone(recipe: Recipe, requested: str | None) -> str:
    """`requested` applies only to a head with one of the general defaults: SCD keeps its convolutional network."""
    default = recipe.load_head().get_spec().backbone
    general_defaults = Head.get_spec().backbone, find_head(DEFAULT_HEAD).get_spec().backbone
    if requested and default in general_defaults:
        return requested
    return recipe.backbone or default


def reproduce_recipes(
    recipes: Sequence[Path],
    data: str,
    backbone: str | None,
    seeds: list[int],
    settings: SettingValues,
    device: str | None,
    folders: Folders,
) -> list[Reproduction]:
    """Train each recipe that names this data set or none, after extracting its missing features.

    Runs are named by their settings and resumed, so a row that several tables share is trained once.
    `settings` apply to the heads that have them.
    """
    dataset = load_dataset(data, folders.data)
    torch_device = select_device(device)
    results: list[Reproduction] = []
    cached_datasets: dict[str, CachedDataset] = {}
    for path, recipe in _read_recipes(recipes, dataset.name, settings).items():
        head = recipe.load_head()
        backbone_name = _select_backbone(recipe, backbone)
        recipe = recipe.model_copy(update={"data": data, "backbone": backbone_name, "seeds": seeds})
        recipe = recipe.with_settings({key: settings[key] for key in settings if key in head.Settings.model_fields})
        try:
            cached = cached_datasets.get(backbone_name) or open_cached_dataset(recipe, folders, torch_device)
            resolve_cached_settings(cached, head, recipe.settings)
        except NotCachedError:
            if not head.Settings.check(recipe.settings).trains_backbone:
                network = load_backbone(backbone_name)
                head_settings = resolve_settings(head, recipe.settings, network.spec)
                [features] = get_required_features([network], [",".join(map(str, head.features(head_settings)))])
                extract_features(dataset, [(network, features)], folders.cache, torch_device)
            cached = open_cached_dataset(recipe, folders, torch_device)
        cached_datasets[backbone_name] = cached
        result = ensure_seed_summary(train_recipe(recipe, cached, folders.runs, None, TrainOptions(resume=True)))
        results.append({"recipe": str(path), "paper": recipe.paper.get(dataset.name, {}), **result})
    return results


def format_reproduction(results: Sequence[Reproduction]) -> list[Block]:
    """Return a table of test metrics, with the published AUC if any recipe has it."""
    header = ["recipe, on test", "backbone", "seen", "unseen", "HM", "AUC", "open AUC"]
    rows: list[list[object]] = []
    for result in results:
        means = result["test"] or {}
        sds = result["sd"]["test"] or {}
        cells = [format_metric(means[world][key], sds[world][key]) if world in means else "" for world, key in _COLUMNS]
        rows.append([result["recipe"], result["backbone"], *cells])
    if not any(result["paper"] for result in results):
        return [Table(header, rows)]

    for row, result in zip(rows, results, strict=True):
        row += [result["paper"].get("closed"), result["paper"].get("open")]
    table = Table([*header, "paper's AUC", "paper's open AUC"], rows)
    return [table, "The papers' results are for ViT-L/14, and SCD's for ResNet18."]
