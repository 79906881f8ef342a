"""Loading a backbone by name.

A family of backbones is a module in this package with a `PREFIX`, a dictionary `NAMES` of short names, and
`load(name, model_name) -> Backbone`.
"""

import importlib
import pkgutil
import re
from pathlib import Path
from types import ModuleType

from ..errors import UserError, create_unknown_name_error
from ..storage.paths import make_paths_absolute
from ..storage.tensors import compute_tensors_digest
from .base import Backbone
from .timm_models import create_uninitialized
from .tuning import TUNED_WEIGHTS_FILE, Tuning, merge_update, read_tuned_name

_SIZE_SUFFIX = re.compile(r"(.+)@(\d{1,6})", re.ASCII)


def _import_families() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f".{name}", __package__) for name in names]
    return {module.PREFIX: module for module in modules if hasattr(module, "PREFIX")}


def get_short_names() -> dict[str, str]:
    """Return the `family:model_name` of each short name."""
    families = _import_families().items()
    return {name: f"{prefix}:{model_name}" for prefix, family in families for name, model_name in family.NAMES.items()}


def canonicalize_name(name: str) -> str:
    """Return the name that a backbone's stores record, without loading weights."""
    if (Path(name) / TUNED_WEIGHTS_FILE).is_file():
        return read_tuned_name(Path(name) / TUNED_WEIGHTS_FILE)
    if match := _SIZE_SUFFIX.fullmatch(name):
        return f"{canonicalize_name(match[1])}@{int(match[2])}"
    for short_name, full_name in get_short_names().items():
        if name.lower() == short_name or name.replace("-quickgelu", "") == full_name:
            return short_name
    return make_paths_absolute(name)


def load_backbone(name: str) -> Backbone:
    """Return a pretrained backbone by name, or the fine-tuned network of a run directory.

    A name may end in `@SIZE`, the side of the square input in pixels, as in `dinov2-b14@224`.

    Raises:
        UserError: The name is unknown, the weights cannot be loaded, or the network is not supported.
    """
    if (Path(name) / TUNED_WEIGHTS_FILE).is_file():
        return load_tuned_backbone(Path(name) / TUNED_WEIGHTS_FILE)
    if seed_paths := sorted(Path(name).glob(f"seed-*/{TUNED_WEIGHTS_FILE}")):
        raise UserError(f"Each seed in {name} has its own backbone. Name one, such as {seed_paths[0].parent}.")
    name = canonicalize_name(name)
    families = _import_families()
    names = get_short_names()
    if match := _SIZE_SUFFIX.fullmatch(name):
        resized = load_backbone(match[1])
        resized.set_input_size(int(match[2]))
        resized.name = name
        return resized
    prefix, _, model_name = names.get(name, name).partition(":")
    if prefix not in families or not model_name:
        raise create_unknown_name_error(
            "backbone", name, [*names, "open_clip:MODEL/TAG", "timm:NAME", "a fine-tuned run"]
        )
    backbone: Backbone = families[prefix].load(name, model_name)
    return backbone


def load_tuned_backbone(path: Path) -> Backbone:
    """Return the pretrained backbone that a file of `Tuning` names, with the file's updates merged into it."""
    tuning = Tuning.read(path)
    if tuning.base_identity is None:
        backbone: Backbone = create_uninitialized(tuning.base)
    else:
        backbone = load_backbone(tuning.base)
        if compute_tensors_digest(backbone.get_weights()) != tuning.base_identity["weights"]:
            raise UserError(f"{tuning.base} now has other weights than those that {path.parent} was fine-tuned from.")
        backbone.restore_identity(tuning.base_identity)
    for update in tuning.updates:
        merge_update(backbone.create_tower().network, update)
    backbone.name = tuning.name
    backbone.tuning = tuning
    return backbone
