"""The frozen text towers."""

from .siglip import SiglipTextTower
from .tower import TextTower

TextEncoder = TextTower | SiglipTextTower
"""A tower with `encode_texts` and `scale`. Only `TextTower` also encodes learnable prompts."""
