"""Reading the candidate pairs that a caller lists, which may have words that are not in the run's vocabulary."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from ..data.readers.formats import detect_format, read_any_table
from ..data.readers.table import MissingHeaderError, read_text
from ..data.schema import LabelSchema, Vocabulary, format_prompt_label
from ..errors import UserError, format_items, format_parameter
from ..runtime.logging import logger
from ..text import normalize_label

Pairs = str | Path | Iterable[tuple[str, str]]
_MIN_TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class Candidates(LabelSchema):
    """The vocabulary's words followed by the new words, and the sorted `pairs` in that schema's encoding."""

    pairs: np.ndarray
    new_counts: tuple[int, int] = (0, 0)
    """The numbers of new attributes and of new objects."""

    @property
    def has_new_words(self) -> bool:
        return any(self.new_counts)

    @property
    def known(self) -> LabelSchema:
        attr_count, obj_count = self.new_counts
        return LabelSchema(self.attrs[: len(self.attrs) - attr_count], self.objs[: len(self.objs) - obj_count])


def read_candidates(pairs: Pairs, vocabulary: Vocabulary, allow_new_words: bool) -> Candidates:
    """Return the pairs given as names, in a table with attr and obj, or in lines of `attr obj`.

    Raise `UserError` for an ambiguous line and, unless `allow_new_words`, for a word that is not in `vocabulary`.
    """
    words = list(vocabulary.attrs), list(vocabulary.objs)
    indices = [{normalize_label(word): index for index, word in enumerate(names)} for names in words]
    selected: list[tuple[str, str]] = []
    errors: list[str] = []
    for location, splits in _read_splits(pairs, vocabulary).items():
        splits = [split for split in splits if all(map(normalize_label, split))]
        ranks = [_rank_split(split, indices) for split in splits]
        best = [split for split, rank in zip(splits, ranks, strict=True) if rank == max(ranks)]
        if len(best) == 1 and (allow_new_words or max(ranks)[0]):
            selected += best
        else:
            errors.append(location + ("".join(map(_suggest_word, best[0], words)) if len(best) == 1 else ""))
    if errors or not selected:
        problem = (
            "are not one attribute and one object. Separate the two with a comma"
            if allow_new_words
            else "are not an attribute and an object of the run, which has no text tower to score new words"
        )
        raise UserError(f"These pairs {problem}:{format_items(errors or ['(none given)'])}")

    new_words = []
    for pair in selected:
        for word, names, known, vocabulary_names in zip(
            pair, words, indices, (vocabulary.attrs, vocabulary.objs), strict=True
        ):
            if known.setdefault(normalize_label(word), len(names)) == len(names):
                names.append(" ".join(word.split()))
                new_words.append(f"'{names[-1]}'{_suggest_word(word, vocabulary_names)}")
    if new_words:
        logger.warning(f"These words were not in training, so the text tower scores them:{format_items(new_words)}")
    (schema := LabelSchema(*words)).check_limits(format_parameter("pairs"))
    attrs, objs = (np.array([known[normalize_label(pair[i])] for pair in selected]) for i, known in enumerate(indices))
    new_counts = len(schema.attrs) - len(vocabulary.attrs), len(schema.objs) - len(vocabulary.objs)
    return Candidates(*words, np.unique(schema.encoding.encode(attrs, objs)), new_counts)


def _rank_split(split: tuple[str, str], indices: list[dict[str, int]]) -> tuple[bool, bool, int]:
    """Prefer two known words, then a split at the line's explicit delimiter, then one known word."""
    known_count = sum(normalize_label(word) in known for word, known in zip(split, indices, strict=True))
    return known_count == 2, known_count == 2 or not re.search(r"[,;\t]", "".join(split)), known_count


def _suggest_word(word: str, names: list[str]) -> str:
    """Return a question that names the closest of `names` if `word` is a likely typo of it, or an empty string."""
    if normalize_label(word) in map(normalize_label, names):
        return ""
    spellings = {format_prompt_label(name): name for name in names}
    text = format_prompt_label(word)
    # Transposed letters of a short word are below any useful similarity cutoff.
    matches = get_close_matches(text, spellings, 1, _MIN_TYPO_SIMILARITY) or [
        spelling for spelling in spellings if sorted(spelling) == sorted(text)
    ]
    return f" (did you mean '{spellings[matches[0]]}'?)" if matches else ""


def _read_splits(pairs: Pairs, vocabulary: Vocabulary) -> dict[str, list[tuple[str, str]]]:
    """Return the possible (attr, obj) readings of each entry, by its location."""
    if not isinstance(pairs, str | Path):
        entries = [(entry,) if isinstance(entry, str) else tuple(map(str, entry)) for entry in pairs]
        return {repr(entry): [(entry[0], entry[1])] if len(entry) == 2 else [] for entry in entries}
    path = Path(pairs)
    for titles in (vocabulary.columns[1].name, vocabulary.columns[0].name), ("attr", "obj"):
        with suppress(MissingHeaderError):
            table = read_any_table(path, titles)
            rows = zip(table.lines, *map(table.get_column, titles), strict=True)
            return {f"{path}, line {line}: {attr} {obj}": [(attr, obj)] for line, attr, obj in rows}
    if detect_format(path) != "csv":
        raise UserError(f"{path} has no header row with the columns attr and obj.")
    lines = (text.strip(' \t,;"') for text in read_text(path).splitlines())
    return {f"{path}, line {number}: {line}": _split_line(line) for number, line in enumerate(lines, 1) if line}


def _split_line(line: str) -> list[tuple[str, str]]:
    """Labels may contain spaces and punctuation, so every separator is a possible boundary."""
    return [(line[: match.start()], line[match.end() :]) for match in re.finditer(r'[\s,;"]+', line)]
