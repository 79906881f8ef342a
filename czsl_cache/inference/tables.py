"""Predictions as the rows of a table."""

from collections.abc import Sequence
from itertools import zip_longest

from .predictions import ImagePrediction, Tag

PAIR_COLUMNS = ("image", "rank", "attr", "obj", "probability", "seen", "attr_probability", "obj_probability", "note")
_VALUE_SEPARATOR = ";"
_DECIMALS = 4
_TERMINAL_PAIR_COLUMNS = ("rank", "attr", "obj", "probability", "note")


class PredictionTable:
    """Has a row for each predicted pair, or one if there is none. An image's first row also has its tags.

    A label column NAME has the titles NAME and NAME_probability. The pair's `obj` and `attr` columns serve the label
    columns of those names; any other name that is already a title gets the prefix `tag_`.
    """

    def __init__(self, column_names: Sequence[str]) -> None:
        self.header = list(PAIR_COLUMNS)
        self._titles: dict[str, str] = {}
        for name, pair_title in zip_longest(column_names, ("obj", "attr")):
            title = name
            if name != pair_title:
                while title in self.header or f"{title}_probability" in self.header:
                    title = f"tag_{title}"
                self.header += [title, f"{title}_probability"]
            self._titles[name] = title
        self.has_named_columns = len(self.header) > len(PAIR_COLUMNS)

        # It is last, and yields its title to a label column, so that the other columns do not depend on it.
        self._novelty_title = "novelty"
        while self._novelty_title in self.header:
            self._novelty_title += "_score"
        self.header.append(self._novelty_title)

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        all_tags = [tag for tags in result["columns"].values() for tag in tags]
        status = _describe_status(result, has_tags=bool(all_tags))
        rows = []
        for rank, pair in enumerate(result["predictions"] or [None], 1):
            cells: dict[str, object] = {}
            new_words = []
            if rank == 1:
                cells.update(self._format_tag_cells(result["columns"]))
                new_words += [tag["label"] for tag in all_tags if "new_word" in tag]
            if pair:
                cells.update(pair, rank=rank)
                new_words += pair.get("new_words", [])
            notes = status + [f"new word: {word}" for word in dict.fromkeys(new_words)]
            cells[self._novelty_title] = "" if result["novelty"] is None else result["novelty"]
            cells.update(image=result["image"], note="; ".join(notes))
            rows.append([_round_cell(cells.get(title, "")) for title in self.header])
        return rows

    def _format_tag_cells(self, columns: dict[str, list[Tag]]) -> dict[str, str]:
        cells = {}
        for name, tags in columns.items():
            title = self._titles[name]
            probabilities = [str(round(tag["probability"], _DECIMALS)) for tag in tags]
            cells[title] = _VALUE_SEPARATOR.join(tag["label"] for tag in tags)
            cells[f"{title}_probability"] = _VALUE_SEPARATOR.join(probabilities)
        return cells


def _describe_status(result: ImagePrediction, has_tags: bool) -> list[str]:
    """Return the notes that each row of `result` has."""
    if "error" in result:
        return [result["error"]]
    if result["novel"]:
        return ["unlike the training images"]
    if not has_tags and not result["predictions"]:
        return ["abstained"]
    return []


def _round_cell(cell: object) -> object:
    return round(cell, _DECIMALS) if isinstance(cell, float) else cell


class TerminalTable:
    """A narrow `PredictionTable`: if there are named label columns, one cell lists their tags, one in each line."""

    def __init__(self, table: PredictionTable) -> None:
        self._table = table
        self._has_tag_cell = table.has_named_columns
        self.header = ["image", "tags", *_TERMINAL_PAIR_COLUMNS] if self._has_tag_cell else list(PAIR_COLUMNS)

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        rows = [dict(zip(self._table.header, row, strict=True)) for row in self._table.format_rows(result)]
        if not self._has_tag_cell:
            return [[row[title] for title in PAIR_COLUMNS] for row in rows]

        tag_lines = []
        for name, tags in result["columns"].items():
            if tags:
                labels = ", ".join(f"{tag['label']} {tag['probability']:.2f}" for tag in tags)
                tag_lines.append(f"{name}: {labels}")

        cells: list[object] = [result["image"], "\n".join(tag_lines)]
        for title in _TERMINAL_PAIR_COLUMNS:
            cells.append("\n".join(str(row[title]) for row in rows).rstrip())
        return [cells]
