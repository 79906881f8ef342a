"""`runs`, `compare` and `report`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, format_set_options, read_rows, write_rows

from czsl_cache.experiments.report.effects import compute_effect_sizes
from czsl_cache.metrics.bootstrap import bootstrap_metric
from czsl_cache.metrics.outcomes import OutcomeCollector, collect_outcomes
from czsl_cache.metrics.protocol import Margins


def test_runs_filters_sorts_and_exports(cached_cli):
    cli = cached_cli
    train = ["train", "--head", "csp", *format_set_options(FAST_SETTINGS["csp"])]
    result = cli.run_json(*train, "--set", "lr=0.01", "--seeds", "0,1")
    cli(*train, "--set", "lr=0.1", "--out", "runs/a_b|c&d")
    cli("train", "--head", "zeroshot")
    aucs = [row["val.auc"] for row in cli.run_json("runs")]
    assert len(aucs) == 4 and aucs == sorted(aucs, reverse=True)
    assert [row["seed"] for row in cli.run_json("runs", "--where", "lr<5e-2", "--sort", "-seed")] == [1, 0]
    mean = cli.run_json("runs", "--mean", "--head", "csp", "--sort", "lr")[0]
    assert (mean["test.auc"], mean["sd"]["test.auc"]) == (
        result["test"]["closed"]["auc"],
        result["sd"]["test"]["closed"]["auc"],
    )
    for name in ("t.csv", "t.md", "t.tex"):
        cli("runs", "--out", name)
    assert "lr" in read_rows("t.csv")[0] and "epochs" not in read_rows("t.csv")[0]
    assert r"a\_b\|c\&d" in Path("t.md").read_text() and "csp, lr=0.1 &" in Path("t.tex").read_text()
    for format_name, name in (("markdown", "t.md"), ("latex", "t.tex"), ("csv", "t.csv")):
        assert cli("runs", "--format", format_name).out == Path(name).read_bytes().decode("utf-8-sig")
    assert "--where takes" in cli.get_refusal("runs", "--where", "lr")
    assert "Did you mean 'val.auc'" in cli.get_refusal("runs", "--sort", "val.aucc")


def simulate_margins(rng, image_count, noise=None):
    truth = np.arange(image_count) % 8
    scores = (rng.normal(size=(image_count, 8)) if noise is None else noise) + 1.5 * np.eye(8)[truth]
    return Margins.from_outcomes(collect_outcomes([scores], OutcomeCollector(np.arange(8), np.arange(8) < 4), truth))


def test_intervals_have_the_sampling_deviation_and_pairing_narrows_them():
    rng = np.random.default_rng(0)
    units = np.arange(800)
    expected_sd = np.std([simulate_margins(rng, 800).compute_auc() for _ in range(200)])
    noise = rng.normal(size=(800, 8))
    correlated_runs = [[simulate_margins(rng, 800, noise + 0.1 * rng.normal(size=noise.shape))] for _ in range(2)]
    draws = bootstrap_metric(correlated_runs, units, 300)
    assert draws[:, 0].std() == pytest.approx(expected_sd, rel=0.2)
    assert (draws[:, 1] - draws[:, 0]).std() < expected_sd / 2


def test_compare_gives_paired_intervals(cli, get_trained_run):
    first = get_trained_run("zeroshot")
    second = get_trained_run("best")
    for over in ("images", "pairs"):
        result = cli.run_json("compare", first["run"], second["run"], "--split", "test", "--over", over)
        difference = second["test"]["closed"]["auc"] - first["test"]["closed"]["auc"]
        expected_aucs = [first["test"]["closed"]["auc"], second["test"]["closed"]["auc"], difference]
        for interval, expected_auc in zip([*result["runs"], result["difference"]], expected_aucs, strict=True):
            assert interval["auc"] == pytest.approx(expected_auc)
            assert interval["low"] <= interval["auc"] <= interval["high"]
        assert result["difference"]["low"] < result["difference"]["high"]


def get_variance_shares(values, **settings):
    trials = [
        {"state": "complete", "value": value, "settings": {name: samples[index] for name, samples in settings.items()}}
        for index, value in enumerate(values)
    ]
    return {effect.name: effect.share for effect in compute_effect_sizes(trials, "AUC")}


def test_only_the_setting_with_an_effect_has_a_share():
    a, b = np.random.default_rng(0).uniform(size=(2, 30))
    shares = get_variance_shares(10 * b, a=a.tolist(), b=b.tolist(), c=(a > 0.5).tolist())
    assert list(shares.items()) == [("b", pytest.approx(0.8, abs=0.12)), ("a", None), ("c", None)]


def test_shares_of_a_grid_equal_its_variance_components():
    a, b = np.indices((4, 3)).reshape(2, -1)
    shares = get_variance_shares(2.0 * a + b, a=a.tolist(), b=b.tolist())
    assert shares == pytest.approx({"a": 15 / 17, "b": 2 / 17})


@pytest.mark.parametrize("trial_count", [1, 2, 5, 8, 20, 60])
def test_variance_shares_have_a_low_false_positive_rate(trial_count):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(60):
        settings = {name: rng.uniform(size=trial_count).tolist() for name in "abcde"}
        false_positive_count += any(get_variance_shares(rng.normal(size=trial_count), **settings).values())
    assert false_positive_count <= (6 if trial_count > 8 else 0)


def test_confounded_settings_have_no_variance_share():
    levels = [0, 1] * 10
    assert get_variance_shares(np.array(levels, float), a=levels, b=levels) == {"a": None, "b": None}


@pytest.mark.slow
def test_the_report_renders_offline_with_escaped_labels(cli, dataset_copy, tiny_backbone):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the path")
    markup = "<img src=x onerror=alert(1)>"
    write_rows(
        dataset_copy / "labels.csv",
        [row | {"attr": row["attr"].replace("red", markup)} for row in read_rows(dataset_copy / "labels.csv")],
    )
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone)
    sweep = cli.run_json("sweep", "--head", "csp", *format_set_options(FAST_SETTINGS["csp"]), "--trials", 4)
    zeroshot = cli.run_json("train", "--head", "zeroshot")
    cli("report", sweep["sweep"], zeroshot["run"], "--out", "page.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("page.html").absolute().as_uri())
        assert len([url for url in requests if not url.startswith("data:")]) == 1
        assert markup in page.inner_text("body")
        assert f"{zeroshot['test']['closed']['auc']:.1f}" in page.inner_text("#summary")
        assert page.locator("svg").count() == 8
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 20 and min(widths) > 0
