"""Counting, thresholds and precision bounds of tags, on synthetic probabilities."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from czsl_cache.artifacts.records import Calibration
from czsl_cache.data.schema import ColumnSchema
from czsl_cache.errors import UserError
from czsl_cache.tagging.calibration import fit_calibration
from czsl_cache.tagging.fitting import fit_thresholds
from czsl_cache.tagging.metrics import ColumnCounter
from czsl_cache.tagging.model import TagModel
from czsl_cache.tagging.precision import UNREACHABLE, SamplingGroups, compute_precision_bounds, find_threshold
from czsl_cache.tagging.selection import TagSelector


def create_units(groups):
    return SamplingGroups(groups, groups)


def test_the_bound_of_independent_tags_is_clopper_pearsons():
    bounds = compute_precision_bounds(np.ones(400), np.arange(400) < 370, create_units(np.arange(400)))
    expected = binomtest(370, 400, alternative="greater").proportion_ci(0.95).low
    np.testing.assert_allclose(bounds, [[1, expected]], atol=5e-4)


@pytest.mark.parametrize("groups, expected", [(np.arange(40), 1.0), (np.arange(40) // 10, UNREACHABLE)])
def test_few_groups_without_an_error_do_not_support_a_high_precision(groups, expected):
    bounds = compute_precision_bounds(np.ones(40), np.ones(40, bool), create_units(groups))
    assert find_threshold(bounds, 0.9) == expected


def test_a_column_without_labels_on_val_supports_no_precision():
    bounds = compute_precision_bounds(np.empty(0), np.empty(0, bool), create_units(np.empty(0, int)))
    assert find_threshold(bounds, 0.01) == UNREACHABLE


def test_thresholds_reach_their_precision_with_correlated_errors():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(300), 6)
    precisions = []
    for _ in range(40):
        probabilities = rng.uniform(0.5, 1, 300)
        is_correct = rng.random(300) < probabilities
        bounds = compute_precision_bounds(probabilities[groups], is_correct[groups], create_units(groups))
        if (threshold := find_threshold(bounds, 0.8)) <= 1:
            precisions.append((threshold + 1) / 2)  # The expected precision of calibrated, uniform probabilities.
    assert len(precisions) > 35 and np.mean(np.array(precisions) >= 0.8) >= 0.9 and np.mean(precisions) < 0.88


def test_the_counter_omits_blank_cells_and_counts_unknown_values_as_errors():
    probabilities = np.array([[0.9, 0.6], [0.8, 0.1], [0.7, 0.2], [0.99, 0.9], [0.95, 0.1]])
    targets = np.array([[0, 1], [1, -1], [0, 2], [-1, -1], [0, -1]])
    counter = ColumnCounter(2, True)
    outcomes = counter.add_block(probabilities, targets, probabilities > 0.5, {"90": probabilities > 0.75})
    assert outcomes.tolist() == [1, 0, 0, -1, 1]
    assert counter.value_counts.tolist() == [[3, 1], [4, 1], [3, 2]]
    metrics = counter.compute_metrics()
    assert (metrics["images"], metrics["accuracy"], metrics["f1"]) == (4, 50, pytest.approx(800 / 11))
    assert metrics["at_precision"]["90"] == {"coverage": 75, "precision": pytest.approx(200 / 3)}
    np.testing.assert_allclose(counter.compute_curve(), [[25, 50, 75, 100, 100], [100, 100, 200 / 3, 75, 80]])


def test_an_underconfident_value_gets_a_lower_threshold():
    rng = np.random.default_rng(0)
    frequencies = rng.random((3000, 3))
    probabilities = frequencies ** np.array([1, 2, 0.5])
    calibrated, under, over = fit_thresholds(probabilities, rng.random((3000, 3)) < frequencies, np.arange(3000))
    assert under + 0.1 < calibrated < over - 0.1


def test_the_unbalanced_calibration_follows_the_share_of_unseen_images():
    unseen = np.array([[False, True]] * 900 + [[True, False]] * 100)
    scores = np.zeros((1000, 2))
    assert fit_calibration(scores, unseen).bias == pytest.approx(0, abs=1e-3)
    assert fit_calibration(scores, unseen, balance=False).bias == pytest.approx(np.log(1 / 9), abs=0.05)


def test_the_selector_applies_value_thresholds_the_target_precision_and_novelty():
    schemas = ColumnSchema("kind", ["a", "b"], False), ColumnSchema("colour", ["x", "y", "z"], True)
    unfitted = TagModel.create_unfitted(schemas, Calibration())
    model = replace(
        unfitted,
        thresholds=[np.full(2, UNREACHABLE), np.array([0.5, 0.3, 0.7])],
        bounds=[np.array([[0.5, 0.6], [0.8, 0.92]]), np.array([[0.5, 0.91]]), np.array([[0.4, 0.7]])],
    )
    columns = [np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([[0.8, 0.4, 0.6], [0.1, 0.1, 0.2]])]

    def select_tags(precision=None, novelty=None):
        masks = TagSelector.from_model(model, precision).select_tags(columns, novelty)
        return [[np.flatnonzero(row).tolist() for row in mask] for mask in masks]

    assert select_tags() == [[[0], [1]], [[0, 1], [2]]]
    assert select_tags(0.9) == [[[0], []], [[0], []]]
    assert select_tags(0.99) == [[[], []], [[], []]]
    assert select_tags(novelty=np.array([1.1, 0.9])) == [[[], [1]], [[], [2]]]
    assert TagSelector.from_model(model, 0.7).select_pairs(np.array([0.3, 0.4])).tolist() == [False, True]
    for precision in (0, 1, 90, float("nan")):
        with pytest.raises(UserError, match="above 0 and below 1"):
            TagSelector.from_model(model, precision)
    with pytest.raises(UserError, match="does not store"):
        TagSelector.from_model(unfitted, 0.9)
