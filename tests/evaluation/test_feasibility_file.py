"""`feasibility=FILE`."""

import shutil
from pathlib import Path

import pytest
from helpers import ATTRS, OBJS

import czsl_cache
from czsl_cache import UserError

VAL_PAIRS = [("red", "circle"), ("Navy Blue", "star")]


def write_scores(path="scores.csv", feasible=VAL_PAIRS):
    rows = [f"{attr},{obj},{0.75 if (attr, obj) in feasible else 0.25}" for attr in ATTRS for obj in OBJS]
    Path(path).write_text("\n".join(["attr,obj,score", *rows]))
    return path


@pytest.fixture
def train(cached_cli, dataset_directory, tiny_backbone):
    def train_head(feasibility, **options):
        settings = {"feasibility": feasibility, "epochs": 4, "bottleneck": 16, "hidden": 32}
        return czsl_cache.train("best", dataset_directory, tiny_backbone, settings=settings, **options)

    return train_head


def test_a_file_masks_only_the_open_world_with_the_threshold_that_val_chooses(train, cached_cli):
    unmasked = train(False)
    result = train(write_scores(), out="run")
    assert result["feasibility"] == {"threshold": 0.75, "kept": 50.0}
    for split in ("val", "test"):
        assert result[split]["closed"] == unmasked[split]["closed"]
    assert result["val"]["open"] == pytest.approx(result["val"]["closed"])  # Exactly val's unseen pairs remain.
    assert result["test"]["open"]["unseen"] == 0
    assert "threshold, chosen on val: 0.75" in cached_cli("eval", "run", "--world", "open").out

    rescored = czsl_cache.evaluate(unmasked["run"], world="open", settings={"feasibility": "scores.csv"})
    assert rescored.items() >= (result["test"]["open"] | {"feasibility": result["feasibility"]}).items()


def test_a_run_keeps_the_scores_that_it_was_started_with(train):
    write_scores()
    result = train("scores.csv", seeds=[0, 1], out="run", on_epoch=lambda _: write_scores(feasible=[]))
    assert result["sd"]["feasibility"] == {"threshold": 0, "kept": 0}
    with pytest.raises(UserError, match="differs in its feasibility"):
        train("scores.csv", seeds=[0, 1], out="run", resume=True)

    Path("scores.csv").unlink()
    shutil.move("run/seed-1", "moved")
    expected = result["runs"][1]
    rescored = czsl_cache.evaluate("moved", world="open", settings={"prior": 0.8})
    assert rescored["feasibility"] == expected["feasibility"]
    repeated = czsl_cache.train(config="moved/recipe.toml", out="repeated")
    assert repeated["test"] == expected["test"]
    assert len(czsl_cache.list_runs(["moved", "repeated"], mean=True)) == 1


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_run(train):
    expected = train(write_scores(), out="expected")
    rows = [line.split(",") for line in Path("scores.csv").read_text().splitlines()[1:]]
    lines = [f"{obj.upper()};{attr.replace(' ', '_')};{score.replace('.', ',')}" for attr, obj, score in reversed(rows)]
    Path("saved.csv").write_text("\r\n".join(["From GloVe;;", "Object;Attribute;Score", ";;", *lines]))
    assert train("saved.csv", out="expected", resume=True) == expected
    Path("wider.csv").write_text(Path("scores.csv").read_text() + "\nred,cube,1")
    assert train("wider.csv")["test"] == expected["test"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("red,circle,0.75", "red,circle,high", "line 2: the score 'high'"),
        ("red,circle,0.75", "red,circle,nan", "line 2: the score 'nan'"),
        ("red,circle,0.75", "red,circle,", "lacks these:\n  red circle"),
        ("red,star,0.25", "RED,circle,0.25", "line 3: 'RED circle' already has"),
        ("score", "value", "attr, obj, score"),
    ],
)
def test_a_faulty_file_is_refused_before_training(train, old, new, message):
    path = Path(write_scores())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        train("scores.csv", out="run")
    assert not Path("run").exists()


def test_a_missing_file_is_refused(train):
    with pytest.raises(UserError, match=r"there is no file glove\.csv"):
        train("glove.csv")
