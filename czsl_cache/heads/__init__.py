"""Heads: models over cached features. Each is one module here, which names its class `HEAD`."""

from .base import Batch, Context, Features, Head, HeadSpec, Input, Scorer

__all__ = ["Batch", "Context", "Features", "Head", "HeadSpec", "Input", "Scorer"]
