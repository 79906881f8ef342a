"""SigLIP's tokenizer, stored as JSON that both tokenizers 0.2x, which transformers requires, and 1.x can read."""

import json
from pathlib import Path
from typing import Any

from ...errors import UserError

_FILE_NAMES = ("tokenizer.json", "tokenizer_config.json")


def fetch_tokenizer_json(repository: str, directory: Path | None, context_length: int) -> str:
    """Return a tokenizer that pads to `context_length`: that of `directory` if it has one, else the hub's."""
    tokenizer_path, config_path = _find_tokenizer_files(repository, directory)
    text = tokenizer_path.read_text(encoding="utf-8")
    pad_token = json.loads(config_path.read_bytes())["pad_token"]
    document = json.loads(text)
    document["truncation"] = None
    document["padding"] = {
        "strategy": {"Fixed": context_length},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": load_tokenizer(text).token_to_id(pad_token),
        "pad_type_id": 0,
        "pad_token": pad_token,
    }
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _find_tokenizer_files(repository: str, directory: Path | None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    if directory and all((directory / name).is_file() for name in _FILE_NAMES):
        return [directory / name for name in _FILE_NAMES]
    try:
        return [Path(hf_hub_download(repository, name)) for name in _FILE_NAMES]
    except OSError as error:
        if directory is None:
            raise
        raise UserError(
            f"{directory} needs the files {' and '.join(_FILE_NAMES)}, which could not be downloaded. "
            f"Copy them there from huggingface.co/{repository}."
        ) from error


def load_tokenizer(text: str) -> Any:
    """Return an object with the methods `encode` and `token_to_id`."""
    from tokenizers import Tokenizer

    if compile_tokenizer := getattr(Tokenizer, "compile", None):  # From tokenizers 1.0.
        return compile_tokenizer(Tokenizer.from_str(text))
    document = json.loads(text)
    if document["version"] == "2.0":
        text = json.dumps(_migrate_to_version_1(document))
    return Tokenizer.from_str(text)


def _migrate_to_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Convert a tokenizer that czsl-cache 0.2.0 stored in the format of tokenizers 1.0. It only needs to encode."""
    pre_tokenizer = document["pre_tokenizer"]
    if metaspace := document["piece_normalizer"]:  # Version 1 has it and the split that follows it in one component.
        pre_tokenizer = {
            "type": "Metaspace",
            "replacement": metaspace["replacement"],
            "prepend_scheme": metaspace["prepend"],
        }
    return {
        "version": "1.0",
        "padding": document["padding"],
        "added_tokens": document["added_tokens"],
        "normalizer": _migrate_patterns(document["normalizer"]),
        "pre_tokenizer": _migrate_patterns(pre_tokenizer),
        "post_processor": _migrate_template(document["post_processor"]["single"]),
        "model": document["model"],
    }


def _migrate_patterns(component: Any) -> Any:
    """Replace each regular expression's record by its pattern."""
    if isinstance(component, list):
        return [_migrate_patterns(item) for item in component]
    if not isinstance(component, dict):
        return component
    if "Regex" in component:
        return {"Regex": component["Regex"]["pattern"]}
    return {key: _migrate_patterns(value) for key, value in component.items()}


def _migrate_template(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    template = []
    special_tokens = {}
    for index, piece in enumerate(pieces):
        if "seq" in piece:
            template.append({"Sequence": {"id": piece["seq"], "type_id": 0}})
        else:
            name = f"special{index}"
            template.append({"SpecialToken": {"id": name, "type_id": 0}})
            special_tokens[name] = {"id": name, "ids": piece["ids"], "tokens": [name] * len(piece["ids"])}
    return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special_tokens}
