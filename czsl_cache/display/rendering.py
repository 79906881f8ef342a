"""Rendering tables and text for the terminal and as HTML."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    import rich.table


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Block = Table | str


def _format_cells(row: Iterable[object]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in row]


def render_terminal_table(table: Table) -> "rich.table.Table":
    """Return a rich table whose cells are not interpreted as markup."""
    import rich.table
    from rich.box import SIMPLE_HEAD
    from rich.text import Text

    columns = [rich.table.Column(Text(title), overflow="fold") for title in table.header]
    rendered = rich.table.Table(*columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in table.rows:
        rendered.add_row(*map(Text, _format_cells(row)))
    return rendered


def render_html(block: Block) -> str:
    """Return a table or a paragraph with all text escaped. The classes stop MathJax from interpreting `$`."""

    def render_row(row: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in _format_cells(row)) + "</tr>"

    classes = 'class="tex2jax_ignore mathjax_ignore"'
    if isinstance(block, str):
        return f'<p {classes} style="white-space: pre-wrap">{html.escape(block.strip())}</p>'
    body = "".join(render_row(row, "td") for row in block.rows)
    return f"<table {classes}><thead>{render_row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"


class DisplayedDict(dict[str, object]):
    """A dict that a notebook shows as the blocks of `formatter`. It is pickled and copied as a plain dict."""

    formatter: Callable[[Any], Iterable[Block]]

    def _repr_html_(self) -> str | None:
        try:
            return "".join(map(render_html, self.formatter(self)))
        except (KeyError, AttributeError):  # The caller removed a key; the notebook then shows the dict.
            return None

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def attach_formatter[T: Mapping[str, object]](document: T, formatter: Callable[[T], Iterable[Block]]) -> T:
    """Return a dict equal to `document` that a notebook displays with `formatter`."""
    displayed = DisplayedDict(document)
    displayed.formatter = formatter
    return cast(T, displayed)
