"""A split depends only on the table and its description, leaks nothing, and can be written from a run."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import FEW_STEPS, create_pair_dataset, format_set_options, read_rows, write_catalogue, write_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import czsl_cache
from czsl_cache import Folders
from czsl_cache.artifacts.run import Run
from czsl_cache.cache.labelled import load_labelled_keys
from czsl_cache.data.dataset import TEST, TRAIN, UNSPLIT, VAL
from czsl_cache.data.splits.generation import complete_split

POLICIES = ["random", "compositional"]
TRAIN_IMPORT = ["train", "--backbone", "custom", *format_set_options(FEW_STEPS | {"bottleneck": 8, "hidden": 8})]


def create_rows(count, seed=0):
    """Return the rows of 8 attributes × 7 objects, with skewed pair frequencies."""
    rng = np.random.default_rng(seed)
    pairs = rng.choice(56, count, p=rng.dirichlet(np.full(56, 2)))
    return [
        {"image": f"{seed}-{i}", "attr": f"a{seed}-{pair // 7}", "obj": f"o{pair % 7}"} for i, pair in enumerate(pairs)
    ]


def split_rows(rows, policy, given_split=None):
    dataset = create_pair_dataset("d", "d", (), [(row["image"], row["attr"], row["obj"]) for row in rows])
    if given_split is not None:
        dataset = dataset.with_split(np.array(given_split, np.int8))
    return complete_split(replace(dataset, split_policy=policy), np.arange(len(rows)))


def import_rows(cli, rows, path="labels.csv"):
    write_rows(path, rows)
    pooled = np.random.default_rng(0).normal(size=(len(rows), 8))
    np.savez("embeddings.npz", image=[row["image"] for row in rows], pooled=pooled)
    cli("cache", "import", "embeddings.npz", "--data", path, "--backbone", "custom")
    return load_labelled_keys(path, Folders())[0]


def write_description(path, obj_column="obj", attr_column="attr", extra=""):
    columns = f"image_column = 'image'\nobj_column = '{obj_column}'\nattr_columns = ['{attr_column}']\n"
    path.write_text(f"table = 'labels.csv'\n{columns}{extra}")
    return path


def assert_train_keeps_half(dataset):
    for column in dataset.columns:
        assert (2 * column.count_values(dataset.split == TRAIN) >= column.count_values()).all()


def test_previewing_a_description_does_not_change_the_split_of_another(cli, dataset_copy, folders):
    first = write_description(dataset_copy / "first.toml", "attr", "obj", "split = 'compositional'")
    second = write_description(dataset_copy / "second.toml")
    expected = czsl_cache.check_data(second, folders=Folders(cache=Path("empty")))
    cli("data", "split", first, "--out", "preview.csv")
    load_labelled_keys(str(first), folders)
    assert czsl_cache.check_data(second) == expected


def test_a_split_does_not_depend_on_where_the_images_are(dataset_copy, folders):
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(dataset_copy / "labels.csv", [row | {"image": Path(row["image"]).stem} for row in rows])
    description = write_description(dataset_copy / "dataset.toml")
    expected = load_labelled_keys(str(description), folders)[0].split
    (dataset_copy / "images").rename(dataset_copy / "photos")
    assert np.array_equal(load_labelled_keys(str(description), folders)[0].split, expected)


def test_a_pair_that_was_held_out_with_two_images_is_learned_when_it_has_hundreds(cli):
    rows = create_rows(600)
    first = import_rows(cli, rows)
    pair = np.setdiff1d(first.get_pairs(VAL), first.vocabulary.seen)[0]
    attr, obj = first.vocabulary.names(pair)
    rows = [row for row in rows if (row["attr"], row["obj"]) != (attr, obj)]
    new_rows = [{"image": f"new{index}", "attr": attr, "obj": obj} for index in range(402)]
    assert import_rows(cli, rows + new_rows[:2]).split[-2:].tolist() == [VAL, VAL]
    assert np.mean(import_rows(cli, rows + new_rows).split[-402:] == TRAIN) > 0.8


def test_labels_that_are_corrected_onto_a_held_out_pair_are_all_refitted(cli):
    rows = [row | {"product": f"p{index // 2}"} for index, row in enumerate(create_rows(200))]
    first = import_rows(cli, rows)
    attr, obj = first.vocabulary.names(np.setdiff1d(first.get_pairs(VAL), first.vocabulary.seen)[0])
    for row in first.get_rows(TRAIN)[:42:2]:
        rows[row] |= {"attr": attr, "obj": obj}
    write_rows("labels.csv", rows)
    assert "Refitting on all 200 images" in cli(*TRAIN_IMPORT, "--refit").err


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(10))
def test_one_odd_row_does_not_take_a_class_out_of_train(policy, seed):
    """Each object has one attribute, so holding out its pair would leave only the odd row."""
    rows = [
        {"image": f"{index}", "attr": f"a{index % 10 // 2}", "obj": f"o{seed}-{index % 10}"} for index in range(550)
    ]
    rows += [{"image": f"odd{index}", "attr": "a0", "obj": f"o{seed}-{index}"} for index in range(2, 10)]
    assert_train_keeps_half(split_rows(rows, policy))


@pytest.mark.parametrize("policy", POLICIES)
def test_making_val_keeps_every_pair_of_the_given_test_split_in_train(policy):
    rows = [{"image": f"{index}", "attr": f"a{index % 4}", "obj": f"o{index % 7}"} for index in range(840)]
    dataset = split_rows(rows, policy, [TRAIN] * 700 + [TEST] * 140)
    assert len(dataset.vocabulary.seen) == 28
    assert 0.08 < np.mean(dataset.split[:700] == VAL) < 0.16


@given(st.sampled_from(POLICIES), st.integers(0, 10**6), st.integers(20, 400))
def test_every_row_gets_a_split_and_train_keeps_half_of_each_value(policy, seed, row_count):
    dataset = split_rows(create_rows(row_count, seed), policy)
    assert UNSPLIT not in dataset.split
    assert_train_keeps_half(dataset)


@pytest.mark.parametrize("seed", range(5))
def test_the_random_policy_holds_out_no_pair(seed):
    dataset = split_rows(create_rows(300, seed), "random")
    assert np.array_equal(dataset.vocabulary.seen, np.unique(dataset.pair))


def test_the_random_policy_fills_val_and_test_where_no_pair_repeats():
    rows = [{"image": f"{index}", "attr": f"a{index % 30}", "obj": f"o{index // 30}"} for index in range(900)]
    assert min(np.bincount(split_rows(rows, "random").split)) >= 40


@pytest.mark.parametrize("policy, max_unstable_count", [("random", 0), ("compositional", 2)])
def test_seven_percent_more_rows_move_at_most_one_percent(policy, max_unstable_count):
    """Under `compositional` a whole pair moves if the new rows take one of its values across a half."""
    moved_counts = []
    for seed in range(20):
        rows = create_rows(3210, seed)
        moved_counts.append(np.sum(split_rows(rows[:3000], policy).split != split_rows(rows, policy).split[:3000]))
    assert np.sum(np.array(moved_counts) > 30) <= max_unstable_count


@pytest.mark.parametrize("policy", POLICIES)
def test_every_output_names_the_policy_and_check_counts_each_value(cli, dataset_copy, tiny_backbone, policy):
    init = ["data", "init", dataset_copy / "labels.csv", "--image-column", "image", "--obj-column", "obj"]
    init += ["--attr-column", "attr", "--set-column", "none", "--out", "dataset.toml"]
    assert f"Split policy: {policy}" in cli(*init, *(["--split", policy] if policy != "random" else [])).out
    assert f"{policy} split" in cli("data", "split", "dataset.toml", "--out", "split.csv").out
    cli("extract", "--data", "dataset.toml", "--backbone", tiny_backbone, "--for", "zeroshot")
    assert cli.run_json("train", "--head", "zeroshot", "--data", "dataset.toml")["split_policy"] == policy

    check = cli.run_json("data", "check", "dataset.toml")
    assert (check["split_policy"], check["problems"]) == (policy, [])
    star_splits = [row["set"] for row in read_rows("split.csv") if row["obj"] == "star"]
    counts = {name: star_splits.count(name) for name in ("train", "val", "test")}
    assert check["columns"][0]["counts"]["star"] == counts
    lines = [line.split() for line in cli("data", "check", "dataset.toml").out.splitlines()]
    assert ["obj", "star", *map(str, counts.values())] in lines


def test_products_that_span_the_given_splits_are_left_out_of_the_metrics_and_refitted(cli):
    rows = [row | {"product": f"p{index // 4}", "set": "train"} for index, row in enumerate(create_rows(800))]
    for index in [*range(0, 400, 4), *range(720, 800)]:
        rows[index]["set"] = "test"
    import_rows(cli, rows)
    output = cli(*TRAIN_IMPORT, "--refit", "--out", "run")
    assert "0 in val and 100 in test" in output.err and "same 'product': 100" in output.err
    assert "Refitting on all 800 images" in output.err and "without 100 leaked images" in output.out
    result = Run.read(Path("run")).result
    assert result["tags"]["test"]["images"] == 80
    assert result["leaked_images"] == {"copies": 0, "near_duplicates": 0, "groups": 100}
    assert len(czsl_cache.read_features("labels.csv", "custom")["set"]) == 700

    check = cli.run_json("data", "check", "labels.csv")
    assert (check["images"]["test"], check["leaked_images"]) == (180, result["leaked_images"])
    assert [len(problem["items"]) for problem in check["problems"] if problem["kind"] == "group_across_sets"] == [100]


def test_a_val_split_that_is_all_leaked_is_replaced_from_train(cli):
    rows = [
        row | {"product": f"p{index // 4}", "set": "train" if index % 4 else "val"}
        for index, row in enumerate(create_rows(800))
    ]
    dataset = import_rows(cli, rows)
    assert VAL in dataset.split
    assert not set(dataset.groups[dataset.split == VAL]) & set(dataset.groups[dataset.split == TRAIN])


@pytest.mark.parametrize("has_files", [True, False])
def test_near_duplicates_across_the_given_splits_are_left_out(cli, dataset_copy, tiny_backbone, has_files):
    Image.open(dataset_copy / "images/010.png").resize((128, 112)).save(dataset_copy / "images/017.png")
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "zeroshot")
    if not has_files:
        shutil.rmtree(dataset_copy / "images")
    result = cli.run_json("train", "--head", "zeroshot")
    assert (result["tags"]["test"]["images"], result["leaked_images"]["near_duplicates"]) == (23, 1)


@pytest.mark.parametrize("out", ["pinned.csv", "own/pinned.csv"])
@pytest.mark.parametrize("is_described", [True, False])
def test_the_split_of_a_run_is_written_and_trains_the_same_run(cli, dataset_copy, tiny_backbone, is_described, out):
    data = write_catalogue(dataset_copy, dataset_copy) if is_described else dataset_copy / "labels.csv"
    table_path = dataset_copy / ("table.csv" if is_described else "labels.csv")
    rows = read_rows(table_path)
    rows[0]["set"] = "train"
    write_rows(table_path, [row | {"product": f"p{index // 7}"} for index, row in enumerate(rows[:14])] + rows[14:])
    cli("extract", "--data", data, "--backbone", tiny_backbone, "--for", "zeroshot")
    cli("train", "--head", "zeroshot", "--data", data, "--seeds", "0,1", "--out", "run")
    table_path.write_text("")

    pinned = cli.run_json("data", "split", "run", "--out", out)["files"][-1]
    cli("train", "--head", "zeroshot", "--data", pinned, "--out", "repeated")
    assert Run.read(Path("repeated")).id == Run.read(Path("run/seed-0")).id
    assert "--seed" in cli.get_refusal("data", "split", "run", "--out", "other.csv", "--seed", 1)
