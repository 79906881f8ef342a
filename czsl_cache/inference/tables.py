"""Predictions as the rows of a table, and as a CSV file that is written incrementally."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..runtime.logging import logger
from ..storage.outputs import OutputFile
from ..storage.tables import format_csv
from .predictions import ImagePrediction

PAIR_COLUMNS = ("image", "rank", "attr", "obj", "probability", "seen", "attr_probability", "obj_probability", "note")
_VALUE_SEPARATOR = ";"


class PredictionTable:
    """Has a row for each predicted pair, or one if there is none. An image's first row also has its tags.

    A label column NAME has the titles NAME and NAME_probability. The pair's `obj` and `attr` columns serve the label
    columns of those names; any other name that is already a title gets the prefix `tag_`.
    """

    def __init__(self, column_names: Sequence[str]) -> None:
        self.header = list(PAIR_COLUMNS)
        self._titles: dict[str, str] = {}
        for index, name in enumerate(column_names):
            title = name
            if (index, name) not in ((0, "obj"), (1, "attr")):
                while title in self.header or f"{title}_probability" in self.header:
                    title = f"tag_{title}"
                self.header += [title, f"{title}_probability"]
            self._titles[name] = title

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        tag_cells: dict[str, object] = {}
        for name, tags in result["columns"].items():
            title = self._titles[name]
            tag_cells[title] = _VALUE_SEPARATOR.join(tag["label"] for tag in tags)
            tag_cells[f"{title}_probability"] = _VALUE_SEPARATOR.join(str(round(tag["probability"], 4)) for tag in tags)
        all_tags = [tag for tags in result["columns"].values() for tag in tags]
        notes = [result["error"]] if "error" in result else ["unlike the training images"] * result["novel"]
        if not (notes or all_tags or result["predictions"]):
            notes = ["abstained"]
        entries: list[dict[str, object]] = []
        for index, pair in enumerate(result["predictions"] or [None]):
            new_words = [tag["label"] for tag in all_tags if index == 0 and "new_word" in tag]
            new_words += pair.get("new_words", []) if pair else []
            note = "; ".join([*notes, *(f"new word: {word}" for word in dict.fromkeys(new_words))])
            pair_cells = {"rank": index + 1, **pair} if pair else {}
            entries.append({**(tag_cells if index == 0 else {}), **pair_cells, "image": result["image"], "note": note})
        rows = ([entry.get(title, "") for title in self.header] for entry in entries)
        return [[round(cell, 4) if isinstance(cell, float) else cell for cell in row] for row in rows]


class TerminalTable:
    """A narrow `PredictionTable`: if there are named label columns, one cell lists their tags, one in each line."""

    def __init__(self, table: PredictionTable) -> None:
        self._table = table
        self._has_tag_cell = len(table.header) > len(PAIR_COLUMNS)
        self.header = (
            ["image", "tags", "rank", "attr", "obj", "probability", "note"] if self._has_tag_cell else table.header
        )

    def format_rows(self, result: ImagePrediction) -> list[list[object]]:
        rows = [dict(zip(self._table.header, row, strict=True)) for row in self._table.format_rows(result)]
        if not self._has_tag_cell:
            return [list(row.values()) for row in rows]
        lines = [
            f"{name}: " + ", ".join(f"{tag['label']} {tag['probability']:.2f}" for tag in tags)
            for name, tags in result["columns"].items()
            if tags
        ]
        cells = ("\n".join(str(row[title]) for row in rows).rstrip() for title in self.header[2:])
        return [[result["image"], "\n".join(lines), *cells]]


@contextmanager
def open_prediction_csv(output: OutputFile, table: PredictionTable) -> Iterator[Callable[[ImagePrediction], None]]:
    """Yield a function that appends a result. `output` is replaced only if the block completes.

    After an exception, the predictions so far are kept in a new file `NAME.partial.csv`, whose path is logged.
    """
    predicted_count = 0
    with output.replace() as temporary_path:
        try:
            with temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:

                def append_result(result: ImagePrediction) -> None:
                    nonlocal predicted_count
                    file.write(format_csv(table.format_rows(result)))
                    predicted_count += "error" not in result

                file.write(format_csv([table.header]))
                yield append_result
            output.check()  # The file may have been created or edited during a long job.
        except BaseException:
            if predicted_count:
                path = temporary_path.rename(_allocate_partial_path(output.path))
                logger.warning(
                    f"{output.path} was not written. The {predicted_count:,} predicted images are in {path}."
                )
            raise


def _allocate_partial_path(path: Path) -> Path:
    paths = (path.with_stem(f"{path.stem}.partial{'' if number == 1 else f'-{number}'}") for number in count(1))
    return next(candidate for candidate in paths if not candidate.exists())
