"""Finding the labels that a text query names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..data.schema import ColumnSchema
from ..text import normalize_label

_STOP_WORDS = frozenset(["a", "an", "the", "and", "or", "of", "in", "for", "with", "made", "photo", "image", "picture"])
_NEGATIONS = frozenset(["no", "non", "not", "without"])
_PLURAL_ENDINGS = [("s", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"), ("children", "child")]
_PLURAL_ENDINGS += [(f"{ending}es", ending) for ending in ("s", "x", "z", "ch", "sh", "o")]
_WORD_SEPARATOR = re.compile(r"['\u2019]s\b|[\s!-/:-@\[-`{-~\u2010-\u2027]+")
_SEGMENT_SEPARATOR = re.compile(r"[./>|&,:]| and ")


class Term(NamedTuple):
    """The condition that a column has one of `values` or, if `is_negated`, none of them."""

    column: int
    values: frozenset[int]
    is_negated: bool = False


class ParsedQuery(NamedTuple):
    terms: list[Term]
    unknown_words: list[str]


class _Entry(NamedTuple):
    """A phrase by which a value is found."""

    column: int
    value: int
    is_whole: bool
    words: frozenset[str]


class _Match(NamedTuple):
    """The values of one column that a phrase names. The least match is the preferred one."""

    is_inflected: bool
    is_partial_attribute: bool
    column: int
    is_whole: bool
    """Whether the phrase is the whole label of one of `values`."""
    values: frozenset[int]


def _split_words(text: str) -> list[str]:
    return [word for word in _WORD_SEPARATOR.split(re.sub("[,&]", " and ", normalize_label(text))) if word]


def _list_singulars(word: str) -> list[str]:
    """Return the words of which `word` could be an English plural."""
    endings = [] if len(word) < 4 and word != "men" else _PLURAL_ENDINGS
    return [word.removesuffix(plural) + singular for plural, singular in endings if word.endswith(plural)]


def _iterate_label_parts(label: str) -> Iterator[list[str]]:
    """Yield the phrases that name a label's kind: `boots`, `ankle` and `ankle boots` for `Shoes.Boots.Ankle`.

    They are each run of its segments, with or without the first segment, and the last words of each segment.
    """
    segments = [words for part in _SEGMENT_SEPARATOR.split(normalize_label(label)) if (words := _split_words(part))]
    for start, segment in enumerate(segments):
        yield from (segment[index:] for index in range(1, len(segment)))
        for stop in range(start + 1, len(segments) + 1):
            words = [word for words in segments[start:stop] for word in words]
            yield from (words, segments[0] + words)


class QueryParser:
    """Matches phrases to labels in any word order, letter case and grammatical number."""

    def __init__(self, columns: Sequence[ColumnSchema], known_values: Sequence[Sequence[int]]) -> None:
        """`known_values` has, for each column, the indices of the values that may be matched."""
        self._columns = columns
        labels = [(i, v, columns[i].values[v]) for i, values in enumerate(known_values) for v in values]
        texts = [*(label for _, _, label in labels), *(column.name for column in columns)]
        words = sorted({word for text in texts for word in _split_words(text)})
        self._stems = {singular: word for word in words for singular in _list_singulars(word)}
        self._stems |= {word: self._stems.get(word, word) for word in words}  # A plural stands for both numbers.
        self._phrases = defaultdict[frozenset[str], list[_Entry]](list)
        for index, value, label in labels:
            whole = _split_words(label)
            name = _split_words(columns[index].name)
            for phrase in [whole, *(part for part in _iterate_label_parts(label) if set(part) - _STOP_WORDS)]:
                for variant in (phrase, phrase + name) if phrase else ():  # "leather insole" names its column.
                    entry = _Entry(index, value, set(phrase) == set(whole), frozenset(variant))
                    self._phrases[self._get_key(variant)].append(entry)
        self._max_length = 1 + max(map(len, self._phrases), default=0)

    def _get_key(self, words: Sequence[str]) -> frozenset[str]:
        forms = ([word, *_list_singulars(word)] for word in words)
        return frozenset(next((self._stems[f] for f in form if f in self._stems), form[0]) for form in forms)

    def _find_matches(self, words: Sequence[str]) -> list[_Match]:
        """An object covers its kinds. An attribute does so only if no label is the whole phrase."""
        matches = []
        all_entries = self._phrases.get(self._get_key(words), [])
        for column in {entry.column for entry in all_entries}:
            entries = [entry for entry in all_entries if entry.column == column]
            if len({entry.words == set(words) for entry in entries if entry.is_whole}) > 1:  # Both `Flat` and `Flats`.
                entries = [entry for entry in entries if entry.words == set(words)]
            if (is_whole := any(entry.is_whole for entry in entries)) and column > 0:
                entries = [entry for entry in entries if entry.is_whole]
            is_inflected = all(entry.words != set(words) for entry in entries)
            values = frozenset(entry.value for entry in entries)
            matches.append(_Match(is_inflected, column > 0 and not is_whole, column, is_whole, values))
        return sorted(matches)

    def parse_query(self, text: str) -> ParsedQuery:
        """Match the longest phrases from the end of `text`, where English has the noun."""
        words = _split_words(text)
        terms: list[Term] = []
        unknown_words: list[str] = []
        conjunction = ""
        while words:
            lengths = range(min(len(words), self._max_length), 0, -1)
            length, matches = next(((n, m) for n in lengths if (m := self._find_matches(words[-n:]))), (1, []))
            phrase = words[-length:]
            words = words[:-length]
            previous = next((index for index in reversed(range(len(words))) if words[index] not in _STOP_WORDS), None)
            if matches and previous is not None and words[previous] in _NEGATIONS:
                terms.append(Term(matches[0].column, matches[0].values, is_negated=True))
                words = words[:previous]
            elif not self._add_term(terms, matches, conjunction):
                unknown_words = [word for word in phrase if word not in _STOP_WORDS] + unknown_words
            conjunction = phrase[0] if phrase[0] in ("and", "or") else conjunction * (phrase[0] in _STOP_WORDS)
        return ParsedQuery(terms[::-1], unknown_words)

    def _add_term(self, terms: list[Term], matches: list[_Match], conjunction: str) -> bool:
        """Add the preferred match that is consistent with `terms`, and return whether there is one.

        A single-label column has one term. Its values are alternatives if `conjunction` joins them to the phrase or,
        failing every other reading, if the phrase is a whole label.
        """
        indices = {term.column: index for index, term in enumerate(terms) if not term.is_negated}
        for match in matches:
            index = indices.get(match.column)
            is_multi_label = self._columns[match.column].is_multi_label
            if index is None or (is_multi_label and conjunction != "or"):
                terms.append(Term(match.column, match.values))
                return True
            current = terms[index].values
            if values := current | match.values if conjunction else current & match.values:
                terms[index] = Term(match.column, values)
                return True
        whole = [match for match in matches if match.is_whole]
        return bool(whole) and self._add_term(terms, whole, "or")
