"""What a backbone can provide. It needs no torch."""

from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]
"""The shape of an image's features, by kind."""
TextTowerKind = Literal["none", "fixed", "causal"]


@dataclass(frozen=True)
class BackboneSpec:
    """A loaded backbone, its store and a run on that store all describe it with this record."""

    shapes: Shapes
    """Every backbone has the kind `pooled`."""
    text_tower: TextTowerKind = "none"
    """A `causal` tower, such as CLIP's, encodes learnable prompts. A `fixed` one, such as SigLIP's, only texts."""
    has_aspect_view: bool = False
    """Whether it accepts any grid of patches. Every backbone has the other views."""

    @property
    def has_text_tower(self) -> bool:
        return self.text_tower != "none"

    @property
    def default_view(self) -> str:
        """CLIP keeps `crop`, which the papers' heads read."""
        return "aspect" if self.has_aspect_view and self.text_tower != "causal" else "crop"
