"""The metrics against a hand-computed case, a brute-force transcription and the reference evaluator."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from czsl_cache.metrics.outcomes import OutcomeCollector, collect_outcomes
from czsl_cache.metrics.protocol import Margins
from czsl_cache.metrics.score_file import score_arrays
from czsl_cache.tagging.calibration import fit_calibration

REFERENCE_NAMES = {"seen": "best_seen", "unseen": "best_unseen", "hm": "best_hm", "auc": "AUC"}
REFERENCE_NAMES |= {"attr": "attr_acc", "obj": "obj_acc"}


def create_case(seed, image_count=40, attr_count=4, obj_count=3):
    rng = np.random.default_rng(seed)
    pairs = np.array(list(itertools.product(range(attr_count), range(obj_count))))
    seen = rng.permutation(len(pairs)) < len(pairs) // 2
    truth = np.arange(image_count) % len(pairs)
    scores = rng.normal(size=(image_count, len(pairs))) + 1.5 * np.eye(len(pairs))[truth]
    return {"scores": scores, "pairs": pairs, "truth": truth, "seen": seen, "candidate": np.ones_like(seen)}


def test_metrics_of_a_hand_computed_case():
    """Columns 0 and 3 are seen. The unseen images' gaps are 1, 2 and 4; the last image is never correct.

    bias       1 − ε   2 − ε   4 − ε   1000
    seen       3/4     2/4     1/4     0      (the seen images' margins are 1.5, 3 and 5; one is never correct)
    unseen     0       1/4     2/4     3/4
    """
    rows = [
        (0, [1.5, 0, -1, -1]),
        (0, [3, 0, -1, -1]),
        (3, [-1, -1, 0, 5]),
        (3, [2, 0, -1, 1]),
        (1, [1, 0, -1, -1]),
        (1, [-1, 0, -1, 2]),
        (2, [4, -1, 0, -1]),
        (2, [-1, 1, 0, -1]),
    ]
    truth, scores = map(np.array, zip(*rows, strict=True))
    pairs = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    seen = np.array([True, False, False, True])
    # At bias 0 the predicted columns are 0 0 3 0 0 3 0 1: four attributes and five objects are correct.
    expected = {"seen": 75, "unseen": 75, "hm": 100 / 3, "auc": 100 * (5 + 3 + 1) / 32, "attr": 50, "obj": 62.5}
    assert score_arrays(scores, pairs, truth, seen, np.ones(4, bool)) == pytest.approx(expected)


def compute_metrics_by_brute_force(scores, pairs, truth, seen, candidate, topk):
    """Transcribe the protocol: rank every candidate of every image again at each bias."""
    is_seen = seen[truth]

    def predict_columns(bias):
        return np.argsort(-np.where(candidate, scores + bias * ~seen, -np.inf), axis=1)[:, :topk]

    def is_correct(bias):
        return (predict_columns(bias) == truth[:, None]).any(1)

    rows = np.flatnonzero(is_correct(1000) & ~is_seen)
    gaps = sorted(sorted(scores[row, seen])[-topk] - scores[row, truth[row]] - 1e-4 for row in rows)
    biases = [*gaps[:: max(len(gaps) // 20, 1)], 1000]
    points = [(is_correct(bias)[is_seen].mean(), is_correct(bias)[~is_seen].mean()) for bias in biases]
    attr, obj = (pairs[predict_columns(0)] == pairs[truth][:, None]).any(1).mean(0)
    fractions = {
        "seen": max(y for y, _ in points),
        "unseen": max(x for _, x in points),
        "hm": max(2 * x * y / (x + y) if x * y else 0 for y, x in points),
        "auc": sum((x1 - x0) * (y0 + y1) / 2 for (y0, x0), (y1, x1) in itertools.pairwise(points)),
        "attr": attr,
        "obj": obj,
    }
    return {name: 100 * value for name, value in fractions.items()}


@given(st.integers(0, 10**6), st.sampled_from([24, 400]), st.integers(1, 3), st.integers(0, 2))
def test_metrics_equal_a_brute_force_transcription(seed, image_count, topk, excluded_count):
    case = create_case(seed, image_count)
    case["candidate"][np.flatnonzero(~case["seen"])[:excluded_count]] = False
    assert score_arrays(**case, topk=topk) == pytest.approx(compute_metrics_by_brute_force(**case, topk=topk))


@pytest.mark.slow
def test_metrics_equal_the_reference_evaluator(shared_directory, cli):
    cases = json.loads((shared_directory / "evaluator/expected.json").read_text())["cases"]
    assert len(cases) == 13
    for name, case in cases.items():
        actual = cli.run_json("score", shared_directory / "evaluator" / f"{name}.npz")
        expected = case["peer_float64" if case["tie_dependent"] else "peer"]
        for metric, reference_name in REFERENCE_NAMES.items():
            # With exact ties at the top, the reference's choice is torch.topk's, which is unspecified.
            is_tied = name == "open_half_ties" and metric == "attr"
            assert actual[metric] / 100 == pytest.approx(expected[reference_name], abs=0.0017 if is_tied else 1e-6), (
                name,
                metric,
            )


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_curve_equals_ranking_the_score_matrix_at_each_bias(seed, k):
    case = create_case(seed)
    seen = case["seen"]
    truth = case["truth"]
    blocks = np.array_split(case["scores"], 3)
    biases, seen_accuracy, unseen_accuracy = Margins.from_outcomes(
        collect_outcomes(blocks, OutcomeCollector(np.arange(12), seen, k=k), truth)
    ).compute_curve()
    for bias, *accuracies in zip(biases, seen_accuracy, unseen_accuracy, strict=True):
        is_correct = (np.argsort(-(case["scores"] + bias * ~seen), axis=1)[:, :k] == truth[:, None]).any(1)
        assert tuple(accuracies) == pytest.approx((is_correct[seen[truth]].mean(), is_correct[~seen[truth]].mean()))


def test_multithreaded_reduction_preserves_row_order():
    scores = np.random.default_rng(0).random((5000, 2000), np.float32)
    seen = np.arange(2000) < 700
    top_pairs = collect_outcomes([scores], OutcomeCollector(np.arange(2000), seen), np.zeros(5000, int)).pairs[..., 0]
    assert np.array_equal(top_pairs.T, [scores[:, :700].argmax(1), 700 + scores[:, 700:].argmax(1)])


@pytest.mark.parametrize("kind", ["seen", "unseen"])
def test_metrics_that_a_split_cannot_define_are_none(kind):
    case = create_case(0)
    columns = case["seen"] == (kind == "seen")
    row_mask = columns[case["truth"]]
    case |= {"scores": case["scores"][row_mask], "truth": case["truth"][row_mask]}
    values = score_arrays(**case)
    assert [name for name, value in values.items() if value is not None] == [kind, "attr", "obj"]
    assert values[kind] == pytest.approx(
        100 * (np.where(columns, case["scores"], -9).argmax(1) == case["truth"]).mean()
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"scores": np.full((40, 12), np.nan)}, "NaN"),
        ({"truth": np.full(40, 12)}, "'truth'"),
        ({"seen": np.ones(3, bool)}, "'seen'"),
        ({"pairs": np.zeros((12, 2), int)}, "twice"),
        ({"pairs": np.array([{}])}, "plain arrays"),
    ],
)
def test_invalid_score_files_are_refused(cli, change, message):
    np.savez("scores.npz", **create_case(0) | change)
    assert message in cli.get_refusal("score", "scores.npz")


def test_calibration_recovers_a_known_bias_and_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 8))
    unseen = np.arange(8) >= 4
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    order = (truth[:, None] + np.arange(8)) % 8
    calibration = fit_calibration(np.take_along_axis(3 * logits - 2 * unseen, order, 1), unseen[order])
    assert (calibration.bias, calibration.temperature) == pytest.approx((2, 3), abs=0.25)
