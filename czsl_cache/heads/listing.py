"""Describing a head's settings to a user."""

from types import UnionType
from typing import Any, Literal, TypedDict, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from .base import Head

_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_TYPE_NAMES = {bool: "true, false", int: "an integer", float: "a number", str: "text"}


class SettingDescription(TypedDict):
    name: str
    default: object
    values: str
    """The allowed values, in words."""
    scoring: bool
    """Whether it can change without training."""
    description: str | None


def describe_settings(head_class: type[Head]) -> list[SettingDescription]:
    defaults = head_class.get_listed_defaults()
    scoring_names = head_class.get_spec().scoring_settings
    fields = {name: head_class.Settings.get_declared_field(name) for name in head_class.Settings.model_fields}
    return [
        SettingDescription(
            name=name,
            default=defaults[name],
            values=_describe_values(field),
            scoring=name in scoring_names,
            description=field.description,
        )
        for name, field in fields.items()
    ]


def _describe_values(field: FieldInfo) -> str:
    bounds = []
    for constraint in field.metadata:
        bounds += [
            f"{sign} {getattr(constraint, key)}" for key, sign in _BOUND_SYMBOLS.items() if hasattr(constraint, key)
        ]
    return " ".join([_describe_type(field.annotation), " and ".join(bounds)]).strip()


def _describe_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return ", ".join(map(str, arguments))
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, arguments))
    if origin is list:
        return f"a list of: {_describe_type(arguments[0])}"
    return _TYPE_NAMES.get(annotation, getattr(annotation, "__name__", ""))
