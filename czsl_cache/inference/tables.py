"""Predictions as the rows of a table."""

from collections.abc import Sequence

from .predictions import ImagePrediction, Tag

PAIR_COLUMNS = ("image", "rank", "attr", "obj", "probability", "seen", "attr_probability", "obj_probability", "note")
_VALUE_SEPARATOR = ";"
_DECIMALS = 4


class PairTable:
    """Has a row for each predicted pair, or one if there is none."""

    header = [*PAIR_COLUMNS, "novelty"]
    terminal_header = list(PAIR_COLUMNS)

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        rows = []
        for rank, pair in enumerate(result["predictions"] or [None], 1):
            cells: dict[str, object] = {}
            new_words = []
            if rank == 1:
                for name, tags in result["columns"].items():  # They remain if the pair is too improbable.
                    cells[name], cells[f"{name}_probability"] = _format_tag_cells(tags)
                new_words += _list_new_tags(result)
            if pair:
                cells.update(pair, rank=rank)
                new_words += pair.get("new_words", [])
            cells.update(image=result["image"], note=_format_note(result, new_words), novelty=_format_novelty(result))
            rows.append([_round_cell(cells.get(title, "")) for title in self.header])
        return rows

    def format_terminal_rows(self, result: ImagePrediction) -> list[list[object]]:
        return [row[:-1] for row in self.format_rows(result)]


class TagTable:
    """Has one row for each image, with the titles NAME and NAME_probability for each label column.

    A name that is already a title gets the prefix `tag_`.
    """

    terminal_header = ["image", "tags", "note"]

    def __init__(self, column_names: Sequence[str]) -> None:
        last_titles = ["note", "novelty"]
        self.header = ["image"]
        for title in column_names:
            while not {title, f"{title}_probability"}.isdisjoint([*self.header, *last_titles]):
                title = f"tag_{title}"
            self.header += [title, f"{title}_probability"]
        self.header += last_titles

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        cells = [cell for tags in result["columns"].values() for cell in _format_tag_cells(tags)]
        return [[result["image"], *cells, _format_note(result, _list_new_tags(result)), _format_novelty(result)]]

    def format_terminal_rows(self, result: ImagePrediction) -> list[list[object]]:
        """One cell lists the tags, with a line for each column."""
        lines = []
        for name, tags in result["columns"].items():
            if tags:
                labels = ", ".join(f"{tag['label']} {tag['probability']:.2f}" for tag in tags)
                lines.append(f"{name}: {labels}")
        return [[result["image"], "\n".join(lines), _format_note(result, _list_new_tags(result))]]


PredictionTable = PairTable | TagTable


def create_prediction_table(column_names: Sequence[str]) -> PredictionTable:
    """Return the table of pairs for the columns of a benchmark or a labels CSV, and that of tags for any others."""
    return PairTable() if list(column_names) == ["obj", "attr"] else TagTable(column_names)


def _format_tag_cells(tags: Sequence[Tag]) -> tuple[str, str]:
    probabilities = [str(round(tag["probability"], _DECIMALS)) for tag in tags]
    return _VALUE_SEPARATOR.join(tag["label"] for tag in tags), _VALUE_SEPARATOR.join(probabilities)


def _list_new_tags(result: ImagePrediction) -> list[str]:
    return [tag["label"] for tags in result["columns"].values() for tag in tags if "new_word" in tag]


def _format_novelty(result: ImagePrediction) -> object:
    return "" if result["novelty"] is None else _round_cell(result["novelty"])


def _format_note(result: ImagePrediction, new_words: Sequence[str]) -> str:
    notes = []
    if "error" in result:
        notes.append(result["error"])
    elif result["novel"]:
        notes.append("unlike the training images")
    elif not any(result["columns"].values()) and not result["predictions"]:
        notes.append("abstained")
    notes += [f"new word: {word}" for word in dict.fromkeys(new_words)]
    return "; ".join(notes)


def _round_cell(cell: object) -> object:
    return round(cell, _DECIMALS) if isinstance(cell, float) else cell
