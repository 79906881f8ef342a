"""Assembling the report: its page, and its charts as files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...artifacts.run import SWEEP_FILE, SWEEP_FORMAT, list_kept_directories, load_finished_runs
from ...directories import Folders
from ...display.pages import render_page
from ...runtime.logging import logger
from ...storage.documents import read_json
from ...storage.paths import slugify
from ..grouping import compute_source_id, group_members
from ..naming import name_groups
from ..sources import ScoredSplit, is_catalogue_run, load_sources
from ..tables import find_differing_settings
from .charts import Chart, format_points, get_colour, render_chart, render_inline_svg
from .curves import NamedSeeds, build_curve_charts
from .details import describe_pairs
from .effects import compute_effect_sizes, find_inactive_settings
from .tags import build_precision_chart, describe_tags, load_reported_outcomes


class Report:
    """A report on runs, sweeps and score files. Without `split`, it shows test if every run was scored on it."""

    def __init__(self, paths: Sequence[Path], split: str | None, world: str | None) -> None:
        self._sweeps: list[dict[str, Any]] = []
        run_paths = [run_path for path in paths for run_path in self._expand_sweep(path)]
        self._sources = load_sources(
            _omit_unlabelled_runs(list(dict.fromkeys(run_paths))), split, world, prefers_test=True
        )
        self._scored = [scored for seeds in self._sources.seeds for scored in seeds]
        self._groups = _group_seeds(self._scored)
        self._curve_charts = build_curve_charts(self._groups, self._sources.topk)

    def _expand_sweep(self, path: Path) -> list[Path]:
        """Return the runs of a sweep, whose effects are kept, or else `path`."""
        if not (path / SWEEP_FILE).exists():
            return [path]
        sweep = read_json(path / SWEEP_FILE, SWEEP_FORMAT)
        directories = list_kept_directories(path) or [path / Path(sweep["winner"]["run"]).name]
        inactive = find_inactive_settings(load_finished_runs(directories[0])[0], sweep["trials"])
        self._sweeps.append(sweep | {"effects": compute_effect_sizes(sweep["trials"], sweep["objective"], inactive)})
        return directories

    def list_source_ids(self) -> list[str]:
        return [compute_source_id(scored.member) for scored in self._scored]

    def render_page(self, folders: Folders) -> str:
        split = self._sources.split
        details = []
        column_names: dict[str, None] = {}
        for index, (name, seeds) in enumerate(self._groups):
            for scored in seeds:
                run = scored.run
                tags = describe_tags(run, split) if run else None
                is_catalogue = bool(run and tags and is_catalogue_run(run))
                if run and is_catalogue:
                    column_names |= dict.fromkeys(column.name for column in run.labels.dataset.columns)
                pairs = describe_pairs(scored, split, folders) if scored.pair_outcomes else {"metrics": None}
                style = {"name": str(scored.path), "title": name, "colour": get_colour(index)}
                has_auc = bool(scored.pair_outcomes and scored.pair_outcomes.unseen.any())
                has_summary_row = has_auc if is_catalogue else bool(scored.pair_outcomes)
                flags = {"is_catalogue": is_catalogue, "has_summary_row": has_summary_row}
                details.append(pairs | style | flags | {"run": run, "tags": tags})
        return render_page(
            Path(__file__).with_name("page.html"),
            runs=details,
            column_names=column_names,
            split=split,
            world=self._sources.world,
            topk=self._sources.topk,
            setting_names=find_differing_settings([scored.run.settings for scored in self._scored if scored.run]),
            charts=self._curve_charts,
            sweeps=self._sweeps,
            render_chart=render_inline_svg,
        )

    def render_figures(self) -> dict[str, bytes]:
        """Return each chart as SVG and PDF, and its points as CSV, by file name."""
        files: dict[str, bytes] = {}
        for chart in self._iterate_charts():
            stem = chart.name
            number = 1
            while f"{stem}.svg" in files:
                number += 1
                stem = f"{chart.name}-{number}"
            files[f"{stem}.svg"] = render_chart(chart, "svg")
            files[f"{stem}.pdf"] = render_chart(chart, "pdf")
            files[f"{stem}.csv"] = format_points(chart)
        return files

    def _iterate_charts(self) -> Iterator[Chart]:
        yield from self._curve_charts
        for sweep in self._sweeps:
            yield from (effect.chart for effect in sweep["effects"])
        for name, seeds in self._groups:
            for run in (scored.run for scored in seeds if scored.run):
                if chart := build_precision_chart(run, load_reported_outcomes(run, self._sources.split)):
                    yield chart._replace(name=f"{chart.name}-{slugify(name)}-seed-{run.record.seed}")


def _omit_unlabelled_runs(paths: list[Path]) -> list[Path]:
    """Return `paths` without the runs that have no metrics, unless nothing else remains."""
    omitted = [path for path in paths if path.is_dir() and not load_finished_runs(path)[0].has_labels]
    if len(omitted) == len(paths):
        return paths
    for path in omitted:
        logger.warning(f"{path} is omitted: it had no labels, so it has no metrics.")
    return [path for path in paths if path not in omitted]


def _group_seeds(scored_splits: Sequence[ScoredSplit]) -> list[NamedSeeds]:
    """Return the rows of `czsl runs --mean`, in the order in which they were named."""
    by_id = {id(scored.member): scored for scored in scored_splits}
    groups = group_members([scored.member for scored in scored_splits], joins_seeds=True)
    return [
        NamedSeeds(name, [by_id[id(member)] for member in group])
        for name, group in zip(name_groups(groups), groups, strict=True)
    ]
