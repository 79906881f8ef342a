"""The three benchmarks' own `.t7` files and pair lists give the published splits."""

import csv
import gzip
import lzma
import shutil

import numpy as np
import pytest

from czsl_cache.data.dataset import SPLITS, TEST, TRAIN, VAL
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.readers.layout import METADATA_FILE, PAIR_LIST_DIRECTORY

pytestmark = pytest.mark.slow

# The counts of attributes and objects; of train, val and test images; and of each split's seen and unseen pairs.
PUBLISHED_COUNTS = {
    "ut-zappos": ((16, 12), [22_998, 3_214, 2_914], [(83, 0), (15, 15), (18, 18)]),
    "mit-states": ((115, 245), [30_338, 10_420, 12_995], [(1_262, 0), (300, 300), (400, 400)]),
    "cgqa": ((413, 674), [26_920, 7_280, 5_098], [(5_592, 0), (1_040, 1_252), (888, 923)]),
}


@pytest.fixture
def load_benchmark(shared_directory, tmp_path):
    """UT-Zappos has its pair lists only in its image archive, so the reader derives them from the rows."""

    def unpack_and_load(name):
        source = shared_directory / "data" / name
        directory = tmp_path / name
        (directory / PAIR_LIST_DIRECTORY).mkdir(parents=True)
        (directory / METADATA_FILE).write_bytes(lzma.decompress((source / f"{METADATA_FILE}.xz").read_bytes()))
        for path in source.glob("*_pairs.txt"):
            shutil.copy(path, directory / PAIR_LIST_DIRECTORY)
        return load_dataset(name, tmp_path)

    return unpack_and_load


@pytest.mark.parametrize("name", PUBLISHED_COUNTS)
def test_the_official_files_have_the_published_counts(name, load_benchmark):
    dataset = load_benchmark(name)
    seen_masks = [np.isin(dataset.get_pairs(split), dataset.vocabulary.seen) for split in (TRAIN, VAL, TEST)]
    word_counts, image_counts, pair_counts = PUBLISHED_COUNTS[name]
    assert (len(dataset.attrs), len(dataset.objs)) == word_counts
    assert [len(dataset.get_rows(split)) for split in (TRAIN, VAL, TEST)] == image_counts
    assert [(mask.sum(), (~mask).sum()) for mask in seen_masks] == pair_counts
    assert dataset.published


@pytest.mark.parametrize("name, splits", [("ut-zappos", SPLITS), ("mit-states", ("train", "test"))])
def test_each_image_has_the_labels_of_the_independent_table(name, splits, load_benchmark, shared_directory):
    dataset = load_benchmark(name)
    actual = [
        (image, *dataset.vocabulary.names(pair), SPLITS[split])
        for image, pair, split in zip(dataset.images, dataset.pair, dataset.split, strict=True)
        if SPLITS[split] in splits
    ]
    with gzip.open(shared_directory / "data" / name / "labels.csv.gz", "rt", encoding="utf-8", newline="") as file:
        expected = [(row["image"], row["attr"], row["obj"], row["set"]) for row in csv.DictReader(file)]
    assert sorted(actual) == sorted(expected)
