"""The features that heads and recipes require of a backbone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..backbones.base import Backbone
from ..backbones.spec import BackboneSpec
from ..cache.store import Feature
from ..errors import UserError, create_unknown_name_error
from ..heads import Head
from ..heads.registry import get_builtin_heads
from ..images.views import VIEW_PATTERN
from ..settings import LORA_LEARNING_RATE, Settings

_GENERAL_KINDS = ("pooled", "grid")
"""Stored by default even if no default recipe reads them, for other settings and users' heads."""


def resolve_settings(
    head_class: type[Head], values: SettingValues, backbone: BackboneSpec, train_count: int | None = None
) -> Settings:
    """Return the head's defaults for a backbone and, if known, a number of training images, under `values`."""
    defaults = head_class.get_defaults(values, backbone, train_count)
    if values.get("finetune") == "lora":
        defaults = {"finetune_lr": LORA_LEARNING_RATE} | defaults
    return head_class.Settings.check(defaults | values)


def find_missing_feature(features: Iterable[Feature], backbone: BackboneSpec) -> str | None:
    """Return the description of a feature that the backbone cannot compute, or None."""
    for view, kind in sorted(features):
        if kind not in backbone.shapes:
            return f"features of the kind '{kind}'"
        if view == "aspect" and not backbone.has_aspect_view:
            return "the view 'aspect'"
    return None


def find_incompatibility(head_class: type[Head], settings: Settings, backbone: BackboneSpec) -> str | None:
    """Return what the head needs that a backbone lacks, or None."""
    text_use = head_class.get_spec().text_use
    if text_use == "required" and backbone.text_tower != "causal":
        return "needs a text tower that is causal and read out at its end token, as CLIP's is"
    if text_use == "fixed" and not backbone.has_text_tower:
        return "needs the text tower of CLIP or SigLIP"
    missing = find_missing_feature(head_class.features(settings), backbone)
    return f"needs {missing}" if missing else None


def get_default_backbones(needs: Sequence[str]) -> list[str]:
    """Return the default backbone of each head or recipe file among `needs`."""
    recipes = [_read_recipe(need) for need in needs if not _is_feature_list(need)]
    return [recipe.backbone or recipe.load_head().get_spec().backbone for recipe in recipes] or [
        "clip-vit-l14",
        "resnet18",
    ]


def get_required_features(backbones: Sequence[Backbone], needs: Sequence[str]) -> list[set[Feature]]:
    """Return the features that `needs` require of each backbone; without any, those of every default recipe.

    A need is a head, a recipe file, or features written as `VIEW/KIND,…`.
    """
    required: list[set[Feature]] = [set() for _ in backbones]
    if not needs:
        required = [
            {Feature(backbone.spec.default_view, kind) for kind in _GENERAL_KINDS if kind in backbone.spec.shapes}
            for backbone in backbones
        ]
    for need in needs or get_builtin_heads():
        results = [_resolve_need(backbone, need) for backbone in backbones]
        if needs and all(isinstance(result, str) for result in results):
            raise UserError(f"'{need}' {results[0]}, which {backbones[0].name} does not provide.")
        for features, result in zip(required, results, strict=True):
            if not isinstance(result, str):
                features |= result
    return required


def _is_feature_list(need: str) -> bool:
    return bool(re.fullmatch(rf"(({VIEW_PATTERN})/\w+,?)+", need))


def _read_recipe(need: str) -> Recipe:
    return Recipe.read(Path(need)) if need.endswith(".toml") else Recipe(head=need)


def _resolve_need(backbone: Backbone, need: str) -> set[Feature] | str:
    """Return the features, or the reason why the backbone is incompatible."""
    if _is_feature_list(need):
        features = {Feature(*text.split("/")) for text in need.strip(",").split(",")}
        if unknown_kinds := {feature.kind for feature in features} - backbone.spec.shapes.keys():
            raise create_unknown_name_error(
                f"kind of {backbone.name} feature", min(unknown_kinds), backbone.spec.shapes
            )
        missing = find_missing_feature(features, backbone.spec)
        return f"needs {missing}" if missing else features
    recipe = _read_recipe(need)
    head_class = recipe.load_head()
    settings = resolve_settings(head_class, recipe.settings, backbone.spec)
    return find_incompatibility(head_class, settings, backbone.spec) or head_class.features(settings)
