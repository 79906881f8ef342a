"""Assembling the report."""

from collections.abc import Sequence
from pathlib import Path

from ...artifacts.run import SWEEP_FILE, SWEEP_FORMAT, Run, load_finished_runs
from ...directories import Folders
from ...display.pages import render_page
from ...metrics.protocol import Margins
from ...storage.documents import read_json
from ..tables import find_differing_settings
from . import charts
from .charts import Chart, build_chart
from .details import describe_run
from .effects import compute_effect_sizes, find_inactive_settings
from .tags import describe_tags

_MAX_EPOCH_TICKS = 10


def render_report(directories: Sequence[Path], split: str | None, world: str, folders: Folders) -> str:
    """Return the HTML page on runs and sweeps. Without `split`, it shows test if every run was scored on it."""
    runs = []
    sweeps = []
    for directory in directories:
        if (directory / SWEEP_FILE).exists():
            sweep = read_json(directory / SWEEP_FILE, SWEEP_FORMAT)
            directory = directory / Path(sweep["winner"]["run"]).name
            inactive = find_inactive_settings(load_finished_runs(directory)[0], sweep["trials"])
            sweeps.append(sweep | {"effects": compute_effect_sizes(sweep["trials"], sweep["objective"], inactive)})
        runs += load_finished_runs(directory)

    if not split:
        split = "test" if all(run.result["test"] for run in runs) else "val"
    curves = [Margins.from_outcomes(run.load_outcomes(split, world)).compute_curve() for run in runs]
    series = [(index, 100 * unseen, 100 * seen) for index, (_, seen, unseen) in enumerate(curves)]
    plots = [
        build_chart("Seen against unseen accuracy", "unseen accuracy (%)", "seen accuracy (%)", series),
        _build_epoch_chart(runs, "Training loss", "loss"),
        _build_epoch_chart(runs, "Val AUC", "auc"),
        _build_epoch_chart(runs, "Val tag accuracy", "tags"),
    ]

    details = [describe_run(run, split, world, folders) | {"tags": describe_tags(run, split)} for run in runs]
    setting_names = find_differing_settings([run.record.settings for run in runs])
    return render_page(
        Path(__file__).with_name("page.html"),
        runs=details,
        split=split,
        world=world,
        setting_names=setting_names,
        plots=plots,
        layout=charts,
        sweeps=sweeps,
    )


def _build_epoch_chart(runs: Sequence[Run], title: str, key: str) -> Chart | None:
    """Return the chart of `loss` or of a val metric by epoch, with a series for each run."""
    series = []
    for index, run in enumerate(runs):
        numbers = [epoch["epoch"] for epoch in run.record.epochs]
        values = [epoch["loss"] if key == "loss" else epoch["val"].get(key) for epoch in run.record.epochs]
        series.append((index, numbers, values))

    last_epoch = max(len(run.record.epochs) for run in runs)
    tick_step = last_epoch // _MAX_EPOCH_TICKS + 1
    ticks = [*range(1, last_epoch + 1, tick_step), last_epoch]
    return build_chart(title, "epoch", title, series, x_labels={epoch: str(epoch) for epoch in ticks})
