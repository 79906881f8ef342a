"""Joining the runs that are seeds of one recipe, and the score files of one method."""

from collections import defaultdict
from collections.abc import Sequence

from ..artifacts.run import Run
from ..metrics.score_file import ScoreFile
from ..storage.outputs import hash_file

Member = Run | ScoreFile
Group = Sequence[Member]
"""What one row or curve stands for: seeds of a recipe, or score files of one name."""


def compute_source_id(member: Member) -> str:
    """Return what identifies the member's content among the sources of an output file."""
    return member.id if isinstance(member, Run) else hash_file(member.path)


def group_members(members: Sequence[Member], joins_seeds: bool) -> list[Group]:
    """Return the members of each row, with the rows in the order of `members`."""
    groups: list[Group] = [
        *_group_runs([member for member in members if isinstance(member, Run)], joins_seeds),
        *_group_files([member for member in members if isinstance(member, ScoreFile)], joins_seeds),
    ]
    indices = {id(member): index for index, member in enumerate(members)}
    return sorted(groups, key=lambda group: min(indices[id(member)] for member in group))


def _get_metrics(run: Run) -> object:
    return run.result["val"], run.result["test"]


def _can_merge(first: Run, second: Run) -> bool:
    """Return whether two finished runs of one recipe differ only in their seed, or are repetitions."""
    if first.record.name != second.record.name:
        return False
    for name in ("heads_digest", "precision"):
        values = {getattr(run.record, name) for run in (first, second)}
        if len(values - {""}) > 1:  # An earlier release may not have recorded it.
            return False
    # With one seed, other metrics show a difference that the records lack, such as an undeclared file.
    return first.record.seed != second.record.seed or _get_metrics(first) == _get_metrics(second)


def _group_runs(runs: Sequence[Run], by_recipe: bool) -> list[list[Run]]:
    """Return the runs of each row, by ascending seed."""
    groups_by_key: dict[object, list[dict[int, Run]]] = defaultdict(list)
    for run in runs:
        key = (run.recipe_digests, bool(run.result["test"])) if by_recipe and run.is_finished else run.directory
        groups = groups_by_key[key]
        for group in reversed(groups):  # The seeds of one directory are consecutive.
            if not run.is_finished or all(_can_merge(run, other) for other in group.values()):
                group[run.record.seed] = run
                break
        else:
            groups.append({run.record.seed: run})
    return [[group[seed] for seed in sorted(group)] for groups in groups_by_key.values() for group in groups]


def _group_files(files: Sequence[ScoreFile], by_name: bool) -> list[list[ScoreFile]]:
    """Only the array `name` joins files: `scores.npz` in two directories may be two methods."""
    groups: dict[object, dict[object, ScoreFile]] = defaultdict(dict)
    for file in files:
        path = file.path.resolve()
        groups[file.name if by_name and file.name else path][path] = file
    return [list(group.values()) for group in groups.values()]
