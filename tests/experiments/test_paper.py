"""Ablations, a paper's tables and figures, and other methods' score files."""

import re
import shutil
import subprocess
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import DEFAULT, Mock
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import FAST_SETTINGS, read_rows

import czsl_cache
from czsl_cache import UserError
from czsl_cache.experiments.naming import get_backbone_title
from czsl_cache.training import loop

SPECIAL_NAME = "*[a]_b λΩ & $c^2$ 50% #1 {x} ~<|> \\input{/etc/passwd}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cached_folders, dataset_directory, tiny_backbone):
    """The results of CSP at two learning rates with two seeds, and of a named zero-shot run."""
    root = tmp_path_factory.mktemp("runs")

    def train(head, out, settings, **options):
        settings = FAST_SETTINGS[head] | settings
        arguments = {"settings": settings, "out": root / out, "folders": cached_folders} | options
        return czsl_cache.train(head, dataset_directory, tiny_backbone, **arguments)

    return [
        train("csp", "slow", {"lr": 0.01}, seeds=[0, 1]),
        train("csp", "fast", {"lr": 0.1, "lr_warmup_steps": 2}, seeds=[0, 1]),
        train("zeroshot", "named", {}, name=SPECIAL_NAME),
    ]


@pytest.fixture
def paths(runs):
    return [result["run"] for result in runs]


@pytest.fixture
def sweep(cached_cli, dataset_directory, tiny_backbone, monkeypatch):
    """Return a function that sweeps `best`. Its `train_epoch` counts the trained epochs."""

    def run_sweep(space, **options):
        options = {"keep": "all", "seeds": [0, 1], "out": "sweep", "settings": FAST_SETTINGS["best"]} | options
        return czsl_cache.sweep("best", dataset_directory, tiny_backbone, space=space, **options)

    run_sweep.train_epoch = Mock(wraps=loop._train_epoch)
    monkeypatch.setattr(loop, "_train_epoch", run_sweep.train_epoch)
    return run_sweep


def export_scores(run, path, split="test", world="closed", remove=(), **arrays):
    """Write a run's scores as another method's file."""
    czsl_cache.evaluate(run, split=split, world=world, scores=path, overwrite=True)
    exported = {name: array for name, array in np.load(path).items() if name not in remove}
    np.savez(path, **exported | arrays)
    return path


def read_latex_rows(text):
    body = text.partition("\n\\midrule\n")[2].partition("\\bottomrule")[0]
    return [line.removesuffix(r" \\").split(" & ") for line in body.splitlines()]


@pytest.mark.parametrize(
    "space, training_count",
    [({"dropout": [0.0, 0.5], "members": [1, 2]}, 4), ({"members": [1, 2], "prior": [0, 1]}, 2)],
)
def test_keep_all_tests_every_point_with_its_seeds_and_trains_it_once(
    sweep, space, training_count, dataset_directory, tiny_backbone
):
    result = sweep(space)
    assert [run["seed"] for run in result["runs"]] == [[0, 1]] * 4
    assert sweep.train_epoch.call_count == training_count * 2 * 2  # Seeds × epochs.
    epoch_count = sweep.train_epoch.call_count
    assert sweep(space)["runs"] == result["runs"] and sweep.train_epoch.call_count == epoch_count

    for run, trial in zip(result["runs"], result["trials"], strict=True):
        settings = FAST_SETTINGS["best"] | run["settings"]
        defaults = czsl_cache.list_runs(run["run"])[0]["settings"]
        expected = czsl_cache.train(
            "best", dataset_directory, tiny_backbone, settings=defaults | settings, seeds=[0, 1]
        )
        assert run["test"] == expected["test"]
        assert trial["value"] == pytest.approx(expected["val"]["closed"]["auc"])
    assert len({row["name"] for row in czsl_cache.list_runs("sweep", mean=True)}) == 4


def test_keep_all_completes_a_sweep_that_kept_its_best_or_omitted_test(sweep):
    space = {"members": [1, 2]}
    assert "runs" not in sweep(space, keep="best", test=False)
    assert [run["test"] for run in sweep(space, test=False)["runs"]] == [None, None]
    epoch_count = sweep.train_epoch.call_count
    assert all(run["test"] for run in sweep(space)["runs"])
    assert sweep.train_epoch.call_count == epoch_count


def test_an_edited_grid_trains_only_its_new_points_and_lists_only_its_own(sweep):
    sweep({"members": [1, 2]})
    epoch_count = sweep.train_epoch.call_count
    result = sweep({"members": [3, 2]}, overwrite=True)
    assert sweep.train_epoch.call_count == 1.5 * epoch_count
    rows = czsl_cache.list_runs("sweep", mean=True, sort="given")
    assert [row["name"] for row in rows] == ["members=3", "members=2"]

    shutil.rmtree(result["runs"][0]["run"])
    assert sweep({"members": [3, 2]})["runs"][0]["test"] == result["runs"][0]["test"]
    assert len(czsl_cache.list_runs("sweep")) == 4
    sweep({"members": [3, 2]}, seeds=[1], overwrite=True)
    assert [row["seed"] for row in czsl_cache.list_runs("sweep", mean=True)] == [1, 1]


def test_a_failed_point_is_reported_and_retried(sweep, capsys):
    sweep.train_epoch.side_effect = chain([MemoryError()], repeat(DEFAULT))
    assert [run["trial"] for run in sweep({"members": [1, 2]})["runs"]] == [1]
    assert "retries them: 0." in capsys.readouterr().err
    assert [run["trial"] for run in sweep({"members": [1, 2]})["runs"]] == [0, 1]


def test_points_are_named_and_renamed_without_training(sweep):
    def list_names(text):
        Path("grid.toml").write_text(text)
        sweep({"members": [1, 2]}, config="grid.toml")
        return [row["name"] for row in czsl_cache.list_runs("sweep", mean=True, sort="given")]

    assert list_names("[names]\nFull = { members = 2 }") == ["members=1", "Full"]
    epoch_count = sweep.train_epoch.call_count
    assert list_names("[names]\nSingle = { members = 1 }") == ["Single", "members=2"]
    assert list_names('name = "Ours"') == ["Ours (members=1)", "Ours (members=2)"]
    assert sweep.train_epoch.call_count == epoch_count
    with pytest.raises(UserError, match=r"members = 3, which \[space\] does not list"):
        list_names("[names]\nFull = { members = 3 }")
    with pytest.raises(UserError, match="differ from those of the earlier sweep"):
        sweep({"members": [1, 3]})


def test_keep_all_refuses_a_search(sweep):
    with pytest.raises(UserError, match="A grid needs a list"):
        sweep({"lr": {"low": 0.1, "high": 1}})
    Path("search.toml").write_text('mode = "search"')
    with pytest.raises(UserError, match="needs a grid"):
        sweep({"members": [1, 2]}, config="search.toml")


def test_a_latex_table_has_named_rows_both_worlds_deviations_and_the_best_in_bold(cli, runs, paths):
    columns = "test.closed.auc,test.open.auc"
    cli("runs", *paths, "--mean", "--sort", "given", "--columns", columns, "--out", "table.tex")
    text = Path("table.tex").read_text()
    assert "Test, closed world" in text and "Test, open world" in text
    assert Path(paths[0]).parent.name not in text and "tiny" not in text
    rows = read_latex_rows(text)
    assert [row[0] for row in rows[:2]] == [r"csp, lr=0.01, lr\_warmup\_steps=0", r"csp, lr=0.1, lr\_warmup\_steps=2"]
    for column_index, world in enumerate(("closed", "open"), 1):
        means = [f"{result['test'][world]['auc']:.1f}" for result in runs]
        for result, mean, row in zip(runs, means, rows, strict=True):
            expected = rf"\textbf{{{mean}}}" if mean == max(means, key=float) else mean
            expected += rf" $\pm$ {result['sd']['test'][world]['auc']:.1f}" if "sd" in result else ""
            assert row[column_index] == expected


def test_columns_select_the_same_values_in_csv(cli, runs, paths):
    cli("runs", paths[0], "--mean", "--columns", "val.auc, Test.Open.HM,lr", "--out", "table.csv")
    (row,) = read_rows("table.csv")
    assert list(row) == ["name", "val.auc", "test.open.hm", "lr", "val.auc.sd", "test.open.hm.sd"]
    assert (row["name"], float(row["test.open.hm"])) == ("csp", runs[0]["test"]["open"]["hm"])
    assert "Did you mean 'test.open.auc'" in cli.get_refusal("runs", paths[0], "--columns", "test.opn.auc")


def test_single_runs_are_named_by_their_seed_and_a_finished_run_is_renamed(cached_cli, paths):
    assert [row["name"] for row in czsl_cache.list_runs(paths[0], sort="seed")] == ["csp, seed 0", "csp, seed 1"]
    cached_cli("train", "--head", "zeroshot", "--out", "run")
    cached_cli("train", "--head", "zeroshot", "--out", "run", "--resume", "--name", "CLIP")
    assert [row["name"] for row in czsl_cache.list_runs("run")] == ["CLIP"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("open_clip:local-dir:/home/user/model", "open_clip:local-dir:model"),
        ("open_clip:ViT-B-32//home/user/weights.pt", "open_clip:ViT-B-32/weights.pt"),
        ("open_clip:ViT-B-32/laion2b", "open_clip:ViT-B-32/laion2b"),
        ("timm:hf-hub:timm/resnet18.tv_in1k", "timm:hf-hub:timm/resnet18.tv_in1k"),
    ],
)
def test_a_backbones_title_has_no_path(name, expected):
    assert get_backbone_title(name) == expected


@pytest.mark.slow
@pytest.mark.parametrize("packages", ["graphicx", "graphicx,booktabs"])
def test_the_tables_and_the_figure_compile(cli, paths, packages):
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex on the path")
    cli("runs", *paths, "--mean", "--out", "default.tex")
    cli("runs", *paths, "--columns", "backbone,lr,test.auc,seconds,val.open.hm,val.open.auc", "--out", "chosen.tex")
    cli("runs", *paths, "--where", "seed>9", "--out", "empty.tex")
    cli("report", *paths, "--figures", "figures")
    tables = "".join(rf"\begin{{table}}\input{{{name}}}\end{{table}}" for name in ("default", "chosen", "empty"))
    body = tables + r"\includegraphics{figures/seen-unseen.pdf}"
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert process.returncode == 0, process.stdout.decode(errors="replace")[-1500:]
    assert b"passwd" not in process.stdout and Path("paper.pdf").stat().st_size > 10_000


def test_figures_have_their_points_and_keep_names_as_text(cli, runs, paths):
    result = cli.run_json("report", *paths, "--figures", "figures")
    assert result["report"] is None and not Path("report.html").exists()
    for stem in ("seen-unseen", "loss", "val-auc"):
        assert {str(Path("figures", f"{stem}.{suffix}")) for suffix in ("svg", "pdf", "csv")} <= {*result["figures"]}
    assert Path("figures/seen-unseen.pdf").read_bytes().startswith(b"%PDF")
    texts = " ".join(ElementTree.parse("figures/seen-unseen.svg").getroot().itertext())
    assert "$c^2$" in texts and "unseen accuracy (%)" in texts

    points = [row for row in read_rows("figures/seen-unseen.csv") if row["name"].startswith("csp, lr=0.01")]
    for seed_result in runs[0]["runs"]:
        rows = [row for row in points if row["seed"] == str(seed_result["seed"])]
        seen, unseen = (np.array([float(row[f"{kind} accuracy (%)"]) for row in rows]) for kind in ("seen", "unseen"))
        assert np.trapezoid(seen, unseen) / 100 == pytest.approx(seed_result["test"]["closed"]["auc"])


def test_figures_are_reproducible_and_an_edited_one_is_kept(cli, paths):
    def read_figures():
        return {path.name: path.read_bytes() for path in Path("figures").glob("[!.]*")}

    cli("report", paths[2], "--figures", "figures")
    expected = read_figures()
    cli("report", paths[2], "--figures", "figures")
    assert read_figures() == expected
    Path("figures/seen-unseen.svg").write_text("edited")
    assert "edited after it was written" in cli.get_refusal("report", paths[2], paths[0], "--figures", "figures")
    assert read_figures() == expected | {"seen-unseen.svg": b"edited"}


@pytest.mark.parametrize("remove", [(), ("split", "world"), ("split", "world", "images", "attrs", "objs")])
@pytest.mark.parametrize("world", ["closed", "open"])
def test_a_score_file_enters_compare_runs_and_report_as_its_run_does(cached_cli, runs, paths, remove, world):
    cli = cached_cli
    file = export_scores(paths[2], "troika.npz", world=world, remove=remove)
    expected = runs[2]["test"][world]["auc"]
    comparison = cli.run_json("compare", paths[2], file)
    assert (comparison["split"], comparison["world"]) == ("test", world)
    assert comparison["runs"][1]["auc"] == pytest.approx(expected)
    assert [comparison["difference"][key] for key in ("low", "high")] == pytest.approx([0, 0])

    _, row = cli.run_json("runs", paths[2], file, "--sort", "given")
    assert (row["name"], row["data"], row[f"test.{world}.auc"]) == ("troika", "toy", pytest.approx(expected))
    assert "troika" in cli("runs", paths[2], file).out
    cli("report", paths[0], file, "--out", "page.html", "--figures", "figures")
    assert re.search(rf"troika.npz</a>.*?<b>{expected:.1f}</b>", Path("page.html").read_text(), re.S)
    assert "troika" in {row["name"] for row in read_rows("figures/seen-unseen.csv")}


def test_named_images_are_paired_in_any_order(cached_cli, paths):
    arrays = dict(np.load(export_scores(paths[2], "scores.npz")))
    order = np.random.default_rng(0).permutation(len(arrays["truth"]))
    np.savez("scores.npz", **arrays | {name: arrays[name][order] for name in ("scores", "truth", "images")})
    assert czsl_cache.compare(paths[2], "scores.npz")["difference"] == pytest.approx({"auc": 0, "low": 0, "high": 0})


def test_files_of_one_name_make_one_row_with_both_worlds_and_their_seeds(cached_cli, runs, paths):
    files = [
        export_scores(seed_result["run"], f"{world}-{index}.npz", world=world, name="Troika")
        for index, seed_result in enumerate(runs[0]["runs"])
        for world in ("closed", "open")
    ]
    output = cached_cli("runs", paths[0], *files, "--mean", "--sort", "given", "--format", "latex")
    (_, *expected), (name, *cells) = read_latex_rows(output.out)
    assert (name, cells) == ("Troika", expected)

    unnamed = [export_scores(paths[2], Path(directory, "scores.npz")) for directory in ("first", "second")]
    assert [row["name"] for row in czsl_cache.list_runs(unnamed, mean=True)] == ["first scores", "second scores"]


def test_a_score_file_of_other_images_is_refused(cached_cli, paths):
    file = export_scores(paths[2], "val.npz", split="val")
    assert "has the scores of val" in cached_cli.get_refusal("compare", paths[2], file, "--split", "test")
    arrays = {name: array for name, array in np.load(file).items() if name != "images"}
    np.savez(file, **arrays | {name: arrays[name][1:] for name in ("scores", "truth")})
    assert "cannot be paired" in cached_cli.get_refusal("compare", paths[2], file)
    output = cached_cli("runs", paths[2], file, "--columns", "val.auc", "--format", "latex")
    assert "23 images of val.npz are not those of any run" in output.err and "textbf" not in output.out
    np.savez(file, **arrays)
    assert "paired by their order" in cached_cli("compare", paths[2], file).err
    np.savez(file, **arrays | {"scores": arrays["scores"].T})
    assert "is its transpose" in cached_cli.get_refusal("score", file)
    np.savez(file, **arrays | {"world": "wide"})
    assert "val.npz: 'world' must be closed or open" in cached_cli.get_refusal("runs", file)
