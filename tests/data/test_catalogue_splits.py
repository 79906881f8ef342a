"""Generated splits and stored labels of data sets with several columns, blank cells and multi-valued cells."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows, write_rows

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.cache.labelled import load_labelled_keys
from czsl_cache.data.columns import Column
from czsl_cache.data.dataset import TEST, TRAIN, UNSPLIT, VAL, Dataset
from czsl_cache.data.schema import UNKNOWN
from czsl_cache.data.splits.generation import complete_split, make_folds
from czsl_cache.data.splits.groups import get_contained_pairs, group_rows


def create_catalogue(seed, product_count=1500):
    """Return two rows for each product. A third of the rows have no pair, and the last column has rare values."""
    rng = np.random.default_rng(seed)

    def sample_column(name, value_count, length_shares):
        lengths = rng.choice(len(length_shares), product_count, p=length_shares)
        cells = [tuple({f"{name}{int(value_count * rng.random() ** 2)}" for _ in range(n)}) for n in lengths]
        return Column.from_cells(name, [cell for cell in cells for _ in range(2)])

    columns = [
        sample_column("o", 12, [0.05, 0.95]),
        sample_column("a", 12, [0.15, 0.7, 0.15]),
        sample_column("b", 500, [0.5, 0.3, 0.2]),
    ]
    rows = range(2 * product_count)
    images = np.array([f"{row}.jpg" for row in rows], object)
    dataset = Dataset("c", "c", (), images, tuple(columns), np.full(len(rows), UNSPLIT, np.int8), "random")
    return replace(dataset, groups=np.array([str(row // 2) for row in rows], object), group_column="product")


def assert_learnable_and_grouped(dataset):
    assert (dataset.split[::2] == dataset.split[1::2]).all()
    for column in dataset.columns:
        assert (2 * column.count_values(dataset.split == TRAIN) >= column.count_values(dataset.split != UNSPLIT)).all()


@pytest.mark.parametrize("seed", range(3))
def test_val_and_test_represent_the_catalogue(seed):
    dataset = create_catalogue(seed)
    dataset = complete_split(dataset, group_rows(dataset.groups), seed)
    assert UNSPLIT not in dataset.split
    assert_learnable_and_grouped(dataset)
    for split in (VAL, TEST):
        pairs = dataset.pair[dataset.get_all_rows(split)]
        assert 0.07 < len(pairs) / len(dataset) < 0.15
        assert np.mean(pairs == UNKNOWN) == pytest.approx(np.mean(dataset.pair == UNKNOWN), abs=0.1)
        assert np.isin(pairs, [*dataset.vocabulary.seen, UNKNOWN]).all()


def test_folds_of_a_catalogue_are_learnable_and_omit_test():
    dataset = create_catalogue(0)
    units = group_rows(dataset.groups)
    dataset = complete_split(dataset, units)
    for fold in make_folds(dataset, units, 3):
        assert ((fold.split == UNSPLIT) == (dataset.split == TEST)).all()
        assert UNKNOWN in fold.pair[fold.split == VAL]
        assert_learnable_and_grouped(fold)


def test_a_held_out_pair_is_in_no_training_cell():
    dataset = replace(create_catalogue(0), split_policy="compositional")
    dataset = complete_split(dataset, group_rows(dataset.groups))
    assert_learnable_and_grouped(dataset)
    for split in (VAL, TEST):
        unseen = np.setdiff1d(dataset.get_pairs(split), dataset.vocabulary.seen)
        assert not np.isin(unseen, get_contained_pairs(dataset)[dataset.split == TRAIN]).all()


@pytest.fixture
def catalogue_directory(cli, dataset_copy):
    """The drawn set without its splits, with a blank cell and a multi-label column."""
    rows = [
        {"id": Path(row["image"]).stem, "Kind": row["obj"], "Colour": row["attr"] * (index > 0), "Tags": tags}
        for index, (row, tags) in enumerate(
            zip(read_rows(dataset_copy / "labels.csv"), ["a", "a;b", ""] * 32, strict=True)
        )
    ]
    write_rows(dataset_copy / "table.csv", rows)
    czsl_cache.init_data(
        dataset_copy / "table.csv", images=dataset_copy / "images", image_column="id", obj_column="Kind",
        attr_columns=["Colour", "Tags"], out=dataset_copy / "dataset.toml",
    )  # fmt: skip
    return dataset_copy


def test_a_run_stores_the_columns_and_needs_no_image_files(cli, folders, catalogue_directory, tiny_backbone):
    cli("extract", "--data", catalogue_directory, "--backbone", tiny_backbone, "--for", "zeroshot")
    expected = load_labelled_keys(str(catalogue_directory), folders)[0]
    shutil.rmtree(catalogue_directory / "images")
    moved = catalogue_directory.parent / "moved" / catalogue_directory.name
    shutil.copytree(catalogue_directory, moved)
    for data in (catalogue_directory, moved):
        directory = Path(cli.run_json("train", "--head", "zeroshot", "--data", data)["run"])
        stored = Run.read(directory).labels[0]
        assert (stored.columns, stored.published) == (expected.columns, False)
        assert json.loads((directory / "run.json").read_text())["format"] == 3


def test_the_descriptions_policy_decides_the_split(cli, dataset_copy, folders):
    rows = [{name: row[name] for name in ("image", "attr", "obj")} for row in read_rows(dataset_copy / "labels.csv")]
    table = write_rows(dataset_copy / "labels.csv", rows)
    description = "table = 'labels.csv'\nimage_column = 'image'\nobj_column = 'obj'\nattr_columns = ['attr']\n"
    path = dataset_copy / "described.toml"

    def load_split(data, cache_name):
        return load_labelled_keys(str(data), replace(folders, cache=Path(cache_name)))[0].split.tolist()

    expected = load_split(table, "csv")
    path.write_text(description)
    assert load_split(path, "random") != expected
    path.write_text(description + "split = 'compositional'")
    assert load_split(path, "compositional") == expected
    path.write_text(description + "split = 'stratified'")
    assert "'compositional' or 'random'" in cli.get_refusal("data", "check", path)


def test_a_further_column_changes_the_digest_but_named_pairs_do_not():
    dataset = create_catalogue(0, 100)
    assert dataset.hash_columns() != replace(dataset, columns=dataset.columns[:2]).hash_columns()
    columns = [Column.from_cells(name, [("x",), ("y",)]) for name in ("Kind", "Colour")]
    assert (
        Dataset("c", "c", (), np.array(["1", "2"], object), tuple(columns), np.zeros(2, np.int8)).hash_columns() == []
    )


def test_data_split_writes_a_table_and_its_description(cli, folders, catalogue_directory):
    expected = load_labelled_keys(str(catalogue_directory), folders)[0]
    cli("data", "split", catalogue_directory, "--out", "copy/split.csv")
    actual = load_labelled_keys("copy/split.toml", folders)[0]
    assert (actual.columns, actual.split.tolist()) == (expected.columns, expected.split.tolist())
    for name in ("table.csv", "dataset.csv"):
        arguments = "--out", catalogue_directory / name, "--overwrite"
        assert "would overwrite" in cli.get_refusal("data", "split", catalogue_directory, *arguments)
