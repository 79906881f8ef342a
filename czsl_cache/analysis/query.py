"""Finding the labels that a text query names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from ..data.schema import OBJ_COLUMN, ColumnSchema
from ..text import normalize_label

_STOP_WORDS = frozenset(["a", "an", "the", "and", "or", "of", "in", "for", "with", "made", "photo", "image", "picture"])
_NEGATIONS = frozenset(["no", "non", "not", "without"])
_PLURAL_ENDINGS = [("s", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"), ("children", "child")]
_PLURAL_ENDINGS += [(f"{ending}es", ending) for ending in ("s", "x", "z", "ch", "sh", "o")]
_MIN_PLURAL_LENGTH = 4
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
    is_full_label: bool
    words: frozenset[str]


class _Match(NamedTuple):
    """The values of one column that a phrase names. The least match is the preferred one."""

    is_inflected: bool
    is_partial_attribute: bool
    column: int
    is_full_label: bool
    """Whether the phrase is the full label of one of `values`."""
    values: frozenset[int]


def _split_words(text: str) -> list[str]:
    text = re.sub("[,&]", " and ", normalize_label(text))
    return [word for word in _WORD_SEPARATOR.split(text) if word]


def _list_singulars(word: str) -> list[str]:
    """Return the words of which `word` could be an English plural."""
    if len(word) < _MIN_PLURAL_LENGTH and word != "men":
        return []
    return [word.removesuffix(plural) + singular for plural, singular in _PLURAL_ENDINGS if word.endswith(plural)]


def _iterate_label_parts(label: str) -> Iterator[list[str]]:
    """Yield the phrases that name a label's kind: `boots`, `ankle` and `ankle boots` for `Shoes.Boots.Ankle`.

    They are each run of its segments, with or without the first segment, and the last words of each segment.
    """
    parts = [_split_words(part) for part in _SEGMENT_SEPARATOR.split(normalize_label(label))]
    segments = [words for words in parts if words]
    for start, segment in enumerate(segments):
        for index in range(1, len(segment)):
            yield segment[index:]
        for stop in range(start + 1, len(segments) + 1):
            words = list(chain.from_iterable(segments[start:stop]))
            yield words
            yield segments[0] + words


def _build_stems(texts: Iterable[str]) -> dict[str, str]:
    """Map the words of `texts`, and their possible singulars, to one form. A plural stands for both numbers."""
    words = sorted({word for text in texts for word in _split_words(text)})
    stems = {}
    for word in words:
        for singular in _list_singulars(word):
            stems[singular] = word
    for word in words:
        stems.setdefault(word, word)
    return stems


def _find_negation(words: Sequence[str]) -> int | None:
    """Return the index of the last of `words` that is not a stop word, if it is a negation."""
    for index in reversed(range(len(words))):
        if words[index] not in _STOP_WORDS:
            return index if words[index] in _NEGATIONS else None
    return None


class QueryParser:
    """Matches phrases to labels in any word order, letter case and grammatical number."""

    def __init__(self, columns: Sequence[ColumnSchema], known_values: Sequence[Sequence[int]]) -> None:
        """`known_values` has, for each column, the indices of the values that may be matched."""
        self._columns = columns
        texts = [column.name for column in columns]
        for column, values in enumerate(known_values):
            texts += [columns[column].values[value] for value in values]
        self._stems = _build_stems(texts)

        self._compounds: dict[str, list[str]] = {}
        """The adjacent words of the labels, by their joined spelling in either number."""
        for text in texts:
            for first, second in pairwise(_split_words(text)):
                self._compounds |= {first + form: [first, second] for form in (second, *_list_singulars(second))}

        self._phrases: dict[frozenset[str], list[_Entry]] = defaultdict(list)
        self._leading_phrases: dict[frozenset[str], list[_Entry]] = defaultdict(list)
        """The first words of attributes, as `navy` of `Navy Blue`. They count only where no other phrase does."""
        for column, values in enumerate(known_values):
            for value in values:
                self._index_label(column, value)
        self._max_length = 1 + max(map(len, self._phrases), default=0)

    def _index_label(self, column: int, value: int) -> None:
        """Add an entry to `_phrases` for each phrase that names `value`."""
        label = self._columns[column].values[value]
        label_words = _split_words(label)
        column_words = _split_words(self._columns[column].name)
        parts = [part for part in _iterate_label_parts(label) if set(part) - _STOP_WORDS]
        for phrase in [label_words, *parts]:
            if not phrase:
                continue
            for variant in (phrase, phrase + column_words):  # "leather insole" names its column.
                entry = _Entry(column, value, set(phrase) == set(label_words), frozenset(variant))
                self._phrases[self._get_key(variant)].append(entry)

        for length in range(1, len(label_words) if column != OBJ_COLUMN else 0):
            phrase = label_words[:length]
            if phrase[-1] not in _STOP_WORDS | _NEGATIONS:
                self._leading_phrases[self._get_key(phrase)].append(_Entry(column, value, False, frozenset(phrase)))

    def _respell_compounds(self, words: list[str]) -> list[str]:
        """Return `words` joined or divided as the labels have them: `t shirt` for `Tshirts`, and the reverse."""
        respelled: list[str] = []
        for word in words:
            joined = "".join([*respelled[-1:], word])
            if respelled and self._get_stem(joined) in self._stems and not self._divide_word(joined):
                respelled[-1] = joined
            elif self._get_stem(word) in self._stems:
                respelled.append(word)
            else:
                respelled += self._divide_word(word) or [word]
        return respelled

    def _divide_word(self, word: str) -> list[str] | None:
        forms = [word, *_list_singulars(word)]
        return next((self._compounds[form] for form in forms if form in self._compounds), None)

    def _get_stem(self, word: str) -> str:
        for form in [word, *_list_singulars(word)]:
            if form in self._stems:
                return self._stems[form]
        return word

    def _get_key(self, words: Sequence[str]) -> frozenset[str]:
        return frozenset(map(self._get_stem, words))

    def _find_matches(self, words: Sequence[str]) -> list[_Match]:
        """An object covers its kinds. An attribute does so only if no label is the full phrase."""
        word_set = set(words)
        key = self._get_key(words)
        all_entries = self._phrases.get(key) or self._leading_phrases.get(key, [])
        matches = []
        for column in {entry.column for entry in all_entries}:
            entries = [entry for entry in all_entries if entry.column == column]
            is_exact = [entry.words == word_set for entry in entries if entry.is_full_label]
            if any(is_exact) and not all(is_exact):  # Both `Flat` and `Flats`.
                entries = [entry for entry in entries if entry.words == word_set]

            is_attribute = column != OBJ_COLUMN
            is_full_label = any(entry.is_full_label for entry in entries)
            if is_attribute and is_full_label:
                entries = [entry for entry in entries if entry.is_full_label]

            is_inflected = all(entry.words != word_set for entry in entries)
            values = frozenset(entry.value for entry in entries)
            matches.append(_Match(is_inflected, is_attribute and not is_full_label, column, is_full_label, values))
        return sorted(matches)

    def _match_last_phrase(self, words: Sequence[str]) -> tuple[int, list[_Match]]:
        """Return the length and the matches of the longest suffix of `words` that has any, or else 1 and none."""
        for length in range(min(len(words), self._max_length), 0, -1):
            if matches := self._find_matches(words[-length:]):
                return length, matches
        return 1, []

    def parse_query(self, text: str) -> ParsedQuery:
        """Match the longest phrases from the end of `text`, where English has the noun."""
        words = self._respell_compounds(_split_words(text))
        terms: list[Term] = []
        unknown_words: list[str] = []
        conjunction = ""
        while words:
            length, matches = self._match_last_phrase(words)
            phrase = words[-length:]
            words = words[:-length]

            negation_index = _find_negation(words)
            if matches and negation_index is not None:
                terms.append(Term(matches[0].column, matches[0].values, is_negated=True))
                words = words[:negation_index]
            elif not self._add_term(terms, matches, conjunction):
                unknown_words = [word for word in phrase if word not in _STOP_WORDS] + unknown_words

            if phrase[0] in ("and", "or"):
                conjunction = phrase[0]
            elif phrase[0] not in _STOP_WORDS:
                conjunction = ""
        terms.reverse()
        return ParsedQuery(terms, unknown_words)

    def _add_term(self, terms: list[Term], matches: list[_Match], conjunction: str) -> bool:
        """Add the preferred match that is consistent with `terms`, and return whether there is one.

        A single-label column has one term. Its values are alternatives if `conjunction` joins them to the phrase or,
        failing every other reading, if the phrase is a full label.
        """
        indices = {term.column: index for index, term in enumerate(terms) if not term.is_negated}
        for match in matches:
            index = indices.get(match.column)
            is_multi_label = self._columns[match.column].is_multi_label
            if index is None or (is_multi_label and conjunction != "or"):
                terms.append(Term(match.column, match.values))
                return True
            current = terms[index].values
            values = current | match.values if conjunction else current & match.values
            if values:
                terms[index] = Term(match.column, values)
                return True

        full_label_matches = [match for match in matches if match.is_full_label]
        if not full_label_matches:
            return False
        return self._add_term(terms, full_label_matches, "or")
