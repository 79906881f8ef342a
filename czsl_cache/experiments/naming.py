"""What tables and figures call runs and score files: a name that the user gave, or what distinguishes them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from ..artifacts.run import Run
from ..metrics.score_file import ScoreFile
from .grouping import Group

_PATH_SETTINGS = ("start_from", "feasibility")


def name_groups(groups: Sequence[Group]) -> list[str]:
    """Return a distinct name without any path for each group."""
    names = [""] * len(groups)
    files: dict[int, ScoreFile] = {}
    runs_by_name: dict[str | None, dict[int, Run]] = defaultdict(dict)
    for index, (first, *_) in enumerate(groups):
        if isinstance(first, Run):
            runs_by_name[first.record.name or None][index] = first
        elif isinstance(first, ScoreFile):
            files[index] = first

    stem_counts = Counter(file.path.stem for file in files.values())
    for index, file in files.items():
        stem = file.path.stem
        names[index] = file.name or (stem if stem_counts[stem] == 1 else f"{file.path.resolve().parent.name} {stem}")

    all_runs = {index: run for runs in runs_by_name.values() for index, run in runs.items()}
    for name, runs in runs_by_name.items():
        # An unnamed run is also told from the named ones, as an ablated variant is from the full method.
        compared = runs if name else all_runs
        differences = _describe_differences(list(compared.values()), needs_head=bool(files) and not name)
        descriptions = dict(zip(compared, differences, strict=True))
        for index, run in runs.items():
            description = descriptions[index]
            if name:
                names[index] = f"{name} ({description})" if description else name
            else:
                names[index] = description or get_head_title(run)
    return _number_repetitions(_add_seeds(names, groups))


def get_head_title(run: Run) -> str:
    return run.record.head.rpartition(":")[2]


def get_backbone_title(name: str) -> str:
    """Return a backbone's name, in which a path is reduced to its last part."""
    return re.sub(r"(?<=[:/])(?:[A-Za-z]:)?[/\\](?:.*[/\\])?", "", name)


def _describe_differences(runs: Sequence[Run], needs_head: bool) -> list[str]:
    """Return for each run its head, data set, backbone and settings, where they are not the same in all."""
    parts: list[list[str]] = [[] for _ in runs]
    heads = list(map(get_head_title, runs))
    datasets = [run.record.data["name"] for run in runs]
    backbones = [get_backbone_title(run.backbone_name) for run in runs]
    for values in (heads, datasets, backbones):
        if len(set(values)) > 1 or (values is heads and needs_head):
            for run_parts, value in zip(parts, values, strict=True):
                run_parts.append(value)

    has_several_modes = len({run.settings.get("finetune", "none") for run in runs}) > 1
    for head in set(heads):
        indices = [index for index, other in enumerate(heads) if other == head]
        head_runs = [runs[index] for index in indices]
        for name in _list_chosen_settings(head_runs):
            values = _format_setting_values(head_runs, name)
            is_tuned = name == "finetune" and has_several_modes and values[0] != "none"  # Unlike other heads.
            if len(set(values)) > 1 or is_tuned:
                for index, value in zip(indices, values, strict=True):
                    parts[index].append(f"{name}={value}")
        for index, versions in zip(indices, _describe_versions(head_runs), strict=True):
            parts[index] += versions
    return [", ".join(run_parts) for run_parts in parts]


def _describe_versions(runs: Sequence[Run]) -> list[list[str]]:
    """Return for each run of one head the files that were edited between runs, as in `head version 2`."""
    parts: list[list[str]] = [[] for _ in runs]
    file_names = {
        "head": [""] * len(runs),
        "labels": [run.record.data["name"] for run in runs],
        "feasibility": _format_setting_values(runs, "feasibility"),
    }
    for part, names in file_names.items():
        digests: dict[str, list[str | None]] = defaultdict(list)
        for run, name in sorted(zip(runs, names, strict=True), key=lambda item: item[0].record.started):
            if run.record.definition.get(part) not in digests[name]:
                digests[name].append(run.record.definition.get(part))
        for run_parts, run, name in zip(parts, runs, names, strict=True):
            if len(digests[name]) > 1:
                run_parts.append(f"{part} version {digests[name].index(run.record.definition.get(part)) + 1}")
    return parts


def _list_chosen_settings(runs: Sequence[Run]) -> list[str]:
    """Omit the settings that differ only as defaults that follow from the backbone or from another setting."""
    chosen: set[str] = set()
    for run in runs:
        chosen.update(run.settings if run.record.given_settings is None else run.record.given_settings)
    return sorted(chosen)


def _format_setting_values(runs: Sequence[Run], name: str) -> list[str]:
    """A run of format 1 or 2 does not know the defaults of its optional settings, but another run may."""
    known_defaults = [run.record.omitted_settings[name] for run in runs if name in run.record.omitted_settings]
    default = known_defaults[0] if known_defaults else "default"
    values = [run.settings.get(name, default) for run in runs]
    if name in _PATH_SETTINGS:
        values = [PurePath(value).name if isinstance(value, str) else value for value in values]
    return list(map(format_setting_value, values))


def format_setting_value(value: object) -> str:
    if isinstance(value, list):
        return "+".join(map(format_setting_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value) or "none"


def _add_seeds(names: list[str], groups: Sequence[Group]) -> list[str]:
    """Add the seed to the names of single runs that would otherwise be equal."""
    seeds = [first.record.seed if isinstance(first, Run) and not rest else None for first, *rest in groups]
    seeds_by_name = defaultdict(set)
    for name, seed in zip(names, seeds, strict=True):
        seeds_by_name[name].add(seed)
    return [
        f"{name}, seed {seed}" if seed is not None and len(seeds_by_name[name]) > 1 else name
        for name, seed in zip(names, seeds, strict=True)
    ]


def _number_repetitions(names: list[str]) -> list[str]:
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return numbered
