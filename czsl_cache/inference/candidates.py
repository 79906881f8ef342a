"""Reading the candidate pairs that a caller lists, which may have words that are not in the run's vocabulary."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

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


class _WordIndex:
    """The attributes or the objects of a vocabulary, followed by any new words, with lookup by normalized name."""

    def __init__(self, known_names: list[str]) -> None:
        self.known_names = known_names
        self.names = list(known_names)
        self._indices = {normalize_label(name): index for index, name in enumerate(known_names)}

    def __contains__(self, word: str) -> bool:
        return normalize_label(word) in self._indices

    def get_index(self, word: str) -> int:
        return self._indices[normalize_label(word)]

    def add_word(self, word: str) -> str:
        """Append `word`, and return its name."""
        name = " ".join(word.split())
        self._indices[normalize_label(word)] = len(self.names)
        self.names.append(name)
        return name


class _SplitRank(NamedTuple):
    """Prefers two known words, then a split at the line's explicit delimiter, then one known word."""

    is_known_pair: bool
    is_at_delimiter: bool
    known_count: int


def read_candidates(pairs: Pairs, vocabulary: Vocabulary, allow_new_words: bool) -> Candidates:
    """Return the pairs given as names, in a table with attr and obj, or in lines of `attr obj`.

    Raise `UserError` for an ambiguous line and, unless `allow_new_words`, for a word that is not in `vocabulary`.
    """
    attrs = _WordIndex(vocabulary.attrs)
    objs = _WordIndex(vocabulary.objs)
    selected = _select_splits(_read_splits(pairs, vocabulary), attrs, objs, allow_new_words)

    new_words = []
    for attr, obj in selected:
        for word, words in (attr, attrs), (obj, objs):
            if word not in words:
                name = words.add_word(word)
                new_words.append(f"'{name}'{_suggest_word(word, words.known_names)}")
    if new_words:
        logger.warning(f"These words were not in training, so the text tower scores them:{format_items(new_words)}")

    schema = LabelSchema(attrs.names, objs.names)
    schema.check_limits(format_parameter("pairs"))
    attr_indices = np.array([attrs.get_index(attr) for attr, _ in selected])
    obj_indices = np.array([objs.get_index(obj) for _, obj in selected])
    encoded_pairs = np.unique(schema.encoding.encode(attr_indices, obj_indices))
    new_counts = len(schema.attrs) - len(vocabulary.attrs), len(schema.objs) - len(vocabulary.objs)
    return Candidates(schema.attrs, schema.objs, encoded_pairs, new_counts)


def _select_splits(
    splits_by_location: dict[str, list[tuple[str, str]]], attrs: _WordIndex, objs: _WordIndex, allow_new_words: bool
) -> list[tuple[str, str]]:
    """Return the best (attr, obj) reading of each entry. Raise `UserError` unless each has exactly one."""
    selected = []
    errors = []
    for location, splits in splits_by_location.items():
        splits = [(attr, obj) for attr, obj in splits if normalize_label(attr) and normalize_label(obj)]
        ranks = [_rank_split(split, attrs, objs) for split in splits]
        best = [split for split, rank in zip(splits, ranks, strict=True) if rank == max(ranks)]
        if len(best) != 1:
            errors.append(location)
            continue
        attr, obj = best[0]
        if allow_new_words or max(ranks).is_known_pair:
            selected.append((attr, obj))
        else:
            errors.append(location + _suggest_word(attr, attrs.known_names) + _suggest_word(obj, objs.known_names))

    if errors or not selected:
        problem = (
            "are not one attribute and one object. Separate the two with a comma"
            if allow_new_words
            else "are not an attribute and an object of the run, which has no text tower to score new words"
        )
        raise UserError(f"These pairs {problem}:{format_items(errors or ['(none given)'])}")
    return selected


def _rank_split(split: tuple[str, str], attrs: _WordIndex, objs: _WordIndex) -> _SplitRank:
    attr, obj = split
    known_count = sum([attr in attrs, obj in objs])
    is_known_pair = known_count == 2
    is_at_delimiter = is_known_pair or not re.search(r"[,;\t]", attr + obj)
    return _SplitRank(is_known_pair, is_at_delimiter, known_count)


def _suggest_word(word: str, names: list[str]) -> str:
    """Return a question that names the closest of `names` if `word` is a likely typo of it, or an empty string."""
    if normalize_label(word) in map(normalize_label, names):
        return ""
    spellings = {format_prompt_label(name): name for name in names}
    text = format_prompt_label(word)
    matches = get_close_matches(text, spellings, 1, _MIN_TYPO_SIMILARITY)
    if not matches:  # Transposed letters of a short word are below any useful similarity cutoff.
        matches = [spelling for spelling in spellings if sorted(spelling) == sorted(text)]
    return f" (did you mean '{spellings[matches[0]]}'?)" if matches else ""


def _read_splits(pairs: Pairs, vocabulary: Vocabulary) -> dict[str, list[tuple[str, str]]]:
    """Return the possible (attr, obj) readings of each entry, by its location."""
    if not isinstance(pairs, str | Path):
        entries = [(entry,) if isinstance(entry, str) else tuple(map(str, entry)) for entry in pairs]
        return {repr(entry): [(entry[0], entry[1])] if len(entry) == 2 else [] for entry in entries}

    path = Path(pairs)
    obj_column, attr_column, *_ = vocabulary.columns
    for titles in (attr_column.name, obj_column.name), ("attr", "obj"):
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
