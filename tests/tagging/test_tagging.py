"""Training on several label columns, and the tags that a run delivers."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    FAST_SETTINGS,
    RejectSynchronization,
    create_model_and_batch,
    create_test_model,
    format_set_options,
    write_catalogue,
)

import czsl_cache
from czsl_cache.artifacts.loading import restore_run
from czsl_cache.artifacts.run import Run
from czsl_cache.data.dataset import TEST, TRAIN, VAL
from czsl_cache.errors import DamagedFileError
from czsl_cache.evaluation.scoring import PairScorer, ScoringPass, create_feature_loader
from czsl_cache.heads.best import compute_column_loss
from czsl_cache.tagging import measurement
from czsl_cache.tagging.model import TAG_MODEL_FILE, TagModel
from czsl_cache.tagging.novelty import create_novelty_scorer, fit_novelty_model
from czsl_cache.tagging.selection import TagSelector
from czsl_cache.tagging.tagger import Tagger
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.step import TrainStep

CPU = torch.device("cpu")
SETTINGS = FAST_SETTINGS["best"] | {"column_hidden": 32, "epochs": 3, "min_steps": 20, "lr": 0.01}


def create_tagger(head, run, pairs, mask):
    return Tagger(PairScorer(head, pairs), TagModel.read(run), mask)


@pytest.fixture(scope="module")
def catalogue_folders(tmp_path_factory, cached_folders):
    root = tmp_path_factory.mktemp("tagging")
    return czsl_cache.Folders(root / "data", shutil.copytree(cached_folders.cache, root / "cache"), root / "runs")


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory, dataset_directory):
    return write_catalogue(tmp_path_factory.mktemp("catalogue"), dataset_directory)


@pytest.fixture(scope="module")
def run(catalogue, tiny_backbone, catalogue_folders):
    result = czsl_cache.train("best", catalogue, tiny_backbone, settings=SETTINGS, folders=catalogue_folders)
    return Run.read(Path(result["run"]))


@pytest.fixture(scope="module")
def restored(run, catalogue_folders):
    """The run's head, its data set and its feature loader."""
    cached, head, _ = restore_run(run, catalogue_folders.cache, CPU)
    return head, cached.dataset, create_feature_loader(cached, head)


def test_column_losses_equal_torchs_and_ignore_blank_cells():
    logits = torch.randn(3, 2, 4, requires_grad=True)
    targets = torch.tensor([[0, 2], [-1, -1], [3, -1]])
    truth = torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 1]]).repeat_interleave(2, 0)
    known = logits[[0, 2]].flatten(0, 1)
    expected = {
        True: F.binary_cross_entropy_with_logits(known, truth, reduction="sum"),
        False: F.cross_entropy(known, truth / truth.sum(1, keepdim=True), reduction="sum"),
    }
    for use_sigmoid, total in expected.items():
        torch.testing.assert_close(loss := compute_column_loss(logits, targets, use_sigmoid), total / 6)
        assert not torch.autograd.grad(loss, logits)[0][1].any()


@pytest.mark.parametrize("name", ["best", "csp"])
def test_only_best_trains_on_rows_without_a_pair(name, catalogue, tiny_backbone, catalogue_folders):
    model, dataset = create_test_model(name, catalogue, tiny_backbone, catalogue_folders)
    pairs = torch.cat([batch.pair for batch in BatchSampler(model, dataset).iterate_in_order()])
    assert (pairs >= 0).sum() == len(dataset.get_rows(TRAIN)) < 48
    assert len(pairs) == (48 if name == "best" else len(dataset.get_rows(TRAIN)))


def test_a_step_on_all_columns_does_not_synchronise(catalogue, tiny_backbone, catalogue_folders):
    model, batch = create_model_and_batch("best", catalogue, tiny_backbone, catalogue_folders)
    step = TrainStep(model)
    with RejectSynchronization():
        step(batch)
    assert all(step.optimizer.state[f"square.{name}"].any() for name, _ in model.head.named_parameters())


def test_train_reports_the_tags_that_the_stored_run_predicts(run, restored):
    head, dataset, load_features = restored
    rows = dataset.get_all_rows(TEST)
    reported = run.result["tags"]["test"]
    scores = create_tagger(head, run, head.vocabulary.candidates(), None)(load_features(rows))
    masks = TagSelector.create(run).select_tags([x.numpy() for x in scores.columns], scores.novelty.numpy())
    is_exact_match = np.ones(len(rows), bool)
    assert list(reported["columns"]) == ["Shape", "Colour", "Finish", "Tone"]
    for column, mask in zip(dataset.columns, masks, strict=True):
        tags = [[column.values[i] for i in np.flatnonzero(row)] for row in mask]
        is_known = column.is_known[rows]
        is_exact = np.array([values == column.get_labels(row) for values, row in zip(tags, rows, strict=True)])
        assert reported["columns"][column.name]["accuracy"] == pytest.approx(100 * is_exact[is_known].mean())
        assert (max(map(len, tags)) > 1) == column.is_multi_label
        is_exact_match &= is_exact | ~is_known
    assert reported["accuracy"] == pytest.approx(100 * is_exact_match.mean())
    assert reported["columns"]["Finish"]["f1"] > 70 and reported["columns"]["Tone"]["accuracy"] > 70
    assert reported["columns"]["Tone"]["at_precision"]["95"] == {"coverage": 0, "precision": None}  # Val has 24 images.


def test_the_epoch_with_the_best_tags_on_val_is_selected(run):
    assert run.result["epoch"] == 1 + np.argmax([epoch["val"]["tags"] for epoch in run.record.epochs])


def test_columns_respect_the_candidates(run, restored):
    head, dataset, load_features = restored
    features = load_features(np.arange(5))
    pairs = head.vocabulary.candidates()
    expected, shuffled = (create_tagger(head, run, x, None)(features) for x in (pairs, pairs[::-1].copy()))
    torch.testing.assert_close(shuffled.columns, expected.columns)
    restricted = create_tagger(head, run, dataset.encoding.encode(np.array([0, 2]), np.array([1, 1])), None)(features)
    assert (restricted.columns[0][:, 1] == 1).all() and not restricted.columns[1][:, [1, 3]].any()


def test_a_run_without_a_tag_model_sums_its_pair_probabilities(run, restored):
    head, _, load_features = restored
    old_run = Run(run.directory, replace(run.record, has_tag_model=False))
    pairs, columns, novelty = create_tagger(head, old_run, np.arange(12), None)(load_features(np.arange(5)))
    torch.testing.assert_close(columns, [pairs.view(5, 4, 3).sum(1), pairs.view(5, 4, 3).sum(2)])
    assert not novelty.any()


def test_a_refitted_head_does_not_favour_unseen_pairs(run, restored):
    head = restored[0]
    model = TagModel.read(run)
    model = replace(model, column_calibration=model.column_calibration._replace(bias=3.0))
    biases = [
        Tagger(PairScorer(head, np.arange(12)), replace(model, seen_count=count), None)._model.column_calibration.bias
        for count in (model.seen_count, model.seen_count - 1)
    ]
    assert biases == [3, 0]


def test_a_large_open_world_is_estimated_on_a_sample(run, restored, monkeypatch):
    head, dataset, load_features = restored
    monkeypatch.setattr(measurement, "OPEN_WORLD_LIMIT", 5)
    monkeypatch.setattr(measurement, "_SHORTLIST_IMAGE_COUNT", 12)
    test = ScoringPass.run(head, dataset, TEST, load_features)
    metrics = measurement.measure_tags(test, test.rows, dataset.columns, TagModel.read(run), None).metrics
    assert metrics["images"] == 12 and len(head.vocabulary.seen) <= metrics["shortlist"] <= 12


@pytest.mark.parametrize("name, expected", [("best", ["Shape", "Finish", "Colour"]), ("csp", ["Shape", "Finish"])])
def test_the_first_attribute_column_may_be_multi_label(
    name, expected, tmp_path, dataset_directory, tiny_backbone, catalogue_folders
):
    data = write_catalogue(tmp_path, dataset_directory, ["Finish", "Colour"])
    settings = SETTINGS if name == "best" else FAST_SETTINGS[name]
    result = czsl_cache.train(name, data, tiny_backbone, settings=settings, refit=True, folders=catalogue_folders)
    columns = result["tags"]["val"]["columns"]
    selector = TagSelector.create(Run.read(Path(result["run"])))
    assert list(columns) == expected and columns["Finish"]["f1"] > (70 if name == "best" else 0)
    assert (selector.thresholds[1] < 1).all() == selector.columns[1].is_multi_label == (name == "best")


def test_terminal_output_starts_with_the_mean_tag_metrics_of_the_seeds(
    cli, catalogue, tiny_backbone, catalogue_folders
):
    options = ["--data", catalogue, "--backbone", tiny_backbone, "--cache-dir", catalogue_folders.cache]
    arguments = ["train", *options, *format_set_options(FAST_SETTINGS["best"]), "--seeds", "0,1", "--resume"]
    result = cli.run_json(*arguments, "--no-test")
    accuracies = [seed["tags"]["val"]["columns"]["Tone"]["accuracy"] for seed in result["runs"]]
    assert result["tags"]["val"]["columns"]["Tone"]["accuracy"] == pytest.approx(np.mean(accuracies))
    assert result["tags"]["test"] is None
    text = cli(*arguments).out
    assert text.startswith("Tags on test") and text.index("Finish") < text.index("Tags on val") < text.index("AUC")
    assert "±" in text.partition("\n")[0]


def test_a_damaged_tag_model_is_named(run, tmp_path):
    directory = shutil.copytree(run.directory, tmp_path / "copy")
    (directory / TAG_MODEL_FILE).write_bytes(b"truncated")
    with pytest.raises(DamagedFileError, match=TAG_MODEL_FILE):
        TagSelector.create(Run.read(directory))


@pytest.mark.parametrize("train_count, val_count", [(70, 15), (2000, 1000)])
def test_novelty_flags_another_distribution_and_few_new_images(restored, train_count, val_count):
    head, dataset, _ = restored
    generator = torch.Generator().manual_seed(0)
    mean = torch.randn(96, generator=generator)
    basis = torch.randn(2, 8, 96, generator=generator)

    def sample_features(count, basis):
        noise = 0.3 * torch.randn(count, 96, generator=generator)
        return F.normalize(3 * mean + 0.3 * torch.randn(count, 8, generator=generator) @ basis + noise)

    features = sample_features(train_count + val_count, basis[0])
    dataset = dataset.select_rows(np.zeros(len(features), int))
    dataset = replace(dataset, split=np.repeat([TRAIN, VAL], [train_count, val_count]), groups=None)
    model = fit_novelty_model(head, dataset, lambda rows: dict.fromkeys(head.inputs(head.settings), features[rows]))
    score_novelty = create_novelty_scorer(model, CPU)
    in_distribution_rate, out_of_distribution_rate = (
        (score_novelty(sample_features(2000, x)) > 1).float().mean() for x in basis
    )
    assert in_distribution_rate <= 0.015 and out_of_distribution_rate > 0.95


def test_the_report_has_curves_value_tables_and_file_names(run, catalogue_folders, tmp_path):
    czsl_cache.report(run.directory, out=tmp_path / "report.html", folders=catalogue_folders)
    page = (tmp_path / "report.html").read_text()
    dataset, _ = run.labels
    assert "Precision against coverage" in page and page.count('<table class="values">') == 4
    support = dataset.columns[2].count_values(dataset.get_all_rows(TEST))[dataset.columns[2].values.index("<b>plain")]
    assert page.partition("<td>&lt;b&gt;plain</td>")[2].partition("</tr>")[0].endswith(f"<td>{support}</td>")
    assert "<b>plain" not in page and page.count(".png</div>") == page.count("<img ") > 0
