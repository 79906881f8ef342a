"""The features that heads and recipes require of a backbone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..backbones.base import Backbone
from ..cache.store import Feature, Shapes, Store
from ..errors import UserError, create_unknown_name_error
from ..heads import Head
from ..heads.registry import find_head, get_builtin_heads
from ..images.views import VIEW_PATTERN
from ..settings import Settings


def get_default_view(provider: Backbone | Store) -> str:
    """Return `aspect` for a transformer that has this view. CLIP keeps `crop`, which the papers' heads read."""
    return "aspect" if provider.has_aspect_view and not provider.has_text else "crop"


def lacks_kinds(head_class: type[Head], values: SettingValues, shapes: Shapes) -> bool:
    return any(feature.kind not in shapes for feature in head_class.features(head_class.Settings.check(values)))


def resolve_settings(head_class: type[Head], values: SettingValues, provider: Backbone | Store) -> Settings:
    """Return the head's defaults under `values`, adapted to the kinds and views that the backbone provides."""
    if lacks_kinds(head_class, values, provider.shapes):
        return head_class.Settings.check({**head_class.pooled_only, **values})
    defaults = head_class.aspect_defaults if get_default_view(provider) == "aspect" else {}
    return head_class.Settings.check({**defaults, **values})


def find_missing_feature(features: Iterable[Feature], provider: Backbone | Store) -> str | None:
    """Return the description of a feature that the backbone cannot compute, or None."""
    for view, kind in sorted(features):
        if kind not in provider.shapes:
            return f"features of the kind '{kind}'"
        if view == "aspect" and not provider.has_aspect_view:
            return "the view 'aspect'"
    return None


def find_incompatibility(head_class: type[Head], settings: Settings, provider: Backbone | Store) -> str | None:
    """Return what the head needs that a backbone lacks, or None."""
    if head_class.text_use == "required" and not provider.has_text:
        return "needs a text tower that is causal and read out at its end token, as CLIP's is"
    if head_class.text_use == "fixed" and not provider.has_text_encoder:
        return "needs the text tower of CLIP or SigLIP"
    missing = find_missing_feature(head_class.features(settings), provider)
    return missing and f"needs {missing}"


def get_default_backbones(needs: Sequence[str]) -> list[str]:
    """Return the default backbone of each head or recipe file among `needs`."""
    recipes = [_read_recipe(need) for need in needs if not _is_feature_list(need)]
    return [recipe.backbone or find_head(recipe.head).backbone for recipe in recipes] or ["clip-vit-l14", "resnet18"]


def get_required_features(backbones: Sequence[Backbone], needs: Sequence[str]) -> list[set[Feature]]:
    """Return the features that `needs` require of each backbone; without any, those of every default recipe.

    A need is a head, a recipe file, or features written as `VIEW/KIND,…`.
    """
    required: list[set[Feature]] = [set() if needs else {Feature(get_default_view(b), "pooled")} for b in backbones]
    for need in needs or get_builtin_heads():
        results = [_resolve_need(backbone, need) for backbone in backbones]
        if needs and all(isinstance(result, str) for result in results):
            raise UserError(f"'{need}' {results[0]}, which {backbones[0].name} does not provide.")
        for features, result in zip(required, results, strict=True):
            features |= set() if isinstance(result, str) else result
    return required


def _is_feature_list(need: str) -> bool:
    return bool(re.fullmatch(rf"(({VIEW_PATTERN})/\w+,?)+", need))


def _read_recipe(need: str) -> Recipe:
    return Recipe.read(Path(need)) if need.endswith(".toml") else Recipe(head=need)


def _resolve_need(backbone: Backbone, need: str) -> set[Feature] | str:
    """Return the features, or the reason why the backbone is incompatible."""
    if _is_feature_list(need):
        features = {Feature(*text.split("/")) for text in need.strip(",").split(",")}
        if unknown_kinds := {feature.kind for feature in features} - backbone.shapes.keys():
            raise create_unknown_name_error(f"kind of {backbone.name} feature", min(unknown_kinds), backbone.shapes)
        missing = find_missing_feature(features, backbone)
        return f"needs {missing}" if missing else features
    recipe = _read_recipe(need)
    head_class = find_head(recipe.head)
    settings = resolve_settings(head_class, recipe.settings, backbone)
    return find_incompatibility(head_class, settings, backbone) or head_class.features(settings)
