"""Generate reference.md from the commands' options, the heads' settings and the public functions' docstrings."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import click

import czsl_cache
from czsl_cache.cli import czsl
from czsl_cache.heads.base import Head
from czsl_cache.heads.listing import SettingDescription, describe_settings
from czsl_cache.heads.registry import get_builtin_heads
from czsl_cache.inference.predictor import Predictor

REFERENCE_PATH = Path(__file__).with_name("reference.md")
COMMON_OPTIONS = ("--json", "--data-dir", "--cache-dir", "--runs-dir")


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_options(options: list[click.Option], context: click.Context) -> str:
    rows = []
    for option in options:
        usage, description = option.get_help_record(context)
        rows.append([f"`{usage}`", " ".join(description.split()).replace("<", "&lt;")])
    return format_table(["option", "description"], rows)


def iterate_commands(command: click.Command, parent: click.Context | None = None) -> Iterator[click.Context]:
    """Yield a context for each command under `command` that is not a group."""
    context = click.Context(command, parent, command.name, **command.context_settings)
    if not isinstance(command, click.Group):
        yield context
    for subcommand in getattr(command, "commands", {}).values():
        yield from iterate_commands(subcommand, context)


def describe_commands() -> Iterator[str]:
    contexts = list(iterate_commands(czsl))
    yield "## Commands"
    yield (
        "`czsl-train` is `czsl train`, and `python -m czsl_cache` is `czsl`. The exit status is 0 on success, 2 for an "
        "invalid call or input, and 1 for any other failure. Several commands share these options:"
    )
    yield format_options([p for p in contexts[0].command.params if p.opts[0] in COMMON_OPTIONS], contexts[0])
    for context in contexts:
        command = context.command
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        yield f"### {context.command_path}"
        yield f"```text\n{' '.join([context.command_path, *command.collect_usage_pieces(context)])}\n```"
        yield inspect.cleandoc(command.help)
        if specific_options := [option for option in options if option.opts[0] not in COMMON_OPTIONS]:
            yield format_options(specific_options, context)
        shared_names = [f"`{option.opts[0]}`" for option in options if option.opts[0] in COMMON_OPTIONS]
        yield f"Shared options: {', '.join(shared_names)}."


def format_settings(settings: list[SettingDescription]) -> str:
    rows = []
    for setting in settings:
        default = json.dumps(setting["default"])
        rows.append([f"`{setting['name']}`", f"`{default}`", setting["values"], setting["description"] or ""])
    return format_table(["setting", "default", "values", "meaning"], rows)


def describe_heads() -> Iterator[str]:
    yield "## Settings"
    yield "Change a setting with `--set KEY=VALUE`, under `[settings]` in a recipe, or with `settings={...}` in Python."
    shared = describe_settings(Head)
    yield "### Every trained head"
    yield "A head's own table replaces these rows. `zeroshot` has only `precision`, `feasibility` and `metric_topk`."
    yield format_settings(shared)
    for head_name, head in sorted(get_builtin_heads().items()):
        settings = [setting for setting in describe_settings(head) if setting not in shared]
        yield f"### {head_name}"
        scoring_names = "`, `".join(sorted(head.get_spec().scoring_settings))
        yield f"Default backbone: `{head.backbone}`. Scoring settings: `{scoring_names}`."
        if overrides := " ".join(f"{name}={value}" for name, value in head.small_data_defaults.items()):
            size = head.small_train_size
            yield f"Defaults for up to {size:,} training images, unless one of these is set: `{overrides}`."
        if overrides := " ".join(f"{name}={json.dumps(value)}" for name, value in head.aspect_defaults.items()):
            yield f"Defaults with a transformer other than CLIP's: `{overrides}`."
        yield format_settings(settings)


def describe_function(name: str, function: Callable) -> Iterator[str]:
    """Yield the signature without annotations, and the Google-style docstring as Markdown."""
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    summary, *sections = re.split(r"\n\n(\w+):\n", inspect.getdoc(function))
    yield f"### {name}"
    yield f"```python\n{name}{str(signature).replace('<factory>', '...')}\n```"
    yield summary
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            yield f"**Returns.** {' '.join(body.split())}"
            continue
        entries = [entry.split(":", 1) for entry in re.split(r"\n {4}(?=\w)", body)]
        rows = [[f"`{key.strip()}`", " ".join(text.split())] for key, text in entries]
        yield format_table(["raises", "condition"] if title == "Raises" else ["argument", "description"], rows)


def describe_functions() -> Iterator[str]:
    yield "## Python"
    yield (
        "These names are in `czsl_cache`. A path is a `str` or a `Path`. The results of `train`, `evaluate`, `sweep`, "
        "`compare` and `check_data` are dicts that a notebook shows as tables."
    )
    for name in czsl_cache.__all__:
        member = getattr(czsl_cache, name)
        if inspect.isfunction(member):
            yield from describe_function(name, member)
    yield from describe_function("Predictor.predict", Predictor.predict)
    yield from describe_function("Predictor.iterate_predictions", Predictor.iterate_predictions)
    yield from describe_function("Predictor.encode_images", Predictor.encode_images)
    yield from describe_function("Folders", czsl_cache.Folders)
    yield "### Errors"
    errors = (czsl_cache.UserError, czsl_cache.RunError)
    yield format_table(["error", "meaning"], [[f"`{error.__name__}`", inspect.getdoc(error)] for error in errors])


def generate_reference() -> str:
    introduction = (
        "[Commands](#commands), [settings](#settings) and [Python](#python). `make docs` generates this page."
    )
    return (
        "\n\n".join(["# Reference", introduction, *describe_commands(), *describe_heads(), *describe_functions()])
        + "\n"
    )


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), "utf-8")
