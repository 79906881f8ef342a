import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_rows, write_rows
from PIL import Image

import czsl_cache
from czsl_cache.analysis.audit import audit_columns, score_cells
from czsl_cache.analysis.probes import MAX_RANK, compute_probe_scores
from czsl_cache.data.columns import Column
from czsl_cache.data.schema import UNKNOWN
from czsl_cache.data.splits.groups import assign_folds

ROW_COUNT = 600
SWAPPED_TYPES = range(0, 600, 50)
SWAPPED_DETAILS = range(7, 600, 100)
OMITTED_DETAILS = range(13, 600, 100)


@pytest.fixture
def catalogue(cli):
    """The true rows of a table with planted errors, whose imported embeddings encode its true labels."""
    rng = np.random.default_rng(0)
    types = rng.integers(4, size=ROW_COUNT)
    colours = rng.integers(3, size=ROW_COUNT)
    details = np.zeros((ROW_COUNT, 5))
    for mask in details:
        mask[rng.choice(5, 2, replace=False)] = 1
    codes = np.hstack([np.eye(4)[types], np.eye(3)[colours], details])
    pooled = codes @ rng.normal(size=(12, 32)) + 0.5 * rng.normal(size=(ROW_COUNT, 32))
    truth = [
        {
            "Photo": f"{row}.png",
            "Type": f"type{types[row]}",
            "Colour": f"colour{colours[row]}" if row % 4 else "",
            "Details": ";".join(f"d{index}" for index in np.flatnonzero(details[row])),
            "Season": "summer",
        }
        for row in range(ROW_COUNT)
    ]
    rows = [dict(row) for row in truth]
    for row in SWAPPED_TYPES:
        rows[row]["Type"] = f"type{(types[row] + 1) % 4}"
    for row in SWAPPED_DETAILS:
        rows[row]["Details"] = f"d{details[row].argmax()};d{details[row].argmin()}"
    for row in OMITTED_DETAILS:
        rows[row]["Details"] = f"d{details[row].argmax()}"
    Path("images").mkdir()
    for row in rows:
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(Path("images", row["Photo"]))
    columns = {"image_column": "Photo", "obj_column": "Type", "attr_columns": ["Colour", "Details", "Season"]}
    czsl_cache.init_data(write_rows("table.csv", rows), images="images", **columns)
    np.savez("embeddings.npz", image=[row["Photo"] for row in rows], pooled=pooled.astype(np.float32))
    cli("cache", "import", "embeddings.npz", "--data", "dataset.toml", "--backbone", "own-network")
    return {row["Photo"]: row for row in truth}


@pytest.fixture
def edited_labels(dataset_copy):
    """The drawn set's labels, without splits, and with markup and a formula as the labels of two images."""
    rows = [{name: row[name] for name in ("image", "attr", "obj")} for row in read_rows(dataset_copy / "labels.csv")]
    rows[0]["attr"] = "<script>"
    rows[50]["attr"] = "=1+1"
    return write_rows(dataset_copy / "labels.csv", rows)


def test_injected_errors_rank_first_with_their_true_labels(cli, catalogue):
    output = cli("audit", "--data", "dataset.toml", "--min-score", 0, "--json")
    suspects = json.loads(output.out)
    assert list(suspects[0]) == ["image", "column", "label", "suggestion", "score", "row", "id"]
    scores = [suspect["score"] for suspect in suspects]
    assert scores == sorted(scores, reverse=True) and 1 >= scores[0] > 0.9
    for column, rows in {"Type": SWAPPED_TYPES, "Details": [*SWAPPED_DETAILS, *OMITTED_DETAILS]}.items():
        top = [suspect for suspect in suspects if suspect["column"] == column][: len(rows)]
        assert {suspect["image"] for suspect in top} == {f"{row}.png" for row in rows}
        assert all(suspect["suggestion"] == catalogue[suspect["image"]][column] for suspect in top)
    assert all(suspect["label"] not in ("", suspect["suggestion"]) for suspect in suspects)
    assert all(suspect["score"] < 0.5 for suspect in suspects if suspect["column"] == "Colour")
    assert "Skipping the column 'Season'" in output.err
    assert czsl_cache.audit("dataset.toml") == [suspect for suspect in suspects if suspect["score"] >= 0.25]
    assert scores[-1] < 0.05 and 20 <= sum(score >= 0.25 for score in scores) <= 24

    selected = czsl_cache.audit("dataset.toml", columns="details", top=5)
    assert selected == [suspect for suspect in suspects if suspect["column"] == "Details"][:5]


def test_the_table_the_csv_and_the_page_keep_labels_as_text(cached_cli, edited_labels, tiny_backbone):
    arguments = ["audit", "--data", edited_labels, "--backbone", tiny_backbone]
    suspects = cached_cli.run_json(*arguments, "--out", "audit.csv")
    rows = read_rows("audit.csv")
    assert [(row["image"], float(row["score"])) for row in rows] == [(s["image"], s["score"]) for s in suspects]
    assert "'=1+1" in [row["label"] for row in rows]
    assert suspects[0]["image"] in cached_cli(*arguments).out

    cached_cli(*arguments, "--out", "audit.html")
    page = Path("audit.html").read_text()
    assert page.count("data:image/jpeg;base64,") == len(suspects)
    assert "&lt;script&gt;" in page and not re.search("<script|https?://", page)


def test_an_edited_output_is_replaced_only_with_overwrite(cached_cli, dataset_directory, tiny_resnet):
    arguments = ["audit", "--data", dataset_directory, "--backbone", tiny_resnet, "--out", "audit.csv"]
    arguments += ["--min-score", 0]
    Path("audit.csv").write_text("reviewed")
    assert "--overwrite" in cached_cli.get_refusal(*arguments)
    assert Path("audit.csv").read_text() == "reviewed"
    cached_cli(*arguments, "--overwrite")
    assert read_rows("audit.csv")


@pytest.mark.parametrize(
    "options, message",
    [
        (["--out", "audit.txt"], ".csv, .xlsx or .html"),
        (["--backbone", "{resnet}", "--column", "atr"], "Did you mean 'attr'"),
        (["--backbone", "clip-vit-b16"], "czsl extract"),
    ],
)
def test_invalid_audit_options_are_refused(cached_cli, dataset_directory, tiny_resnet, options, message):
    options = [option.format(resnet=tiny_resnet) for option in options]
    assert message in cached_cli.get_refusal("audit", "--data", dataset_directory, *options)


def test_folds_keep_units_together_and_ignore_the_row_order():
    keys = np.char.mod("%032x", np.arange(100)).astype("S32")
    units = np.arange(100) // 4
    folds = assign_folds(units, keys, 5)
    assert (folds.reshape(-1, 4) == folds[::4, None]).all() and np.bincount(folds).tolist() == [20] * 5
    assert assign_folds(units, keys[::-1], 5).tolist() == folds[::-1].tolist()
    with pytest.raises(czsl_cache.UserError, match="at least two images"):
        audit_columns(None, [], np.zeros(100, int), [], 0)


def test_a_group_cannot_confirm_its_own_wrong_label(cli, catalogue):
    rows = read_rows("table.csv")
    embeddings = dict(np.load("embeddings.npz"))
    wrong_rows = [row for row in range(1, 50) if rows[row]["Type"] == "type0"][:8]
    extra = np.zeros((ROW_COUNT, 1), np.float32)
    extra[wrong_rows] = 1  # Identifies the product, so that any row of it in training predicts the wrong label.
    for index, row in enumerate(rows):
        row |= {"Product": "shared", "Type": "type1"} if index in wrong_rows else {"Product": index}
    np.savez("grouped.npz", image=embeddings["image"], pooled=np.hstack([embeddings["pooled"], extra]))
    columns = {"image_column": "Photo", "obj_column": "Type", "attr_columns": "Colour", "group_column": "Product"}
    czsl_cache.init_data(write_rows("grouped.csv", rows), images="images", out="grouped.toml", **columns)
    cli("cache", "import", "grouped.npz", "--data", "grouped.toml", "--backbone", "other-network")
    suspects = czsl_cache.audit("grouped.toml", "other-network", columns="Type", top=20, min_score=0)
    assert {f"{row}.png" for row in wrong_rows} <= {suspect["image"] for suspect in suspects}


@pytest.mark.parametrize("value_count, blank_share", [(4, 0.2), (4, 0.7), (MAX_RANK + 20, 0.0)])
def test_probe_scores_come_from_the_known_cells_of_other_folds(value_count, blank_share, monkeypatch):
    monkeypatch.setattr("czsl_cache.analysis.probes.PENALTIES", (1.0,))
    rng = np.random.default_rng(0)
    folds = np.arange(400) % 5
    features = rng.normal(size=(400, 16)).astype(np.float32)
    targets = np.where(rng.random(400) < blank_share, UNKNOWN, rng.integers(value_count, size=400)).astype(np.int32)
    column = Column("attr", list(map(str, range(value_count))), False, targets[:, None])
    ((scores, basis),) = compute_probe_scores(torch.from_numpy(features), [column], folds)
    indicators = np.eye(value_count)[targets]
    is_train = (folds != 2) & column.is_known
    mean = features[is_train].mean(0)
    train = features[is_train] - mean
    weights = np.linalg.solve(
        train.T @ train + np.square(features).sum(1).mean() * np.eye(16), train.T @ indicators[is_train]
    )
    expected = (features[folds == 2] - mean) @ weights @ basis.numpy().T
    np.testing.assert_allclose(scores[folds == 2].float(), expected, atol=2e-3)


def test_a_single_label_score_is_the_posterior_of_an_error():
    probabilities = torch.tensor([[0.02, 0.9, 0.08]])
    log_odds, _, removed, added = score_cells(probabilities.log() + 3, torch.tensor([[True, False, False]]), False, 0.1)
    assert log_odds.exp().item() == pytest.approx(0.1 / 2 * 0.98 / (0.9 * 0.02), rel=1e-4)
    assert (removed.item(), added.item()) == (0, 1)


def test_a_multi_label_suggestion_removes_adds_or_replaces_one_value():
    logits = torch.tensor([[5.0, -5, -5], [5, 5, -5], [-5, 5, -5], [-5, -9, -9], [5, 5, 5]])
    is_label = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0], [1, 1, 1]]).bool()
    log_odds, gain, removed, added = score_cells(logits, is_label, True, 0.03)
    assert (gain > 0).tolist() == [True, True, True, False, False] and log_odds.isfinite().all()
    assert (removed[:3].tolist(), added[:3].tolist()) == ([1, UNKNOWN, 0], [UNKNOWN, 1, 1])
