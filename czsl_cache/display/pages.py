"""Rendering self-contained HTML pages, whose templates extend `base.html`."""

from pathlib import Path

import jinja2

from .rendering import render_html
from .results import format_metric


def render_page(template_path: Path, **variables: object) -> str:
    """Return the page with every variable escaped. The undecodable bytes of a file name are replaced."""
    loader = jinja2.FileSystemLoader([template_path.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters.update(format_metric=format_metric, render_html=render_html)
    page = environment.get_template(template_path.name).render(variables)
    return page.encode(errors="replace").decode()
